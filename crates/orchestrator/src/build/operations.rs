//! What each operation of a plan does, to a guest and to how its commands run.

use std::path::{Path, PathBuf};

use envd_proto::build::{Destination, Task};
use envd_proto::process::Config;
use snapshot_repo::Guest;

use super::Upload;
use super::context::{Context, Parcel};
use super::journal::Transcript;
use super::pipe::piped;
use super::plan::{Command, Files, Operation, Planned, Text};
use super::run::{Run, State};
use super::workshop::{Mode, Workshop};
use crate::error::Result;
use crate::limits;

/// There is a `workshop` if the operation [needs a guest](Operation::needs_guest), and `other` is the
/// stage that it copies from.
pub(super) async fn apply(
    run: &Run,
    step: &Planned,
    guest: &mut Guest,
    workshop: Option<&Workshop>,
    other: Option<State>,
) -> Result<()> {
    match (&step.operation, workshop) {
        (Operation::Env(variables), _) => {
            for (name, value) in variables {
                let value = expand(workshop, value).await?;
                if let Some(built) = &mut guest.built_env_vars {
                    built.insert(name.clone(), value.clone());
                }
                guest.env_vars.insert(name.clone(), value);
            }
            limits::check_variables(&guest.env_vars)?;
        }
        (Operation::Workdir(folder), _) => {
            let folder = expand(workshop, folder).await?;
            do_task(workshop, Task::MakeFolder(folder.clone())).await?;
            // With none so far, a relative one is in the user's home.
            let whole = Path::new(guest.workdir.as_deref().unwrap_or_default()).join(folder);
            guest.workdir =
                Some(PathBuf::from_iter(whole.components()).to_string_lossy().into_owned());
        }
        (Operation::User { name, .. }, _) => {
            let name = expand(workshop, name).await?;
            do_task(workshop, Task::AddUser(name.clone())).await?;
            guest.user = Some(name);
        }
        (Operation::AddUser(name), _) => {
            do_task(workshop, Task::AddUser(name.text.clone())).await?
        }
        (Operation::Run { command, args, .. }, Some(workshop)) => {
            let mut process = match command {
                Command::Login(script) => workshop.agent.shell(script, true).await?,
                Command::Program(argv) => Config::program(argv),
            };
            process.envs.clone_from(args);
            workshop.run(process, Transcript::new(Some((&run.journal, &step.label)))).await?;
        }
        (Operation::Copy { files, to, owner, mode }, Some(workshop)) => {
            let mut destination = Destination::default();
            (destination.path, destination.owner, destination.mode) =
                (expand(Some(workshop), to).await?, owner.clone(), *mode);
            copy(run, workshop, files, &destination, other).await?;
        }
        _ => {}
    }
    Ok(())
}

async fn expand(workshop: Option<&Workshop>, text: &Text) -> Result<String> {
    match workshop {
        Some(workshop) if text.expands => workshop.expand(&text.text).await,
        _ => Ok(text.text.clone()),
    }
}

async fn do_task(workshop: Option<&Workshop>, task: Task) -> Result<()> {
    let Some(workshop) = workshop else { return Ok(()) };
    workshop.agent.task(task).await.map(drop)
}

async fn copy(
    run: &Run,
    workshop: &Workshop,
    files: &Files,
    to: &Destination,
    other: Option<State>,
) -> Result<()> {
    let parcels = match (files, other) {
        (Files::Parcels(parcels, _), _) => parcels.clone(),
        (&Files::Upload(key, ref source), _) => {
            let source = source.clone();
            vec![
                run.node
                    .blocking(move |node| {
                        Context::open(Upload::Files(key).open(node)?)?.under(&source)
                    })
                    .await?,
            ]
        }
        (Files::Stage(_, patterns), other) => {
            let source =
                run.workshop(&other.expect("the stage has been made").disk, Mode::Working).await?;
            let (mut giver, mut taker) =
                (source.agent.connect().await?, workshop.agent.connect().await?);
            let archive = source.agent.watch(giver.copy_out(source.agent.key(), patterns)).await?;
            return source
                .agent
                .watch(workshop.agent.watch(taker.copy_in(workshop.agent.key(), to, archive)))
                .await;
        }
    };
    for parcel in parcels {
        let send = |archive| async {
            workshop
                .agent
                .watch(workshop.agent.connect().await?.copy_in(workshop.agent.key(), to, archive))
                .await
        };
        piped("read the files".into(), move |output| Parcel::write(&parcel, output), send).await?;
    }
    Ok(())
}
