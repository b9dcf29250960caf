//! SHA-256, in hexadecimal.

use ring::digest::{SHA256, digest};

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    let digits = |byte: &u8| [byte >> 4, byte & 15].map(|digit| char::from_digit(digit.into(), 16));
    digest(&SHA256, bytes.as_ref()).as_ref().iter().flat_map(digits).flatten().collect()
}

/// Enough to tell things apart where nobody gains by making two collide.
pub fn short(text: &str) -> String {
    format!("{:.16}", sha256(text))
}
