//! `aenv build`: requests a build, uploads its files, starts it and follows its log.

use std::io::Write;
use std::process::ExitCode;

use ::dockerfile::{NEEDS_WHOLE_CONTEXT, short_form};
use aenv_client::{Client, Error};
use anyhow::{Result, ensure};
use api_types::{LogLevel, NewBuild, RequestedBuild, StartBuild};

use super::context::Uploader;
use super::dockerfile::Extent;
use super::{BuildFailed, compose, dockerfile, follow};
use crate::args::Build;
use crate::output::{Format, note};
use crate::tables::printable;

pub(crate) async fn run(client: &Client, args: Build, output: Format) -> Result<ExitCode> {
    if let Some(context) = &args.context {
        ensure!(
            context.is_dir(),
            "{} is not a folder: name a Dockerfile with --file",
            context.display()
        );
    }
    let build = if args.compose.is_empty() {
        let file = dockerfile::Given::read(&args)?;
        match attempt(client, &args, async |to| file.upload(to, Extent::Needed).await).await {
            Err(error) if needs_whole_context(&error) => {
                note(format_args!("{error}"));
                attempt(client, &args, async |to| file.upload(to, Extent::Whole).await).await?
            }
            outcome => outcome?,
        }
    } else {
        let project = compose::Given::read(&args)?;
        attempt(client, &args, async |to| project.upload(to).await).await?
    };
    output.print(&build, |it| it.tags.iter().map(|tag| format!("{}:{tag}", it.template_id)))
}

fn needs_whole_context(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|it: &BuildFailed| it.step == NEEDS_WHOLE_CONTEXT)
}

/// Runs one build to its end. `upload` sends its files, and returns its recipe.
async fn attempt(
    client: &Client,
    args: &Build,
    upload: impl AsyncFnOnce(&Uploader) -> Result<StartBuild>,
) -> Result<RequestedBuild> {
    let mut request = request(args)?;
    let moved_too = tag_to_move_too(client, &args.tags).await?;
    request.tags.get_or_insert_default().splice(..0, moved_too.map(String::from));
    let mut build = client.request_build(&request).await?;
    build.tags.retain(|tag| Some(tag.as_str()) != moved_too);
    let mut start = upload(&Uploader { client, template: &build.template_id }).await?;
    start.force = args.no_cache.then_some(true);
    start.entrypoint = args.own_start.entrypoint;
    start.init.clone_from(&args.own_start.init);
    start.start_cmd.clone_from(&args.start_cmd);
    start.ready_cmd.clone_from(&args.ready_cmd);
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
    Ok(build)
}

fn request(args: &Build) -> Result<NewBuild> {
    let mut request = NewBuild::default();
    request.cpu_count = args.shape.cpus;
    request.memory_mb = args.shape.memory_mib;
    request.disk_size_mb = args.shape.disk_mib;
    let (names, tags): (Vec<_>, Vec<_>) = args.tags.iter().map(|text| name_and_tag(text)).unzip();
    ensure!(
        names.iter().all(|name| *name == names[0]),
        "all the tags of a build must be of one name"
    );
    request.name = names.first().map(|name| (*name).to_owned());
    request.tags = Some(tags.into_iter().map(String::from).collect());
    Ok(request)
}

/// To Docker, `name` and `name:latest` are one tag. Here they are the tags `default` and `latest`, so a build for either
/// must also take the other if the template has it. Otherwise that would go on starting the old files.
async fn tag_to_move_too(client: &Client, given: &[String]) -> Result<Option<&'static str>> {
    let other_form = |text| match name_and_tag(text) {
        (name, "latest") => Some((short_form(name), "default")),
        (name, _) => (name == text).then_some((name, "latest")),
    };
    let is_given = |tag| given.iter().any(|text| name_and_tag(text).1 == tag);
    let mut others = given.iter().map(String::as_str).filter_map(other_form);
    let Some((name, other)) = others.find(|(_, tag)| !is_given(*tag)) else { return Ok(None) };
    // The server keeps one tag for both forms of such a name.
    if name.contains(['/', '.']) {
        return Ok(None);
    }
    match client.tags(name).await {
        Ok(tags) => Ok(tags.iter().any(|it| it.tag == other).then_some(other)),
        // If the name is not valid, the request for the build says why.
        Err(Error::Api { status: 400 | 404, .. }) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

fn name_and_tag(text: &str) -> (&str, &str) {
    match text.rsplit_once(':') {
        // A colon before a slash is that of a registry's port.
        Some((name, tag)) if !tag.contains('/') => (name, tag),
        _ if text.contains(['/', '.']) => (text, "latest"),
        _ => (text, "default"),
    }
}
