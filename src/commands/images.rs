//! `load-images`.

use anyhow::Result;

use crate::execute::Session;
use crate::flags::Options;
use crate::flags::images::LoadImages;
use crate::images::{self, Wanted};
use crate::report::Outcome;

pub async fn load_images(flags: &LoadImages, options: &Options, session: &Session) -> Result<Outcome> {
    let wanted = Wanted {
        cluster: flags.name.clone(),
        nodes: flags.nodes.clone(),
        images: flags.images.clone(),
        optional: flags.optional.clone(),
        archives: flags.archives.clone(),
        pull: flags.pull,
        dry_run: options.dry_run,
    };
    session.until_stopped(images::load(&wanted, &session.recorder)).await?;
    Ok(Outcome::Done)
}
