//! Finds the engine that the user's `docker` command talks to. bollard knows nothing of contexts.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::files;

use crate::images::digest;

const DOCKER_SOCKET: &str = "var/run/docker.sock";

#[derive(Debug, PartialEq)]
pub struct Endpoint {
    pub address: String,
    /// The folder with `ca.pem`, `cert.pem` and `key.pem`, if it takes TLS.
    pub certificates: Option<PathBuf>,
}

/// `root` is where the system's own sockets are looked for.
pub fn find(environment: impl Fn(&str) -> Option<String>, root: &Path) -> Result<Endpoint> {
    let variable = |name: &str| environment(name).filter(|value| !value.is_empty());
    let home = variable("HOME").map(|home| Path::new(&home).join(".docker"));
    let config = variable("DOCKER_CONFIG").map(PathBuf::from).or(home);
    if let Some(address) = variable("DOCKER_HOST") {
        let tls = variable("DOCKER_TLS_VERIFY").is_some() || address.starts_with("https://");
        let folder = variable("DOCKER_CERT_PATH").map(PathBuf::from).or(config);
        let certificates = tls.then(|| folder.context("TLS needs DOCKER_CERT_PATH")).transpose()?;
        return Ok(Endpoint { address, certificates });
    }

    let runtime = variable("XDG_RUNTIME_DIR").map(PathBuf::from);
    let of_user = |name| runtime.as_ref().map(|folder| folder.join(name));
    let mut sockets = vec![of_user("podman/podman.sock"), Some(root.join("run/podman/podman.sock"))];
    // The variable by which kind itself chooses, on a machine that has both.
    if variable("KIND_EXPERIMENTAL_PROVIDER").as_deref() != Some("podman") {
        let context = match (variable("DOCKER_CONTEXT"), &config) {
            (None, Some(config)) => current_context(config)?,
            (named, _) => named,
        };
        if let Some(name) = context.filter(|name| !name.is_empty() && name != "default") {
            return of_context(config.as_deref(), &name)
                .with_context(|| format!("cannot use the Docker context {name:?}"));
        }
        sockets.splice(..0, [Some(root.join(DOCKER_SOCKET)), of_user("docker.sock")]);
    }
    let sockets: Vec<_> = sockets.into_iter().flatten().collect();
    let socket = sockets.iter().find(|socket| socket.exists()).with_context(|| {
        let tried: Vec<_> = sockets.iter().map(|socket| socket.to_string_lossy()).collect();
        format!("no engine has a socket at {}; start one, or set DOCKER_HOST", tried.join(" or "))
    })?;
    Ok(Endpoint { address: format!("unix://{}", socket.display()), certificates: None })
}

fn current_context(config: &Path) -> Result<Option<String>> {
    Ok(read_json(&config.join("config.json"))?.and_then(|file| Some(file["currentContext"].as_str()?.into())))
}

fn of_context(config: Option<&Path>, name: &str) -> Result<Endpoint> {
    let contexts = config.context("neither DOCKER_CONFIG nor HOME is set")?.join("contexts");
    let folder = digest::of(name.as_bytes()).replace(digest::PREFIX, "");
    let meta = read_json(&contexts.join("meta").join(&folder).join("meta.json"))?;
    let meta = meta.context("there is none of that name; see `docker context ls`")?;
    let endpoint = &meta["Endpoints"]["docker"];
    ensure!(endpoint["SkipTLSVerify"] != true, "it skips TLS verification, which is not supported");
    Ok(Endpoint {
        address: endpoint["Host"].as_str().context("it names no engine")?.into(),
        certificates: Some(contexts.join("tls").join(&folder).join("docker")).filter(|tls| tls.is_dir()),
    })
}

