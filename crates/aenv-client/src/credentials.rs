//! A server's URL with its key, and the file that remembers them.
//!
//! The URL and the key are saved as a pair, and a saved key is only ever used with the URL that it was saved
//! with.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::{Error, Result, ServerUrl};

/// What a client needs to use a server.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Credentials {
    /// The server.
    pub url: ServerUrl,
    /// The server's API key.
    pub api_key: String,
}

impl Credentials {
    /// Pairs a server with its key.
    pub fn new(url: ServerUrl, api_key: impl Into<String>) -> Self {
        Self { url, api_key: api_key.into() }
    }

    /// Completes `url` and `api_key` from the saved credentials. `saved` is called only if one of them is missing.
    /// A URL that is neither given nor saved takes its default. Fails if no key is given and none is saved for that
    /// URL.
    pub fn resolve(
        url: Option<ServerUrl>,
        api_key: Option<String>,
        saved: impl FnOnce() -> Result<Option<Self>>,
    ) -> Result<Self> {
        let saved = if url.is_some() && api_key.is_some() { None } else { saved()? };
        let url = url.or_else(|| Some(saved.as_ref()?.url.clone())).unwrap_or_default();
        match (api_key, saved) {
            (Some(api_key), _) => Ok(Self { url, api_key }),
            (None, Some(saved)) if saved.url == url => Ok(saved),
            (None, saved) => Err(Error::NoKey { url, saved_for: saved.map(|saved| saved.url) }),
        }
    }

    /// The environment variables that point an E2B SDK at this server, and at no other.
    pub fn sdk_variables(&self) -> Vec<(&'static str, String)> {
        vec![
            ("E2B_API_URL", self.url.to_string()),
            ("E2B_SANDBOX_URL", self.url.to_string()),
            ("E2B_VOLUME_API_URL", self.url.to_string()),
            ("E2B_API_KEY", self.api_key.clone()),
            // An SDK derives any URL that it is not given from this domain, which would default to E2B's own.
            ("E2B_DOMAIN", self.url.domain().unwrap_or("localhost").to_owned()),
            // Over HTTP/1.1 each running command holds a connection, and the Python SDK's default limit is 200.
            ("E2B_MAX_CONNECTIONS", "4096".to_owned()),
        ]
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("url", &self.url).finish_non_exhaustive()
    }
}

/// The place where a user's [`Credentials`] are saved.
#[derive(Clone, Debug)]
pub struct CredentialsFile {
    folder: PathBuf,
}

impl CredentialsFile {
    /// The current user's file: under `$XDG_CONFIG_HOME`, else under `%APPDATA%` on Windows and `~/.config`
    /// elsewhere.
    pub fn of_user() -> Result<Self> {
        let usual = if cfg!(windows) {
            env::var_os("APPDATA").map(PathBuf::from)
        } else {
            env::home_dir().map(|home| home.join(".config"))
        };
        let chosen = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
        let config = chosen.into_iter().chain(usual).find(|folder| folder.is_absolute());
        config.map(|config| Self::under(&config)).ok_or(Error::NoConfigFolder)
    }

    /// The file under the configuration folder `config`.
    fn under(config: &Path) -> Self {
        Self { folder: config.join("aenv") }
    }

    /// The file's path.
    pub fn path(&self) -> PathBuf {
        self.folder.join("credentials.json")
    }

    /// Reads the saved credentials. Returns `None` if there is no file.
    pub fn load(&self) -> Result<Option<Credentials>> {
        match fs::read(self.path()).and_then(|json| Ok(serde_json::from_slice(&json)?)) {
            Ok(credentials) => Ok(Some(credentials)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(source) => Err(Error::Load { path: self.path(), source }),
        }
    }

    /// Replaces the saved credentials atomically. At no time can another user read the key.
    pub fn save(&self, credentials: &Credentials) -> Result<()> {
        let write = || -> io::Result<()> {
            fs::create_dir_all(&self.folder)?;
            // A temporary file is created with mode 0600.
            let mut file = NamedTempFile::new_in(&self.folder)?;
            serde_json::to_writer_pretty(&mut file, credentials)?;
            file.as_file().sync_all()?;
            file.persist(self.path())?;
            Ok(())
        };
        write().map_err(|source| Error::Save { path: self.path(), source })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair(url: &str, key: &str) -> Credentials {
        Credentials::new(url.parse().unwrap(), key)
    }

    fn resolve(url: Option<&str>, key: Option<&str>) -> Result<Credentials> {
        let saved = || Ok(Some(pair("https://a.test", "saved")));
        Credentials::resolve(url.map(|url| url.parse().unwrap()), key.map(String::from), saved)
    }

    #[test]
    fn what_is_given_beats_what_is_saved() {
        assert_eq!(resolve(None, None).unwrap(), pair("https://a.test", "saved"));
        assert_eq!(resolve(None, Some("k")).unwrap(), pair("https://a.test", "k"));
        assert_eq!(resolve(Some("http://b.test"), Some("k")).unwrap(), pair("http://b.test", "k"));
        let unsaved = Credentials::resolve(None, Some("k".into()), || Ok(None));
        assert_eq!(unsaved.unwrap(), pair("http://127.0.0.1:8000", "k"));
    }

    #[test]
    fn a_saved_key_serves_only_its_own_url() {
        assert_eq!(resolve(Some("https://A.test:443/"), None).unwrap().api_key, "saved");
        for other in ["http://a.test", "https://a.test:8443", "https://a.test/x", "https://b.test"]
        {
            let refusal = resolve(Some(other), None);
            assert!(matches!(refusal, Err(Error::NoKey { saved_for: Some(_), .. })), "{other}");
        }
    }

    #[test]
    fn a_damaged_file_is_an_error_until_it_is_saved_over() {
        let config = tempfile::tempdir().unwrap();
        let file = CredentialsFile::under(config.path());
        let credentials = pair("http://a", "k");
        assert_eq!(file.load().unwrap(), None);
        file.save(&credentials).unwrap();
        fs::write(file.path(), "{").unwrap();
        assert!(matches!(file.load(), Err(Error::Load { .. })));
        file.save(&credentials).unwrap();
        assert_eq!(file.load().unwrap(), Some(credentials));
    }
}
