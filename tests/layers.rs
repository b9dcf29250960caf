//! No part of the program imports one above it, so none of them import each other.

use std::fs;
use std::path::Path;

/// From the bottom. docs/architecture.md has them in the same order.
const LAYERS: &str = "sync files duration model plan check command_line protocol kubeconfig api journal store backup \
    repository record_file throwaway discover report images flags execute follow commands cli fuzz simulation main";

fn code_of(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code_of(&entry.unwrap().path())).collect();
    }
    // Unit tests may take their samples from anywhere.
    let text = fs::read_to_string(path).unwrap();
    text.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned()
}

/// The parts that `code` names after `crate::`, alone or in braces.
fn imports(code: &str) -> impl Iterator<Item = &str> {
    let paths = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group.split(';').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths.filter_map(|path| path.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next())
}

#[test]
fn each_part_imports_only_those_below_it() {
    let layers: Vec<_> = LAYERS.split_whitespace().collect();
    let mut upwards = Vec::new();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let own =
            layers.iter().position(|layer| *layer == name).unwrap_or_else(|| panic!("{name} has no layer"));
        for import in imports(&code_of(&path)).filter(|import| layers[own + 1..].contains(import)) {
            upwards.push(format!("{name} imports {import}"));
        }
    }
    assert_eq!(upwards, [""; 0]);
    assert_eq!(Vec::from_iter(imports("use crate::{a, b::C};\nuse crate::d::E;")), ["a", "b", "d"]);
}
