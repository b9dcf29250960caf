#!/usr/bin/env bash
# Runs every test. Arguments go to the test programs, as in `scripts/test.sh recovery::`.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/lab-tools.sh
source scripts/lab-tools.sh

spare_the_lab
exec cargo test --locked --workspace --no-fail-fast -- "$@"
