//! Evaluates instructions. An unsupported feature is an error if ignoring it would change the build's result.

use crate::lines::Instruction;
use crate::words::Expander;
use crate::{Action, Copy, Dockerfile, Files, Variables};

/// The instructions, each with the flags that it may have.
const KEYWORDS: [(&str, &[&str]); 17] = [
    ("ADD", &["chmod", "chown", "link"]),
    ("ARG", &[]),
    ("CMD", &[]),
    ("COPY", &["chmod", "chown", "from", "link"]),
    ("ENTRYPOINT", &[]),
    ("ENV", &[]),
    ("EXPOSE", &[]),
    ("FROM", &["platform"]),
    ("HEALTHCHECK", &["interval", "retries", "start-interval", "start-period", "timeout"]),
    ("LABEL", &[]),
    ("MAINTAINER", &[]),
    ("RUN", &["mount", "network"]),
    ("SHELL", &[]),
    ("STOPSIGNAL", &[]),
    ("USER", &[]),
    ("VOLUME", &[]),
    ("WORKDIR", &[]),
];

/// The proxy build arguments, which reach `RUN` without an `ARG` instruction. Their names may be in upper or
/// lower case.
const PROXIES: [&str; 5] = ["all_proxy", "ftp_proxy", "http_proxy", "https_proxy", "no_proxy"];

/// A script that writes its argument to a file and runs that file, so that its `#!` line takes effect.
const RUN_SCRIPT: &str =
    r#"f=/dev/shm/script.$$; printf %s "$1" >$f && chmod +x $f && $f; s=$?; rm -f $f; exit $s"#;

type Outcome<T> = Result<T, String>;

/// The variables, build arguments and shell that the instructions so far have set.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    env: Variables,
    args: Variables,
    shell: Option<Vec<String>>,
}

impl Scope {
    /// Makes the scope of a base image that has the variables `env`, and optionally a `SHELL`.
    pub fn new(env: Variables, shell: Option<Vec<String>>) -> Self {
        Self { env, args: Variables::new(), shell }
    }

    pub(crate) fn of_args(args: Variables) -> Self {
        Self { args, ..Self::default() }
    }

    pub(crate) fn into_args(self) -> Variables {
        self.args
    }

    /// Estimates how many bytes a clone of the scope takes.
    pub(crate) fn size(&self) -> usize {
        const PER_TEXT: usize = size_of::<String>();
        let variables = self.env.iter().chain(&self.args).flat_map(|(name, value)| [name, value]);
        variables.chain(self.shell.iter().flatten()).map(|text| text.len() + PER_TEXT).sum()
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.env.get(name).or(self.args.get(name)).map(String::as_str)
    }
}

pub(crate) fn check_keyword(it: &Instruction) -> Outcome<()> {
    let Some((_, flags)) = KEYWORDS.iter().find(|(keyword, _)| *keyword == it.keyword) else {
        let verdict =
            if it.keyword == "ONBUILD" { "is not supported" } else { "is not an instruction" };
        return Err(format!("{:.40} {verdict}", it.keyword.escape_debug().to_string()));
    };
    let is_cache = |mount: &str| mount.split(',').any(|field| field == "type=cache");
    let is_supported = |(name, value): &(String, String)| match &**name {
        "mount" => is_cache(value) && !value.contains("from="),
        "network" => matches!(&**value, "default" | "host"),
        _ => true,
    };
    match it.flags.iter().find(|flag| !flags.contains(&&*flag.0) || !is_supported(flag)) {
        Some((name, value)) => Err(format!("{} --{name}={value} is not supported", it.keyword)),
        None if it.rest.is_empty() => Err(format!("{} needs an argument", it.keyword)),
        None => Ok(()),
    }
}

pub(crate) fn actions(
    file: &Dockerfile,
    stage: usize,
    scope: &mut Scope,
    it: &Instruction,
) -> Outcome<Vec<Action>> {
    file.budget.spend(scope.size())?;
    let before = scope.clone();
    let words =
        Expander { escape: file.escape, budget: &file.budget, lookup: &|name| before.get(name) };
    let notice = |text: &str| vec![Action::Notice(format!("{} {text}", it.keyword))];
    Ok(match &*it.keyword {
        "ARG" => declare(file, scope, it).map(|()| Vec::new())?,
        "ENV" => {
            let variables = assignments(it, &words)?;
            scope.env.extend(variables.clone());
            vec![Action::Env(variables)]
        }
        "WORKDIR" => vec![Action::Workdir(non_empty(it, words.word(&it.rest)?)?)],
        "USER" => vec![Action::User(non_empty(it, words.word(&it.rest)?)?)],
        "SHELL" => {
            scope.shell = Some(
                it.list()
                    .filter(|it| !it.is_empty())
                    .ok_or("SHELL takes a JSON list of strings")?,
            );
            Vec::new()
        }
        "RUN" => {
            file.budget.spend(file.given.iter().map(|(name, it)| name.len() + it.len()).sum())?;
            let run = Action::Run { argv: command(it, scope)?, args: arguments(file, scope) };
            let cache = it.flag("mount").map(|_| {
                notice("--mount=type=cache has no effect: that folder stays in the template")
            });
            cache.into_iter().flatten().chain([run]).collect()
        }
        "COPY" | "ADD" => copies(file, stage, it, &words)?,
        "CMD" | "ENTRYPOINT" => notice("is not run: give the build a start command instead"),
        "HEALTHCHECK" => notice("is not run: give the build a ready command instead"),
        _ => Vec::new(),
    })
}

