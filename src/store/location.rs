//! Where a repository is.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use object_store::ObjectStoreScheme::{self, AmazonS3, GoogleCloudStorage, Local, MicrosoftAzure};
use url::Url;

const FORMS: &str = "a repository is a folder, s3://BUCKET/PATH, gs://BUCKET/PATH or az://CONTAINER/PATH; \
    for another S3 server, give its address in AWS_ENDPOINT_URL";

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    Folder(PathBuf),
    Bucket(Url),
}

impl Location {
    /// A mistyped URL must not become a folder either, and a shell's path functions drop a slash.
    pub fn is_url(text: &str) -> bool {
        let is_scheme =
            |word: &str| word.len() > 1 && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
        text.split_once(":/").is_some_and(|(scheme, _)| is_scheme(scheme))
    }
}

impl FromStr for Location {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if !Self::is_url(text) {
            return if matches!(text, "" | "-") { Err(FORMS) } else { Ok(Self::Folder(text.into())) };
        }
        let url = Url::parse(text).map_err(|_| FORMS)?;
        if url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
            return Err("credentials and settings go in the environment, and not in the URL");
        }
        match ObjectStoreScheme::parse(&url).map_err(|_| FORMS)?.0 {
            Local => url.to_file_path().map(Self::Folder).map_err(|()| FORMS),
            AmazonS3 | GoogleCloudStorage | MicrosoftAzure => Ok(Self::Bucket(url)),
            _ => Err(FORMS),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Bucket(url) => url.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_url_becomes_a_folder_but_one_that_names_a_file() {
        for bucket in
            ["s3://b/x", "S3://b", "gs://b/x/", "az://c/x", "abfss://c@account.dfs.core.windows.net/x"]
        {
            assert!(matches!(bucket.parse(), Ok(Location::Bucket(_))), "{bucket}");
        }
        for wrong in [
            "s3:/b/x",
            "s3://",
            "s4://b",
            "https://host.test/b",
            "memory:///",
            "s3://k:secret@b",
            "s3://b?sig=x",
            "",
            "-",
        ] {
            assert!(wrong.parse::<Location>().is_err(), "{wrong}");
        }
        for (text, path) in [("backups", "backups"), ("/a/b:/c", "/a/b:/c"), ("file:///a%20b", "/a b")] {
            assert_eq!(text.parse(), Ok(Location::Folder(path.into())));
        }
    }
}
