#!/usr/bin/env bash
# Measures a move of a generated fleet. --help lists the options.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/lab-tools.sh
source scripts/lab-tools.sh
# shellcheck source=scripts/cargo.sh
source scripts/cargo.sh

for_program build
for_lab build --bin bench
exec "$BUILT/bench" "$@"
