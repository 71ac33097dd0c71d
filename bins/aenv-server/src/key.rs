//! The API key. The operator sets it, or else it is generated once and stored in the home. By default it is
//! also the cluster's secret.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub(crate) const KEY: &str = "AENV_API_KEY";
pub(crate) const CLUSTER_SECRET: &str = "AENV_CLUSTER_SECRET";

fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

pub(crate) fn load(home: &Path) -> Result<String> {
    let (key, source) = match variable(KEY) {
        Some(key) => (key, KEY.to_owned()),
        None => {
            let path = home.join("api-key");
            let source = path.display().to_string();
            (read_or_generate(&path).with_context(|| format!("cannot use {source}"))?, source)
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

fn checked(key: &str, source: &str) -> Result<String> {
    let key = key.trim();
    let fits_a_header = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(
        fits_a_header,
        "the API key in {source} must be printable ASCII, without spaces, and not empty"
    );
    Ok(key.to_owned())
}

fn read_or_generate(path: &Path) -> Result<String> {
    match text_file::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        read => return Ok(read?),
    }
    let mut bytes = [0; 20];
    getrandom::fill(&mut bytes).map_err(anyhow::Error::msg)?;
    // Some releases of E2B's SDK refuse a key that is not `e2b_` followed by hex digits.
    let key = format!("e2b_{}\n", hex::encode(bytes));
    write_secret(path, key.as_bytes())?;
    Ok(key)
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
