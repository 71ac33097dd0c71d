//! Resolves which server and key to use, and implements `aenv auth` and `aenv env`.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use aenv_client::{Client, Credentials, CredentialsFile, Error, ServerUrl};
use anyhow::{Context, Result, ensure};

use crate::args::Server;
use crate::failure::WHERE_THE_KEY_IS;
use crate::output::{Format, note};

impl Server {
    pub(crate) fn credentials(&self) -> Result<Credentials, Error> {
        Credentials::resolve(self.url()?, self.api_key(), saved)
    }

    fn url(&self) -> Result<Option<ServerUrl>, Error> {
        given(self.url.as_deref()).map(str::parse).transpose()
    }

    fn api_key(&self) -> Option<String> {
        given(self.api_key.as_deref()).map(String::from)
    }
}

/// Returns the trimmed value of a flag or an environment variable. A blank value counts as unset.
fn given(setting: Option<&str>) -> Option<&str> {
    setting.map(str::trim).filter(|text| !text.is_empty())
}

fn saved() -> Result<Option<Credentials>, Error> {
    CredentialsFile::of_user().map_or(Ok(None), |file| file.load())
}

pub(crate) async fn save(server: &Server, output: Format) -> Result<ExitCode> {
    let file = CredentialsFile::of_user()?;
    let url = match server.url()? {
        Some(url) => url,
        None => file.load()?.map(|saved| saved.url).unwrap_or_default(),
    };
    let api_key = server.api_key().map_or_else(|| ask_for_key(&url), Ok)?;
    let credentials = Credentials::new(url, api_key);
    let node = Client::new(&credentials)?.node().await?;
    file.save(&credentials)?;
    note(format_args!("saved the key for {} in {}", credentials.url, file.path().display()));
    output.print(&node, |_| [])
}

fn ask_for_key(url: &ServerUrl) -> Result<String> {
    let answer = if io::stdin().is_terminal() {
        rpassword::prompt_password(format!("API key for {url}: "))
    } else {
        io::stdin().lines().next().unwrap_or(Ok(String::new()))
    };
    let key = answer.context("cannot read the key")?.trim().to_owned();
    ensure!(
        !key.is_empty(),
        "no key came on standard input or in AENV_API_KEY. {WHERE_THE_KEY_IS}"
    );
    Ok(key)
}

pub(crate) fn print_sdk_variables(server: &Server, output: Format) -> Result<ExitCode> {
    let variables = BTreeMap::from_iter(server.credentials()?.sdk_variables());
    output.print(&variables, |variables| {
        variables.iter().map(|(name, value)| format!("export {name}={}", quote(value)))
    })
}

/// Quotes `text` for a POSIX shell. Between single quotes, only a single quote needs escaping.
fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
