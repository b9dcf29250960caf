#!/usr/bin/env bash
# scripts/bundle.sh PROGRAM NAME packs NAME.tar.gz for a release, with man pages and completions.
set -euo pipefail
program=${1:?the built capi-move} name=${2:?the name of the archive}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

mkdir -p "$work/$name/completions"
cp "$program" "$(dirname "$0")"/../{README.md,CHANGELOG.md,LICENSE} "$work/$name"
"$program" manual "$work/$name/man"
"$program" completions bash >"$work/$name/completions/capi-move.bash"
"$program" completions fish >"$work/$name/completions/capi-move.fish"
"$program" completions zsh >"$work/$name/completions/_capi-move"
tar -czf "$name.tar.gz" -C "$work" "$name"
