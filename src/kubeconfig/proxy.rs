//! Chooses the proxy for an API server as Go's HTTP client does.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use http::Uri;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;

/// The login is kept out of `url`, so that the URL is safe to show.
#[derive(Clone)]
pub struct Proxy {
    pub url: Uri,
    pub login: Option<(String, String)>,
}

pub fn choose(
    server: &Uri,
    explicit: Option<&str>,
    environment: impl Fn(&str) -> Option<String>,
) -> Result<Option<Proxy>> {
    if let Some(url) = explicit {
        return parse(url).context("its proxy-url is unusable").map(Some);
    }
    let variable = |name: &str| {
        let set = |name: &str| environment(name).filter(|value| !value.is_empty());
        set(name).or_else(|| set(&name.to_lowercase()))
    };
    let (name, default_port) = match server.scheme_str() {
        Some("https") => ("HTTPS_PROXY", 443),
        _ => ("HTTP_PROXY", 80),
    };
    let port = server.port_u16().unwrap_or(default_port);
    let exempt = is_loopback(server)
        || (variable("NO_PROXY").unwrap_or_default().to_lowercase().split(','))
            .any(|entry| exempts(entry.trim(), &host(server), port));
    if exempt {
        return Ok(None);
    }
    variable(name).map(|url| parse(&url).with_context(|| format!("${name} is unusable"))).transpose()
}

pub fn is_loopback(server: &Uri) -> bool {
    let host = host(server);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

fn host(server: &Uri) -> String {
    server.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase()
}

fn exempts(entry: &str, host: &str, port: u16) -> bool {
    let address = host.parse::<IpAddr>().ok();
    if let Ok(network) = entry.parse::<IpNet>() {
        return address.is_some_and(|address| network.contains(&address));
    }
    let name = match entry.rsplit_once(':') {
        Some((name, wanted)) if entry.parse::<IpAddr>().is_err() && !entry.ends_with(']') => {
            if wanted.parse() != Ok(port) {
                return false;
            }
            name
        }
        _ => entry,
    };
    if let Ok(wanted) = name.trim_matches(['[', ']']).parse::<IpAddr>() {
        return address == Some(wanted);
    }
    match name.strip_prefix('*').unwrap_or(name) {
        "" => entry == "*",
        _ if address.is_some() => false,
        suffix if suffix.starts_with('.') => host.ends_with(suffix),
        domain => host == domain || host.ends_with(&format!(".{domain}")),
    }
}

fn parse(url: &str) -> Result<Proxy> {
    let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
    ensure!(
        matches!(scheme, "http" | "https" | "socks5" | "socks5h"),
        "the scheme must be http, https or socks5"
    );
    let (login, address) = match rest.rsplit_once('@') {
        Some((login, address)) => (Some(login.split_once(':').unwrap_or((login, ""))), address),
        None => (None, rest),
    };
    let mut url: Uri = format!("{scheme}://{address}").parse().context("it is not a URL")?;
    if scheme.starts_with("socks") && url.port().is_none() {
        url = format!("{scheme}://{}:1080", url.host().unwrap_or_default()).parse()?;
    }
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Ok(Proxy { url, login: login.map(|(user, password)| (decode(user), decode(password))) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxied(server: &str, explicit: Option<&str>, no_proxy: &str) -> Option<String> {
        let environment = |name: &str| match name {
            "https_proxy" => Some("secure.test:3128".to_owned()),
            "HTTP_PROXY" => Some("http://plain.test".to_owned()),
            "NO_PROXY" => Some(no_proxy.to_owned()),
            _ => None,
        };
        let proxy = choose(&server.parse().unwrap(), explicit, environment).unwrap();
        proxy.map(|proxy| proxy.url.to_string())
    }

    #[test]
    fn the_variable_follows_the_scheme_and_an_explicit_proxy_always_counts() {
        assert_eq!(proxied("https://a.test", None, "").unwrap(), "http://secure.test:3128/");
        assert_eq!(proxied("http://a.test", None, "").unwrap(), "http://plain.test/");
        let explicit = proxied("https://127.0.0.1", Some("socks5://p.test"), "*");
        assert_eq!(explicit.unwrap(), "socks5://p.test:1080/");
    }

    #[test]
    fn no_proxy_matches_as_in_go() {
        for (server, no_proxy, exempt) in [
            ("https://127.0.0.1:6443", "", true),
            ("https://localhost", "", true),
            ("https://[::1]", "", true),
            ("https://api.corp.test", "*", true),
            ("https://API.corp.test", "x,, Corp.test ,", true),
            ("https://corp.test", "corp.test", true),
            ("https://corp.test", ".corp.test", false),
            ("https://a.corp.test", "*.corp.test", true),
            ("https://notcorp.test", "corp.test", false),
            ("https://192.0.2.1:6443", "192.0.2.1:6443", true),
            ("https://192.0.2.1:6443", "192.0.2.1:443", false),
            ("https://192.0.2.1", "bad/entry,192.0.2.0/24", true),
            ("https://192.0.2.1", "2.1", false),
            ("https://[2001:db8::1]:6443", "2001:db8::1", true),
            ("https://[2001:db8::1]:6443", "[2001:db8::1]:6443", true),
            ("https://[2001:db8::1]", "2001:db8::/32", true),
        ] {
            assert_eq!(proxied(server, None, no_proxy).is_none(), exempt, "{server} {no_proxy}");
        }
    }

    #[test]
    fn the_login_is_decoded_and_leaves_the_url() {
        let proxy = parse("http://me:p%40ss@p.test:8080").unwrap();
        assert_eq!(proxy.url.to_string(), "http://p.test:8080/");
        assert_eq!(proxy.login, Some(("me".into(), "p@ss".into())));
    }
}
