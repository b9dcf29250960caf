//! What became of each image on each node.

#[derive(Clone, Default, serde::Serialize)]
pub struct ImageReport {}

pub fn table(_: &mut std::fmt::Formatter, _: &[ImageReport]) -> std::fmt::Result {
    Ok(())
}
