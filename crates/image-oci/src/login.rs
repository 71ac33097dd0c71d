//! Credentials for a registry, and where Docker keeps them.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fmt};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;

use crate::error::{Result, cannot};
use crate::reference::canonical;

/// The user name with which credential helpers mark an identity token.
const TOKEN_USER: &str = "<token>";

/// A user name and a password. If the user name is `<token>`, the password is an identity token.
#[derive(Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Login {
    /// The user name.
    pub username: String,
    /// The password or the identity token.
    pub password: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, Saved>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Saved {
    auth: String,
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Secret")]
    password: String,
    identitytoken: String,
}

impl Login {
    /// Makes a login from a user name and a password.
    pub fn new(username: impl Into<String>, password: impl Into<String>) -> Self {
        Self { username: username.into(), password: password.into() }
    }

    /// Returns the login that `docker login` saved for `registry`. It reads the file `config`, or Docker's own
    /// `config.json` if `config` is `None`. This blocks, and may run a credential helper. If the helper fails,
    /// the login in the file itself is used, if there is one.
    pub fn saved(registry: &str, config: Option<&Path>) -> Result<Option<Self>> {
        let Some(path) = config.map(Path::to_owned).or_else(default_config) else {
            return Ok(None);
        };
        let text = match text_file::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound && config.is_none() => {
                return Ok(None);
            }
            text => text.map_err(cannot("read", &path))?,
        };
        let config: DockerConfig = match text.trim() {
            "" => DockerConfig::default(),
            text => {
                serde_json::from_str(text).map_err(|error| cannot("read", &path)(error.into()))?
            }
        };
        let is_its = |key: &String| host_in(key) == registry;
        let own_helper = config.cred_helpers.iter().find(|(key, _)| is_its(key));
        let entry = config.auths.iter().find(|(key, _)| is_its(key));
        let helper = own_helper.or(entry.map(|(key, _)| key).zip(config.creds_store.as_ref()));
        let asked = helper.and_then(|(key, helper)| ask_helper(helper, key));
        Ok(asked.as_ref().or(entry.map(|(_, saved)| saved)).and_then(Saved::login))
    }

    /// The refresh token that a registry exchanges for access, if this login is one.
    pub(crate) fn identity_token(&self) -> Option<&str> {
        (self.username == TOKEN_USER).then_some(&self.password)
    }

    pub(crate) fn basic(&self) -> String {
        format!("Basic {}", STANDARD.encode(format!("{}:{}", self.username, self.password)))
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login").field("username", &self.username).finish_non_exhaustive()
    }
}

impl Saved {
    fn login(&self) -> Option<Login> {
        if !self.identitytoken.is_empty() {
            return Some(Login::new(TOKEN_USER, &self.identitytoken));
        }
        let joined =
            STANDARD.decode(&self.auth).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let (username, password) = joined
            .as_deref()
            .and_then(|it| it.split_once(':'))
            .unwrap_or((&self.username, &self.password));
        (!password.is_empty()).then(|| Login::new(username, password))
    }
}

fn default_config() -> Option<PathBuf> {
    let folder = env::var_os("DOCKER_CONFIG").map(PathBuf::from);
    Some(folder.or_else(|| Some(env::home_dir()?.join(".docker")))?.join("config.json"))
}

/// Returns the registry that a key in Docker's `config.json` names. The key may be a URL, as Docker Hub's is.
fn host_in(key: &str) -> String {
    let rest = key.split_once("://").map_or(key, |(_, rest)| rest);
    canonical(rest.split('/').next().unwrap_or_default())
}

fn ask_helper(helper: &str, key: &str) -> Option<Saved> {
    let mut command = Command::new(format!("docker-credential-{helper}"));
    let mut child = command
        .arg("get")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .ok()?;
    // A failed write is ignored: a helper that did not read the key reports that in its exit status.
    let _ = child.stdin.take()?.write_all(key.as_bytes());
    let output = child.wait_with_output().ok().filter(|output| output.status.success())?;
    serde_json::from_slice(&output.stdout).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_found_under_any_spelling_of_its_own_registry_alone() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let auths = serde_json::json!({
            "https://index.docker.io/v1/": {"auth": STANDARD.encode("ann:a:b")},
            "a.test:5000": {"username": "bob", "password": "c"},
            "b.test": {},
        });
        std::fs::write(&file, format!("\u{feff}{}\r\n", serde_json::json!({"auths": auths})))
            .unwrap();
        let find = |host| {
            Login::saved(host, Some(file.path()))
                .unwrap()
                .map(|it| it.username + "/" + &it.password)
        };
        let found = ["docker.io", "a.test:5000", "a.test", "b.test"].map(find);
        assert_eq!(found, [Some("ann/a:b".into()), Some("bob/c".into()), None, None]);
    }
}
