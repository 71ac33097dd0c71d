//! A Dockerfile's stages, and what each starts from.

use crate::budget::Budget;
use crate::evaluate::{self, Scope};
use crate::lines::{self, Instruction};
use crate::words::Expander;
use crate::{Error, Origin, Pattern, Step, Variables};

const PLATFORM: &str = "linux/amd64";
const MAX_INSTRUCTIONS: usize = 10_000;
const MAX_STAGES: usize = 250;

/// A Dockerfile, with the arguments of one build. Stages are numbered from 0.
#[derive(Clone, Debug)]
pub struct Dockerfile {
    pub(crate) escape: char,
    /// The build arguments that the caller supplied.
    pub(crate) given: Variables,
    /// The global build arguments: the predefined ones, and those declared before the first `FROM`.
    pub(crate) globals: Variables,
    pub(crate) budget: Budget,
    stages: Vec<Stage>,
}

#[derive(Clone, Debug)]
struct Stage {
    line: usize,
    name: Option<String>,
    origin: Origin,
    instructions: Vec<Instruction>,
}

impl Dockerfile {
    /// Parses a Dockerfile. `args` holds values for its `ARG`s.
    pub fn parse(text: &str, args: &Variables) -> Result<Self, Error> {
        let (instructions, escape) = lines::instructions(text)?;
        if let Some(excess) = instructions.get(MAX_INSTRUCTIONS) {
            let reason = format!("it passes the limit of {MAX_INSTRUCTIONS} instructions");
            return Err(Error::at(excess.line, reason));
        }
        let platform =
            [("PLATFORM", PLATFORM), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
        let globals = ["BUILD", "TARGET"]
            .map(|side| platform.map(|(name, value)| (format!("{side}{name}"), value.into())));
        let mut file = Self {
            escape,
            given: args.clone(),
            globals: globals.into_iter().flatten().collect(),
            budget: Budget::default(),
            stages: Vec::new(),
        };
        for instruction in instructions {
            let at = |reason| Error::at(instruction.line, reason);
            evaluate::check_keyword(&instruction).map_err(at)?;
            match (&*instruction.keyword, file.stages.last_mut()) {
                ("FROM", _) => file.stages.push(file.begin(&instruction).map_err(at)?),
                (_, Some(stage)) => stage.instructions.push(instruction),
                ("ARG", None) => {
                    let mut scope = Scope::of_args(file.globals.clone());
                    file.budget.spend(scope.size()).map_err(at)?;
                    evaluate::declare(&file, &mut scope, &instruction).map_err(at)?;
                    file.globals = scope.into_args();
                }
                (keyword, None) => return Err(at(format!("{keyword} comes before any FROM"))),
            }
        }
        Ok(file)
    }

    fn begin(&self, from: &Instruction) -> Result<Stage, String> {
        if self.stages.len() == MAX_STAGES {
            return Err(format!("it passes the limit of {MAX_STAGES} stages"));
        }
        let platform = from.flag("platform").map(|it| self.expand_global(it)).transpose()?;
        if let Some(other) = platform.filter(|it| {
            !it.starts_with(PLATFORM) && !matches!(&**it, "" | "amd64" | "linux/x86_64")
        }) {
            return Err(format!("the platform {other} is not supported: sandboxes are {PLATFORM}"));
        }
        let (image, name) = match Vec::from_iter(from.rest.split_whitespace())[..] {
            [image] => (image, None),
            [image, word, name] if word.eq_ignore_ascii_case("as") => {
                (image, Some(name.to_ascii_lowercase()))
            }
            _ => return Err("expected FROM IMAGE [AS NAME]".into()),
        };
        if let Some(name) = name.as_ref().filter(|name| self.named(name).is_some()) {
            return Err(format!("there is a stage {name} already"));
        }
        let origin = self.resolve(image, self.stages.len())?;
        Ok(Stage { line: from.line, name, origin, instructions: Vec::new() })
    }

    fn expand_global(&self, text: &str) -> Result<String, String> {
        Expander {
            escape: self.escape,
            budget: &self.budget,
            lookup: &|name| self.globals.get(name).map(String::as_str),
        }
        .word(text)
    }

    fn named(&self, name: &str) -> Option<usize> {
        self.stages
            .iter()
            .position(|it| it.name.as_ref().is_some_and(|it| it.eq_ignore_ascii_case(name)))
    }

    /// Resolves the operand of a `FROM` or a `--from` to an earlier stage, an image or `scratch`. `user` is the
    /// number of the stage in which the operand appears.
    pub(crate) fn resolve(&self, text: &str, user: usize) -> Result<Origin, String> {
        let name = self.expand_global(text)?;
        match self.named(&name).or(name.parse().ok()) {
            Some(stage) if stage < user => Ok(Origin::Stage(stage)),
            Some(_) => Err(format!("{name} is not an earlier stage")),
            None if name.is_empty() => Err(format!("{text} is empty")),
            None if name == "scratch" => Ok(Origin::Scratch),
            None => Ok(Origin::Image(name)),
        }
    }

    /// Returns the number of the stage called `name`, or of the last stage if no name is given.
    pub fn target(&self, name: Option<&str>) -> Result<usize, Error> {
        let missing = |reason| Error { line: None, reason };
        match name {
            Some(name) => {
                self.named(name).ok_or_else(|| missing(format!("it has no stage {name:?}")))
            }
            None => {
                self.stages.len().checked_sub(1).ok_or_else(|| missing("it has no FROM".into()))
            }
        }
    }

    /// What a stage starts from.
    ///
    /// # Panics
    ///
    /// If no stage has that number.
    pub fn origin(&self, stage: usize) -> &Origin {
        &self.stages[stage].origin
    }

    /// The line on which a stage starts.
    ///
    /// # Panics
    ///
    /// If no stage has that number.
    pub fn line(&self, stage: usize) -> usize {
        self.stages[stage].line
    }

    /// Returns the stages that must be built for `target`, in order and ending with `target`, and the images
    /// that they use.
    ///
    /// # Panics
    ///
    /// If no stage has that number.
    pub fn needs(&self, target: usize) -> Result<(Vec<usize>, Vec<String>), Error> {
        let mut stages = vec![target];
        let mut images = Vec::new();
        for (number, stage) in self.stages.iter().enumerate().rev() {
            if !stages.contains(&number) {
                continue;
            }
            let copied = stage.instructions.iter().filter_map(|it| {
                Some(
                    self.resolve(it.flag("from")?, number)
                        .map_err(|reason| Error::at(it.line, reason)),
                )
            });
            for origin in copied.chain([Ok(stage.origin.clone())]) {
                match origin? {
                    Origin::Stage(earlier) if !stages.contains(&earlier) => stages.push(earlier),
                    Origin::Image(image) if !images.contains(&image) => images.push(image),
                    _ => {}
                }
            }
        }
        stages.sort_unstable();
        Ok((stages, images))
    }

    /// Returns patterns that cover every file that a build of `target` can copy from its context. They may
    /// cover more: a source with a variable in it yields a pattern for the whole context.
    ///
    /// # Panics
    ///
    /// If no stage has that number.
    pub fn context_needed(&self, target: usize) -> Result<Vec<Pattern>, Error> {
        let stages = self.needs(target)?.0;
        let instructions = stages.iter().flat_map(|stage| &self.stages[*stage].instructions);
        let copies = instructions
            .filter(|it| matches!(&*it.keyword, "COPY" | "ADD") && it.flag("from").is_none());
        let literal = Expander { escape: self.escape, budget: &self.budget, lookup: &|_| None };
        let sources =
            copies.flat_map(|it| evaluate::operands(it, &literal).into_iter().rev().skip(1));
        let pattern = |source: String| {
            let path = if source.contains('$') { None } else { literal.word(&source).ok() };
            Pattern::new(&path.unwrap_or_default())
        };
        Ok(sources.filter(|it| !it.starts_with("<<")).map(pattern).collect())
    }

    /// Evaluates a stage into steps. `scope` must be the scope of the stage's origin, and is updated to the
    /// scope at the end of the stage.
    ///
    /// # Panics
    ///
    /// If no stage has that number.
    pub fn steps(&self, stage: usize, scope: &mut Scope) -> Result<Vec<Step>, Error> {
        let mut steps = Vec::new();
        for it in &self.stages[stage].instructions {
            let actions = evaluate::actions(self, stage, scope, it)
                .map_err(|reason| Error::at(it.line, reason))?;
            steps.extend(actions.into_iter().map(|action| Step {
                line: it.line,
                text: it.text(),
                action,
            }));
        }
        Ok(steps)
    }
}
