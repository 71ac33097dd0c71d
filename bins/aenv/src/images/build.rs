//! `aenv build`. The server evaluates the Dockerfile. The client parses it too, to report mistakes at once
//! and to send only the files and registry logins that the build needs.

use std::collections::BTreeMap;
use std::io::{Read, Seek, Write};
use std::path::Path;
use std::process::ExitCode;

use aenv_client::Client;
use anyhow::{Context, Result, ensure};
use api_types::{LogLevel, NewBuild, StartBuild};
use dockerfile::{Dockerfile, Ignore};
use image_oci::Digest;

use super::{chunks_of, context, follow, logins, read_text};
use crate::args::Build;
use crate::output::{Format, note};
use crate::tables::{printable, size};

pub(crate) async fn run(client: &Client, args: Build, output: Format) -> Result<ExitCode> {
    ensure!(
        args.context.is_dir(),
        "{} is not a folder: name a Dockerfile with --file",
        args.context.display()
    );
    let path = args.file.clone().unwrap_or_else(|| {
        let names =
            ["Dockerfile", "dockerfile", "Containerfile"].map(|name| args.context.join(name));
        names.iter().find(|path| path.is_file()).unwrap_or(&names[0]).clone()
    });
    let mut given = api_types::Dockerfile::default();
    given.text = read_text(&path)?;
    given.target = args.target.clone();
    let named = || format!("cannot build {}", path.display());
    let file = Dockerfile::parse(&given.text, given.args.insert(values(&args.args)))
        .with_context(named)?;
    let target = file.target(args.target.as_deref()).with_context(named)?;
    let images = file.needs(target).with_context(named)?.1;
    let needed = file.context_needed(target)?;

    let build = client.request_build(&request(&args)?).await?;
    if !needed.is_empty() {
        let mut archive = context::pack(&args.context, &ignore(&args.context, &path)?, &needed)?;
        let hash = Digest::of_reader(&archive)?.hex();
        let length = archive.stream_position()?;
        archive.rewind()?;
        note(format_args!("the context has {}", size(length)));
        client.upload_files(&build.template_id, &hash, chunks_of(archive.take(length))).await?;
        given.context_hash = Some(hash);
    }
    let mut start = StartBuild::default();
    start.logins = Some(logins(images.iter().filter_map(|image| image.parse().ok()))?);
    start.dockerfile = Some(given);
    start.force = args.no_cache.then_some(true);
    start.start_cmd = args.start_cmd;
    start.ready_cmd = args.ready_cmd;
    client.start_build(&build.template_id, &build.build_id, &start).await?;

    let show = |entry: &api_types::BuildLogEntry| {
        let mark = if entry.level > LogLevel::Info { "warning: " } else { "" };
        let _ = writeln!(
            std::io::stderr(),
            "{mark}{}",
            printable(&entry.message.replace('\t', "    "))
        );
    };
    follow(client, &build.template_id, &build.build_id, show).await?;
    output.print(&build, |it| it.tags.iter().map(|tag| format!("{}:{tag}", it.template_id)))
}

fn values(args: &[String]) -> BTreeMap<String, String> {
    let pair = |arg: &String| match arg.split_once('=') {
        Some((name, value)) => Some((name.into(), value.into())),
        None => Some((arg.clone(), std::env::var(arg).ok()?)),
    };
    args.iter().filter_map(pair).collect()
}

fn request(args: &Build) -> Result<NewBuild> {
    let mut request = NewBuild::default();
    request.cpu_count = args.shape.cpus;
    request.memory_mb = args.shape.memory_mib;
    request.disk_size_mb = args.shape.disk_mib;
    let (names, tags): (Vec<_>, Vec<_>) =
        args.tags.iter().map(|it| it.split_once(':').unwrap_or((it, "default"))).unzip();
    ensure!(
        names.iter().all(|name| *name == names[0]),
        "all the tags of a build must be of one name"
    );
    request.name = names.first().map(|name| (*name).to_owned());
    request.tags = Some(tags.into_iter().map(String::from).collect());
    Ok(request)
}

/// Reads the ignore file. `<Dockerfile>.dockerignore` takes precedence over the context's `.dockerignore`.
fn ignore(context: &Path, dockerfile: &Path) -> Result<Ignore> {
    let found = [dockerfile.with_added_extension("dockerignore"), context.join(".dockerignore")]
        .into_iter()
        .find(|it| it.is_file());
    let read = |path: std::path::PathBuf| {
        Ignore::parse(&read_text(&path)?).with_context(|| format!("cannot use {}", path.display()))
    };
    found.map_or(Ok(Ignore::default()), read)
}
