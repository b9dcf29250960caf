#!/usr/bin/env bash
# Fails if the compiler's IR has the call that its optimiser gets wrong. docs/building.md describes the fault.
#
#   scripts/check-ir.sh                  capi-move's own code, in the release build that the tests then run
#   scripts/check-ir.sh --dependencies   every crate in the program, in a build of its own
#   scripts/check-ir.sh FILE.rs          one program, which may use serde_json
set -euo pipefail

# Cargo runs each rustc through this script. That changes none of its fingerprints, and so no later build starts again.
if [ -n "${IR_FOLDER:-}" ]; then
  if [[ " $* " =~ \ --crate-name\ ($IR_CRATES)\  ]]; then
    name=${BASH_REMATCH[1]}
    # Build scripts and macros are not optimised, and are no part of the program.
    if [[ " $* " == *" opt-level="[1-3sz]" "* ]]; then
      exec "$@" -C "llvm-args=-print-before=ipsccp -ir-dump-directory=$IR_FOLDER/$name.$$"
    fi
  fi
  exec "$@"
fi

script=$(realpath "$0")
# shellcheck source=scripts/cargo.sh
source "$(dirname "$script")/cargo.sh"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

case ${1:-} in
  "")
    for_program clean --quiet
    IR_FOLDER=$work/ir IR_CRATES=capi_move RUSTC_WRAPPER=$script for_program build
    ;;
  --dependencies)
    IR_FOLDER=$work/ir IR_CRATES='[A-Za-z0-9_]+' RUSTC_WRAPPER=$script for_program build --target-dir "$work/target"
    ;;
  *)
    for_lab build --quiet --bin check-ir
    json=("$BUILT"/deps/libserde_json-*.rlib)
    IR_FOLDER=$work/ir IR_CRATES=sample "$script" rustc --crate-name sample --edition 2024 -C opt-level=3 -C lto=off \
      -L "$BUILT/deps" --extern "serde_json=${json[0]}" --out-dir "$work" "$1"
    ;;
esac
for_lab build --quiet --bin check-ir
"$BUILT/check-ir" "$work/ir"