fn non_empty(it: &Instruction, text: String) -> Outcome<String> {
    Some(text).filter(|text| !text.is_empty()).ok_or_else(|| format!("{} is empty", it.rest))
}

pub(crate) fn declare(file: &Dockerfile, scope: &mut Scope, it: &Instruction) -> Outcome<()> {
    for word in
        (Expander { escape: file.escape, budget: &file.budget, lookup: &|_| None }).split(&it.rest)
    {
        let (name, default) =
            word.split_once('=').map_or((&*word, None), |(name, value)| (name, Some(value)));
        let default = default.map(|it| {
            Expander { escape: file.escape, budget: &file.budget, lookup: &|name| scope.get(name) }
                .word(it)
        });
        let value = file
            .given
            .get(name)
            .cloned()
            .or(default.transpose()?)
            .or(file.globals.get(name).cloned());
        file.budget.spend(value.as_ref().map_or(0, String::len))?;
        scope.args.extend(value.map(|value| (name.to_owned(), value)));
    }
    Ok(())
}

fn assignments(it: &Instruction, words: &Expander) -> Outcome<Variables> {
    let all = words.split(&it.rest);
    if !all[0].contains('=') {
        let (name, value) =
            it.rest.split_once(char::is_whitespace).ok_or("ENV needs a name and a value")?;
        return Ok([(words.word(name)?, words.word(value.trim_start())?)].into());
    }
    let pair = |word: &String| match word.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((words.word(name)?, words.word(value)?)),
        _ => Err(format!("expected NAME=VALUE, not {word}")),
    };
    all.iter().map(pair).collect()
}

fn arguments(file: &Dockerfile, scope: &Scope) -> Variables {
    let proxies =
        file.given.iter().filter(|(name, _)| PROXIES.contains(&&*name.to_ascii_lowercase()));
    let all = proxies.chain(&scope.args).filter(|(name, _)| !scope.env.contains_key(*name));
    all.map(|(name, value)| (name.clone(), value.clone())).collect()
}

fn command(it: &Instruction, scope: &Scope) -> Outcome<Vec<String>> {
    if let Some(argv) = it.list() {
        return Some(argv).filter(|argv| !argv.is_empty()).ok_or("RUN needs a program".into());
    }
    let is_bare = it.rest.starts_with("<<")
        && it.rest.trim_start_matches(['<', '-', ' ']).split_whitespace().count() == 1;
    let script = match &it.documents[..] {
        [only] if is_bare && only.content.starts_with("#!") => {
            return Ok(["/bin/sh", "-c", RUN_SCRIPT, "sh", &only.content].map(String::from).into());
        }
        [only] if is_bare => only.content.clone(),
        all => all
            .iter()
            .fold(it.rest.clone(), |script, it| format!("{script}\n{}{}", it.content, it.name)),
    };
    let shell = scope.shell.clone().unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]);
    Ok([shell, vec![script]].concat())
}

/// Returns the sources and then the destination of a `COPY` or `ADD`, unexpanded.
pub(crate) fn operands(it: &Instruction, words: &Expander) -> Vec<String> {
    it.list().unwrap_or_else(|| words.split(&it.rest))
}

fn copies(
    file: &Dockerfile,
    stage: usize,
    it: &Instruction,
    words: &Expander,
) -> Outcome<Vec<Action>> {
    let mut sources = operands(it, words);
    let destination = if sources.len() >= 2 { sources.pop() } else { None };
    let mut destination = words.word(
        &destination.ok_or_else(|| format!("{} needs a source and a destination", it.keyword))?,
    )?;
    if sources.len() > 1 && !destination.ends_with('/') {
        destination.push('/');
    }
    let owner =
        it.flag("chown").map(|text| words.word(text)).transpose()?.filter(|it| !it.is_empty());
    let octal = |text: String| {
        let mode = u32::from_str_radix(&text, 8).ok().filter(|mode| *mode <= 0o7777);
        mode.ok_or_else(|| format!("--chmod={text} is not supported: give the mode in octal"))
    };
    let mode = it.flag("chmod").map(|text| words.word(text).and_then(octal)).transpose()?;

    sources.retain(|source| it.documents.is_empty() || !source.starts_with("<<"));
    let patterns = sources.iter().map(|source| words.word(source)).collect::<Outcome<Vec<_>>>()?;
    if let Some(url) = patterns.iter().find(|it| it.contains("://") || it.starts_with("git@")) {
        return Err(format!("{} from a URL is not supported: fetch {url} in a RUN", it.keyword));
    }
    let mut all = match it.flag("from") {
        _ if patterns.is_empty() => Vec::new(),
        Some(from) => vec![Files::From(file.resolve(from, stage)?, patterns)],
        None if it.keyword == "ADD" => vec![Files::Unpacked(patterns)],
        None => vec![Files::Context(patterns)],
    };
    for document in &it.documents {
        let content = if document.expands {
            words.document(&document.content)?
        } else {
            document.content.clone()
        };
        all.push(Files::Text { name: document.name.clone(), content });
    }
    file.budget.spend(all.len() * (destination.len() + owner.as_ref().map_or(0, String::len)))?;
    let copy = |files| {
        Action::Copy(Copy { files, destination: destination.clone(), owner: owner.clone(), mode })
    };
    Ok(all.into_iter().map(copy).collect())
}
