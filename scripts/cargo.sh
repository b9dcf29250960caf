# shellcheck shell=bash
# Sourced by the other scripts. Everything is built in the release profile, so that each dependency is built once.

MANIFEST=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../Cargo.toml")
# shellcheck disable=SC2034 # The scripts that source this use it.
BUILT=${CARGO_TARGET_DIR:-$(dirname "$MANIFEST")/target}/release

# for_program COMMAND ARGUMENTS: capi-move alone, as `cargo install` builds it.
for_program() {
  cargo "$1" --manifest-path "$MANIFEST" --locked --release --package capi-move "${@:2}"
}

# for_lab COMMAND TARGETS: targets of the lab. With the whole workspace selected, its dependencies get the
# program's features too, and most of the program's builds of them will do.
for_lab() {
  cargo "$1" --manifest-path "$MANIFEST" --locked --release --workspace "${@:2}"
}
