//! Plans the stages of a Dockerfile.

use std::collections::HashMap;
use std::sync::Arc;

use dockerfile::{Action, Origin, Scope};
use sandbox_model::{IoError, with_causes};

use super::{Command, Files, Operation, Root, Roots, Stage, Text};
use crate::context::{Context, Selection};
use crate::error::{Error, Result};
use crate::recipe::Dockerfile;
use crate::record::{BASE, Failure, InStep};
use crate::uploads::Upload;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

struct Stages<'a> {
    roots: &'a Roots<'a>,
    context: Option<Arc<Context>>,
    done: HashMap<usize, (Stage, Scope)>,
}

pub(super) async fn stage(roots: &Roots<'_>, given: Dockerfile) -> Result<Stage, Failure> {
    let malformed = |error: dockerfile::Error| {
        Failure::new(BASE, format!("the Dockerfile cannot be built: {error}"))
    };
    let file = dockerfile::Dockerfile::parse(&given.text, &given.args).map_err(malformed)?;
    let target = file.target(given.target.as_deref()).map_err(malformed)?;
    let uploads = roots.planner.sources.uploads.clone();
    let open_context = move || {
        let Some(key) = given.context else { return Ok(None) };
        Context::open(uploads.open(Upload::Files(key))?).map(|context| Some(Arc::new(context)))
    };
    let context = roots.planner.tasks.blocking(open_context).await.in_step(BASE)?;
    let mut stages = Stages { roots, context, done: HashMap::new() };

    let mut numbers = 1..;
    for index in file.needs(target).map_err(malformed)?.0 {
        let (mut stage, mut scope) =
            on_line(stages.begin(file.origin(index)).await, file.line(index)).in_step(BASE)?;
        for (step, number) in
            file.steps(index, &mut scope).map_err(malformed)?.into_iter().zip(&mut numbers)
        {
            let label = format!("{number}");
            let operation =
                on_line(stages.operation(step.action).await, step.line).in_step(&label)?;
            stage.push(label, format!("line {}, {}", step.line, step.text), operation);
        }
        stages.done.insert(index, (stage, scope));
    }
    Ok(stages.done[&target].0.clone())
}

fn on_line<T>(outcome: Result<T>, line: usize) -> Result<T> {
    outcome.map_err(|error| Error::Invalid(format!("line {line}: {}", with_causes(&error))))
}

fn unsupported(part: &impl std::fmt::Debug) -> Error {
    Error::Invalid(format!("this server cannot build {part:?}"))
}

impl Stages<'_> {
    /// Returns the stage and the scope that a `FROM` or a `--from` starts with. A template is preferred to an
    /// image of the same name, just as Docker prefers a locally built image.
    async fn begin(&self, origin: &Origin) -> Result<(Stage, Scope)> {
        let mut stage = match origin {
            Origin::Stage(earlier) => return Ok(self.done[earlier].clone()),
            Origin::Scratch => self.roots.scratch(),
            Origin::Image(text) => match self.own_template(text).await? {
                Some(name) => self.roots.template(name).await?,
                None => self.roots.image(text.parse()?).await?,
            },
            other => return Err(unsupported(other)),
        };
        let basis = stage.basis.clone().unwrap_or_default();
        if basis.has_triggers {
            let message = "the image has ONBUILD instructions, which are not supported";
            return Err(Error::Invalid(message.into()));
        }
        let mut env = match stage.root.clone() {
            Root::Image(source) => source.config.env.clone(),
            Root::Template(_, parent) => {
                if parent.guest.user.is_none() {
                    stage.push(
                        BASE.into(),
                        "USER root".into(),
                        Operation::User { name: Text::literal("root".into()), adds: false },
                    );
                }
                if parent.guest.workdir.is_none() {
                    stage.push(
                        BASE.into(),
                        "WORKDIR /".into(),
                        Operation::Workdir(Text::literal("/".into())),
                    );
                }
                parent.guest.env_vars.clone()
            }
        };
        env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
        Ok((stage, Scope::new(env, basis.shell)))
    }

    /// Returns the name of the template that `text` means, if any. `latest` also means the tag `default`.
    async fn own_template<'t>(&self, text: &'t str) -> Result<Option<&'t str>> {
        for text in [text].into_iter().chain(text.strip_suffix(":latest")) {
            if let Ok(name) = text.parse()
                && self.roots.planner.templates.look_up(&name).await?.is_some()
            {
                return Ok(Some(text));
            }
        }
        Ok(None)
    }

    async fn operation(&self, action: Action) -> Result<Operation> {
        Ok(match action {
            Action::Run { argv, args, .. } => {
                Operation::Run { command: Command::Program(argv), user: None, args }
            }
            Action::Copy(copy) => Operation::Copy {
                files: self.files(copy.files).await?,
                to: Text::literal(copy.destination),
                owner: copy.owner,
                mode: copy.mode,
            },
            Action::Env(variables) => Operation::Env(
                variables.into_iter().map(|(name, it)| (name, Text::literal(it))).collect(),
            ),
            Action::Workdir(folder) => Operation::Workdir(Text::literal(folder)),
            Action::User(name) => Operation::User { name: Text::literal(name), adds: false },
            Action::Notice(text) => Operation::Notice(text),
            other => return Err(unsupported(&other)),
        })
    }

    async fn files(&self, files: dockerfile::Files) -> Result<Files> {
        if let dockerfile::Files::From(origin, patterns) = files {
            return Ok(Files::Stage(self.begin(&origin).await?.0, patterns));
        }
        let context = self
            .context
            .clone()
            .ok_or_else(|| Error::Invalid("the build has no context to copy from".into()));
        let choose = move || {
            let selections = match files {
                dockerfile::Files::Text { name, content } => vec![Selection::text(name, content)],
                dockerfile::Files::Unpacked(patterns) => context?.matching(&patterns, true)?,
                dockerfile::Files::Context(patterns) | dockerfile::Files::From(_, patterns) => {
                    context?.matching(&patterns, false)?
                }
                other => return Err(unsupported(&other)),
            };
            let digests = selections.iter().map(Selection::digest).collect::<Result<_, _>>();
            Ok(Files::Selections(
                selections,
                digests.map_err(|source| IoError::new("read the files", source))?,
            ))
        };
        self.roots.planner.tasks.blocking(choose).await
    }
}
