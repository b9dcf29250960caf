//! SHA-256 digests, written as `sha256:<hex>`.

use std::io::{self, Read};

use ring::digest::{Context, Digest, SHA256, digest};

pub const PREFIX: &str = "sha256:";

pub fn of(content: &[u8]) -> String {
    written(digest(&SHA256, content))
}

pub fn of_stream(mut content: impl Read) -> io::Result<String> {
    let (mut context, mut buffer) = (Context::new(&SHA256), vec![0; 1 << 16]);
    while let length @ 1.. = content.read(&mut buffer)? {
        context.update(&buffer[..length]);
    }
    Ok(written(context.finish()))
}

/// None if `text` is not a digest.
pub fn hex(text: &str) -> Option<&str> {
    let is_hex = |hex: &&str| hex.len() == 64 && hex.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'));
    text.strip_prefix(PREFIX).filter(is_hex)
}

fn written(digest: Digest) -> String {
    digest.as_ref().iter().fold(PREFIX.into(), |text, byte| format!("{text}{byte:02x}"))
}
