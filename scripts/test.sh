#!/usr/bin/env bash
# Runs every test. Arguments go to the test programs, as in `scripts/test.sh recovery::`.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/lab-tools.sh
source scripts/lab-tools.sh

spare_the_lab
# Alone, as `cargo install` builds it: beside the lab, its dependencies would get more features.
cargo build --locked --release --package capi-move
failed=0
cargo test --locked --release --package capi-move --no-fail-fast -- "$@" || failed=1
if [ $# -eq 0 ]; then
  # What decides which objects move must also be right once the optimiser is back on.
  cargo test --locked --release --package capi-move --bin capi-move \
    --config profile.release.package.capi-move.opt-level=3 -- model:: plan:: || failed=1
fi
cargo test --locked --package capi-move-e2e --no-fail-fast -- "$@" || failed=1
exit $failed