/// Untyped, so that no error quotes the file, which may hold credentials.
fn read_json(path: &Path) -> Result<Option<Value>> {
    let read = match files::read(path, files::SETTINGS) {
        Err(_) if !path.exists() => Ok(None),
        Err(error) => Err(error),
        Ok(text) if text.trim_ascii().is_empty() => Ok(None),
        Ok(text) => serde_json::from_slice(&text).map(Some).map_err(Into::into),
    };
    read.with_context(|| format!("cannot read {}", path.display()))
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    struct Machine(TempDir);

    impl Machine {
        fn write(&self, path: &str, content: &str) {
            let path = self.0.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, content).unwrap();
        }

        fn context(&self, name: &str, endpoint: &str) -> String {
            let folder = digest::of(name.as_bytes()).replace(digest::PREFIX, "");
            let meta = format!(r#"{{"Endpoints": {{"docker": {endpoint}}}}}"#);
            self.write(&format!(".docker/contexts/meta/{folder}/meta.json"), &meta);
            folder
        }

        /// The address and the certificates, or the error, with paths from the machine's root.
        fn find(&self, variables: &str) -> String {
            let root = self.0.path().to_str().unwrap();
            let all = format!("{variables} HOME={root} XDG_RUNTIME_DIR={root}/user");
            let get = |name: &str| {
                all.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
            };
            let found = match find(get, self.0.path()) {
                Ok(Endpoint { address, certificates: None }) => address,
                Ok(Endpoint { address, certificates: Some(tls) }) => format!("{address} {}", tls.display()),
                Err(error) => format!("{error:#}"),
            };
            found.replace(root, "")
        }
    }

    #[test]
    fn dockers_sockets_come_before_podmans_unless_kind_is_told_otherwise() {
        let machine = Machine(TempDir::new().unwrap());
        assert!(machine.find("").starts_with("no engine has a socket at /var/run/docker.sock or "));
        for socket in ["run/podman/podman.sock", "user/podman/podman.sock", "user/docker.sock", DOCKER_SOCKET]
        {
            machine.write(socket, "");
            assert_eq!(machine.find("DOCKER_HOST="), format!("unix:///{socket}"));
        }
        assert_eq!(machine.find("KIND_EXPERIMENTAL_PROVIDER=podman"), "unix:///user/podman/podman.sock");
    }

    #[test]
    fn the_host_beats_a_named_context_which_beats_the_current_one() {
        let machine = Machine(TempDir::new().unwrap());
        machine.write(DOCKER_SOCKET, "");
        machine.write(".docker/config.json", r#"{"currentContext": "desk"}"#);
        machine.context("desk", r#"{"Host": "unix:///desk"}"#);
        let far = machine.context("far", r#"{"Host": "tcp://far:2376"}"#);
        machine.write(&format!(".docker/contexts/tls/{far}/docker/ca.pem"), "");
        for (variables, expected) in [
            ("", "unix:///desk"),
            ("DOCKER_CONTEXT=default", "unix:///var/run/docker.sock"),
            ("DOCKER_CONTEXT=far", &format!("tcp://far:2376 /.docker/contexts/tls/{far}/docker")),
            ("DOCKER_CONTEXT=far DOCKER_HOST=tcp://a:1", "tcp://a:1"),
            ("DOCKER_HOST=tcp://a:1 DOCKER_TLS_VERIFY=1", "tcp://a:1 /.docker"),
            ("DOCKER_HOST=https://a:1 DOCKER_CERT_PATH=/certs", "https://a:1 /certs"),
        ] {
            assert_eq!(machine.find(variables), expected, "{variables}");
        }
    }

    #[test]
    fn a_context_that_cannot_be_used_never_falls_back_to_another_engine() {
        let machine = Machine(TempDir::new().unwrap());
        machine.write(DOCKER_SOCKET, "");
        machine.context("lax", r#"{"Host": "tcp://far:2376", "SkipTLSVerify": true}"#);
        machine.write(".docker/config.json", "{");
        assert!(machine.find("DOCKER_CONTEXT=gone").contains("\"gone\": there is none of that name"));
        assert!(machine.find("DOCKER_CONTEXT=lax").contains("skips TLS verification"));
        assert!(machine.find("").starts_with("cannot read /.docker/config.json"));
    }
}
