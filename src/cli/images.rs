//! The flags of `load-images`.

#[derive(clap::Args)]
pub struct LoadImages {}
