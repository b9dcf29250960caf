//! Decides what an image needs on a node.

use anyhow::{Result, anyhow};

use super::image::{Platform, Variant};
use super::node::Holdings;
use crate::report::images::Action;

/// `ctr` would import an image for another platform without a word, and its pods would crash.
pub fn variant_for<'a>(node: &Platform, variants: &'a [Variant]) -> Result<&'a Variant> {
    variants.iter().find(|variant| variant.platform == *node).ok_or_else(|| {
        let offered: Vec<_> = variants.iter().map(|variant| variant.platform.to_string()).collect();
        anyhow!(
            "it is for {}, and the node runs {node}; build or pull it for that platform",
            offered.join(" and ")
        )
    })
}

pub fn action(holdings: &Holdings, id: &str, name: Option<&str>) -> Action {
    match holdings.usable(id) {
        None => Action::Load,
        Some(manifest) if name.is_none_or(|name| holdings.usable(name) == Some(manifest)) => Action::Skip,
        Some(_) => Action::Tag,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_unpacked_under_the_right_name_is_skipped() {
        let holdings = Holdings::parse(
            "REF TYPE DIGEST STATUS SIZE UNPACKED
             sha256:new t sha256:m1 complete (2/2) 1 B/1 B true
             app:new t sha256:m1 complete (2/2) 1 B/1 B true
             app:old t sha256:m2 complete (2/2) 1 B/1 B true
             sha256:broken t sha256:m3 complete (2/2) 1 B/1 B false
             app:broken t sha256:m3 complete (2/2) 1 B/1 B false",
        );
        for (id, name, expected) in [
            ("sha256:new", Some("app:new"), Action::Skip),
            ("sha256:new", None, Action::Skip),
            ("sha256:new", Some("app:other"), Action::Tag),
            ("sha256:new", Some("app:old"), Action::Tag),
            ("sha256:newer", Some("app:new"), Action::Load),
            ("sha256:broken", Some("app:broken"), Action::Load),
        ] {
            assert_eq!(action(&holdings, id, name), expected, "{id} as {name:?}");
        }
    }

    #[test]
    fn each_node_gets_its_own_platform() {
        let variants = ["arm64", "x86_64"].map(|architecture| Variant {
            id: architecture.into(),
            platform: Platform::new("linux", architecture),
            content: None,
        });
        assert_eq!(variant_for(&Platform::new("linux", "amd64"), &variants).unwrap().id, "x86_64");
        let error = variant_for(&Platform::new("linux", "s390x"), &variants).unwrap_err().to_string();
        assert!(error.contains("for linux/arm64 and linux/amd64, and the node runs linux/s390x"), "{error}");
    }
}
