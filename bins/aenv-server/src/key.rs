//! The API key, and the key for secrets. The operator sets each, or else a lone server generates it once and stores
//! it in the home. By default the API key is also the cluster's secret.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use orchestrator::SecretKeys;

pub(crate) const KEY: &str = "AENV_API_KEY";
pub(crate) const CLUSTER_SECRET: &str = "AENV_CLUSTER_SECRET";
pub(crate) const SECRETS_KEY: &str = "AENV_SECRETS_KEY";

fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

pub(crate) fn load(home: &Path) -> Result<String> {
    let (key, source) = match variable(KEY) {
        Some(key) => (key, KEY.to_owned()),
        None => {
            let path = home.join("api-key");
            let source = path.display().to_string();
            (
                read_or_generate(&path, new_api_key)
                    .with_context(|| format!("cannot use {source}"))?,
                source,
            )
        }
    };
    checked(&key, &source).inspect(|_| tracing::info!("the API key is in {source}"))
}

/// Returns the API key of a cluster. It is never generated, because all gateways and nodes need the same key.
pub(crate) fn of_cluster() -> Result<String> {
    let key = variable(KEY).with_context(|| {
        format!("every gateway and node of a cluster needs the same key in {KEY}")
    });
    checked(&key?, KEY)
}

pub(crate) fn cluster_secret() -> Result<String> {
    let secret = variable(CLUSTER_SECRET).or_else(|| variable(KEY)).map(|it| it.trim().to_owned());
    secret.with_context(|| {
        format!(
            "every part of a cluster needs the same {KEY}, or the same {CLUSTER_SECRET} beside that"
        )
    })
}

/// Returns the keys with which secrets are encrypted. A node of a cluster may have none, since one that it generated
/// would differ from the other nodes'.
pub(crate) fn for_secrets(home: &Path, may_generate: bool) -> Result<Option<SecretKeys>> {
    if let Some(text) = variable(SECRETS_KEY).filter(|text| !text.trim().is_empty()) {
        return Ok(Some(text.parse().with_context(|| format!("cannot use {SECRETS_KEY}"))?));
    }
    if !may_generate {
        return Ok(None);
    }
    let path = home.join("secrets-key");
    let load = || anyhow::Ok(read_or_generate(&path, || Ok(SecretKeys::generate()))?.parse()?);
    load().map(Some).with_context(|| format!("cannot use {}", path.display()))
}

fn checked(key: &str, source: &str) -> Result<String> {
    let key = key.trim();
    let fits_a_header = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(
        fits_a_header,
        "the API key in {source} must be printable ASCII, without spaces, and not empty"
    );
    Ok(key.to_owned())
}

fn read_or_generate(path: &Path, generate: impl FnOnce() -> Result<String>) -> Result<String> {
    match text_file::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        read => return Ok(read?),
    }
    let key = generate()? + "\n";
    write_secret(path, key.as_bytes())?;
    Ok(key)
}

fn new_api_key() -> Result<String> {
    let mut bytes = [0; 20];
    getrandom::fill(&mut bytes).map_err(anyhow::Error::msg)?;
    // Some releases of E2B's SDK refuse a key that is not `e2b_` followed by hex digits.
    Ok(format!("e2b_{}", hex::encode(bytes)))
}

/// Writes a file that only its owner can read. The write is atomic, even across a power cut.
pub(crate) fn write_secret(path: &Path, content: &[u8]) -> io::Result<()> {
    let new = path.with_extension("new");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&new)?;
    file.write_all(content)?;
    file.sync_all()?;
    fs::rename(new, path)
}
