#!/usr/bin/env bash
# Runs the self-hosted spec, on the lab unless --config names another place. --help lists the options.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

# A bootstrap cluster of one's own needs no control plane from the lab.
if [[ " $* " != *" --config"[\ =]* ]]; then
  # shellcheck source=scripts/lab-tools.sh
  source "$root/scripts/lab-tools.sh"
  spare_the_lab
fi

cargo build --locked --release --package capi-move --manifest-path "$root/Cargo.toml"
cargo build --locked --package capi-move-e2e --bin e2e --manifest-path "$root/Cargo.toml"
exec "${CARGO_TARGET_DIR:-$root/target}/debug/e2e" "$@"
