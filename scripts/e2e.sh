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

# shellcheck source=scripts/cargo.sh
source "$root/scripts/cargo.sh"
for_program build
for_lab build --bin e2e
exec "$BUILT/e2e" "$@"
