#!/usr/bin/env bash
# Moves a cluster between two real control planes on loopback, and cleans up.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/lab-tools.sh
source scripts/lab-tools.sh

cargo build --locked --release --package capi-move
cargo build --locked --package capi-move-e2e --bin demo
exec "${CARGO_TARGET_DIR:-target}/debug/demo"
