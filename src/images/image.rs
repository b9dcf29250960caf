//! An image that is to be on the nodes, wherever it came from.

use std::fmt::{self, Display, Formatter};

use bytes::Bytes;

use super::archive::Extent;

pub struct Image {
    /// Its name, or else what identifies it.
    pub label: String,
    pub name: Option<String>,
    pub optional: bool,
    pub supply: Supply,
}

pub enum Supply {
    Ready(Vec<Variant>),
    /// A dry run would have pulled it.
    ToPull,
    /// Why an optional image cannot be had.
    Lacking(String),
}

/// An image for one platform.
#[derive(Clone, Debug)]
pub struct Variant {
    /// The digest of its configuration. Equal layers alone would not make two images equal.
    pub id: String,
    pub platform: Platform,
    /// None if every node has it, so that it was not exported.
    pub content: Option<Content>,
}

#[derive(Clone, Debug)]
pub struct Content {
    pub media_type: String,
    pub manifest: Bytes,
    /// The configuration and the layers, by digest.
    pub blobs: Vec<(String, Extent)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Platform {
    os: String,
    architecture: String,
}

impl Platform {
    pub fn new(os: &str, architecture: &str) -> Self {
        let architecture = match architecture {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        Self { os: os.into(), architecture: architecture.into() }
    }

    /// Attestations and other artifacts travel as images of no platform.
    pub fn is_real(&self) -> bool {
        !matches!(&*self.architecture, "" | "unknown")
    }
}

impl Display for Platform {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)
    }
}
