//! Steps, as E2B's SDKs send them.

use super::{Command, Files, Operation, Planner, Stage, Text};
use crate::build::record::BASE;
use crate::build::{Action, Base, Step};
use crate::error::Result;

pub(super) async fn stage(planner: &Planner<'_>, base: Base, steps: Vec<Step>) -> Result<Stage> {
    let mut stage = match base {
        Base::Template(name) => planner.template(&name).await?,
        Base::Image(image) => {
            let mut stage = planner.image(image).await?;
            stage.push(
                BASE.into(),
                "Add the account `user`".into(),
                Operation::AddUser(Text::literal("user".into())),
            );
            stage
        }
    };
    for (number, Step { action, force }) in (1..).zip(steps) {
        stage.is_forced |= force;
        stage.push(format!("{number}"), title(&action), operation(action));
    }
    Ok(stage)
}

/// It leaves out variables' values, which may be secret.
fn title(action: &Action) -> String {
    match action {
        Action::Run { command, .. } => format!("RUN {command}"),
        Action::Copy { source, destination, .. } => format!("COPY {source} {destination}"),
        Action::Env(variables) => {
            format!("ENV {}", Vec::from_iter(variables.keys().map(String::as_str)).join(" "))
        }
        Action::Workdir(folder) => format!("WORKDIR {folder}"),
        Action::User(name) => format!("USER {name}"),
    }
}

fn operation(action: Action) -> Operation {
    let text = |text: String| Text { expands: text.contains('$'), text };
    match action {
        Action::Run { command, user } => {
            Operation::Run { command: Command::Login(command), user, args: [].into() }
        }
        Action::Copy { files, source, destination, owner, mode } => Operation::Copy {
            files: Files::Upload(files, source),
            to: text(destination),
            owner: Some(owner.unwrap_or_default()),
            mode,
        },
        Action::Env(variables) => {
            Operation::Env(variables.into_iter().map(|(name, value)| (name, text(value))).collect())
        }
        Action::Workdir(folder) => Operation::Workdir(text(folder)),
        Action::User(name) => Operation::User { name: text(name), adds: true },
    }
}
