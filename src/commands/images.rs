//! `load-images`.

use anyhow::Result;

use crate::cli::args::Options;
use crate::cli::images::LoadImages;
use crate::execute::Session;
use crate::report::Outcome;

pub async fn load_images(_: &LoadImages, _: &Options, _: &Session) -> Result<Outcome> {
    anyhow::bail!("not built yet")
}
