#!/usr/bin/env bash
# Measures the commands on a generated fleet. --help lists the options.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/lab-tools.sh
source scripts/lab-tools.sh
# shellcheck source=scripts/cargo.sh
source scripts/cargo.sh

for_program build
# The bare client and the relay are part of it, and must not be slower than the program.
for_lab build --bin bench --config profile.release.package.capi-move-e2e.opt-level=2
# Only loopback is there, so a storage client can reach nothing else.
exec unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' sh "$BUILT/bench" "$@"
