#!/usr/bin/env bash
# Moves a cluster between two real control planes on loopback, and cleans up.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/lab-tools.sh
source scripts/lab-tools.sh
# shellcheck source=scripts/cargo.sh
source scripts/cargo.sh

for_program build
for_lab build --bin demo
exec "$BUILT/demo"
