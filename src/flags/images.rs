//! The flags of `load-images`.

use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;

use crate::images::Reference;

#[derive(clap::Args)]
pub struct LoadImages {
    /// Images of the engine, by tag, digest or full ID
    #[arg(value_name = "IMAGE", value_parser = image, required_unless_present = "archives")]
    pub images: Vec<String>,
    /// The cluster whose nodes get the images
    #[arg(long, value_name = "CLUSTER", value_parser = NonEmptyStringValueParser::new())]
    pub name: String,
    /// Only these nodes, by their containers' names [default: all]
    #[arg(long, value_name = "NODE", value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    pub nodes: Vec<String>,
    /// Load the images in these Docker or OCI archives: plain, gzip or zstd
    #[arg(long = "archive", value_name = "FILE", num_args = 1.., conflicts_with = "images")]
    pub archives: Vec<PathBuf>,
    /// One more image, whose failure is only a warning; may be repeated
    #[arg(long = "optional-image", value_name = "IMAGE", value_parser = image)]
    pub optional: Vec<String>,
    /// Pull the images that the engine lacks, without credentials
    #[arg(long)]
    pub pull: bool,
}

/// For any flag that takes an image.
pub fn image(text: &str) -> anyhow::Result<String> {
    Reference::parse(text).map(|_| text.into())
}
