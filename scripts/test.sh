#!/usr/bin/env bash
# Runs every test. Arguments go to the test programs, as in `scripts/test.sh recovery::`.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/lab-tools.sh
source scripts/lab-tools.sh
# shellcheck source=scripts/cargo.sh
source scripts/cargo.sh

spare_the_lab
for_program build
failed=0
# The unit tests are a program of their own, and optimising it would take four times as long as they do.
for_program test --bin capi-move --config profile.release.package.capi-move.opt-level=0 -- "$@" || failed=1
for_program test --test '*' --no-fail-fast -- "$@" || failed=1
for_lab test --lib --bin check-ir --test cluster --no-fail-fast -- "$@" || failed=1
exit $failed
