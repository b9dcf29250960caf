//! Image references. They are checked strictly, since bollard puts them into URLs unescaped.

use anyhow::{Result, ensure};

use super::digest;

#[derive(Clone, Debug, PartialEq)]
pub enum Reference {
    Id(String),
    /// `repository` is as it was given, so that the engine resolves it by its own rules.
    /// `version` is a tag or a digest.
    Name {
        repository: String,
        version: String,
    },
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self> {
        let id = format!("{}{}", digest::PREFIX, text.strip_prefix(digest::PREFIX).unwrap_or(text));
        if digest::hex(&id).is_some() {
            return Ok(Self::Id(id));
        }
        ensure!(!text.starts_with(digest::PREFIX), "an image ID has 64 hexadecimal digits");
        let (named, pinned) = text.split_once('@').map_or((text, None), |(named, pin)| (named, Some(pin)));
        // To an engine, no tag would mean every tag.
        let tagged = named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        let (repository, tag) = tagged.unwrap_or((named, "latest"));
        let (registry, path) = split_registry(repository);
        ensure!(registry.is_none_or(is_registry), "a registry is a host name with an optional port");
        ensure!(
            repository.len() <= 255 && path.split('/').all(is_component),
            "a repository has lower-case letters and digits, joined by '/', '.', '_' or '-'"
        );
        ensure!(is_tag(tag), "a tag has at most 128 letters, digits, '_', '.' and '-'");
        ensure!(
            pinned.is_none_or(|pin| digest::hex(pin).is_some()),
            "a digest is sha256: and 64 hexadecimal digits"
        );
        // The kubelet too ignores a tag beside a digest.
        Ok(Self::Name { repository: repository.into(), version: pinned.unwrap_or(tag).into() })
    }

    pub fn for_engine(&self) -> String {
        match self {
            Self::Id(id) => id.clone(),
            Self::Name { repository, version } if version.contains(':') => format!("{repository}@{version}"),
            Self::Name { repository, version } => format!("{repository}:{version}"),
        }
    }

    /// The name under which containerd looks for a pod's image.
    pub fn full_name(&self) -> Option<String> {
        let Self::Name { repository, version } = self else { return None };
        let repository = match split_registry(repository) {
            (None | Some("docker.io" | "index.docker.io"), path) => {
                format!("docker.io/{}{path}", if path.contains('/') { "" } else { "library/" })
            }
            _ => repository.clone(),
        };
        Some(Self::Name { repository, version: version.clone() }.for_engine())
    }

    pub fn label(&self) -> String {
        self.full_name().unwrap_or_else(|| self.for_engine())
    }
}

fn split_registry(repository: &str) -> (Option<&str>, &str) {
    match repository.split_once('/') {
        Some((first, path)) if first.contains(['.', ':']) || first == "localhost" => (Some(first), path),
        _ => (None, repository),
    }
}

fn is_registry(registry: &str) -> bool {
    let with_port = registry.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let host = with_port.map_or(registry, |(host, _)| host);
    let is_label = |label: &str| {
        label.starts_with(|c: char| c.is_ascii_alphanumeric())
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    }
}

fn is_component(component: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let joins = |between: &str| matches!(between, "." | "_" | "__") || between.chars().all(|c| c == '-');
    component.starts_with(plain) && component.ends_with(plain) && component.split(plain).all(joins)
}

fn is_tag(tag: &str) -> bool {
    let word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    tag.len() <= 128 && tag.starts_with(word) && tag.chars().all(|c| word(c) || c == '.' || c == '-')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_completed_as_the_kubelet_does() {
        let pin = digest::of(b"");
        for (text, for_engine, full) in [
            ("app", "app:latest", "docker.io/library/app:latest"),
            ("team/a__b--c:V1.0", "team/a__b--c:V1.0", "docker.io/team/a__b--c:V1.0"),
            ("index.docker.io/app:1", "index.docker.io/app:1", "docker.io/library/app:1"),
            ("localhost/app:1", "localhost/app:1", "localhost/app:1"),
            ("host:5000/app", "host:5000/app:latest", "host:5000/app:latest"),
            ("[::1]:5000/app:1", "[::1]:5000/app:1", "[::1]:5000/app:1"),
            (&format!("app:1@{pin}"), &format!("app@{pin}"), &format!("docker.io/library/app@{pin}")),
        ] {
            let reference = Reference::parse(text).unwrap();
            assert_eq!(
                (&*reference.for_engine(), reference.full_name().as_deref()),
                (for_engine, Some(full))
            );
        }
    }

    #[test]
    fn an_id_has_no_name() {
        let id = digest::of(b"");
        for text in [&id, digest::hex(&id).unwrap()] {
            let reference = Reference::parse(text).unwrap();
            assert_eq!((reference.full_name(), reference.label()), (None, id.clone()));
        }
    }

    #[test]
    fn what_would_change_a_url_or_a_command_is_refused() {
        let bad =
            "App a/../b ../a ./a a//b a/ a?b a#b a:1?b a.b?c/d -a -a.b/c a: a:-1 a@ a@sha256:12 sha256:12 é";
        for text in bad.split(' ').chain(["", "a b", &"a".repeat(256)]) {
            assert!(Reference::parse(text).is_err(), "{text}");
        }
    }
}
