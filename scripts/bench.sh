#!/usr/bin/env bash
# Measures a move of a generated fleet. --help lists the options.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/lab-tools.sh
source scripts/lab-tools.sh

cargo build --locked --release --package capi-move
cargo build --locked --release --package capi-move-e2e --bins
exec "${CARGO_TARGET_DIR:-target}/release/bench" "$@"
