//! Patterns for the files of a build's context. Paths are relative to it, with `/` between their parts.

use glob::MatchOptions;

use crate::Error;

const OPTIONS: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

/// A path in which `*`, `?` and `[…]` match within a name, and `**` any number of folders.
#[derive(Clone, Debug)]
pub struct Pattern(Vec<Part>);

#[derive(Clone, Debug)]
enum Part {
    AnyDepth,
    Name(String, Option<glob::Pattern>),
}

impl Pattern {
    /// As for Docker, `..` does not lead above the context, and a leading `/` means its root.
    pub fn new(text: &str) -> Self {
        let mut parts = Vec::new();
        for name in text.split('/').filter(|name| !matches!(*name, "" | ".")) {
            let wild =
                |name: &str| glob::Pattern::new(&name.replace("**", "*").replace("[^", "[!")).ok();
            match name {
                ".." => _ = parts.pop(),
                "**" if matches!(parts.last(), Some(Part::AnyDepth)) => {}
                "**" => parts.push(Part::AnyDepth),
                _ if name.starts_with("**") => {
                    parts.extend([Part::AnyDepth, Part::Name(name.into(), wild(name))])
                }
                _ => parts.push(Part::Name(name.into(), wild(name))),
            }
        }
        Self(parts)
    }

    /// Whether it matches `path` itself.
    pub fn matches(&self, path: &str) -> bool {
        self.states(path).last().is_some_and(|last| last.contains(&self.0.len()))
    }

    /// Whether it matches `path`, or a folder above that.
    pub fn covers(&self, path: &str) -> bool {
        self.states(path).iter().any(|states| states.contains(&self.0.len()))
    }

    /// Whether it could cover anything in the folder `path`.
    pub fn reaches_into(&self, path: &str) -> bool {
        self.covers(path) || self.states(path).last().is_some_and(|last| !last.is_empty())
    }

    /// How many of its parts can have been used up, before `path` and after each name in it.
    fn states(&self, path: &str) -> Vec<Vec<usize>> {
        // A final `**` stands for at least one name.
        let skips =
            |at: usize| matches!(self.0.get(at), Some(Part::AnyDepth)) && at + 1 < self.0.len();
        let close = |mut states: Vec<usize>| {
            states.extend(Vec::from_iter(states.iter().filter(|at| skips(**at)).map(|at| at + 1)));
            states.sort_unstable();
            states.dedup();
            states
        };
        let mut all = vec![close(vec![0])];
        for name in path.split('/').filter(|name| !name.is_empty()) {
            let advance = |at: &usize| match self.0.get(*at) {
                Some(Part::AnyDepth) => vec![*at, at + 1],
                Some(Part::Name(text, wild))
                    if text == name
                        || wild.as_ref().is_some_and(|it| it.matches_with(name, OPTIONS)) =>
                {
                    vec![at + 1]
                }
                _ => Vec::new(),
            };
            all.push(close(all[all.len() - 1].iter().flat_map(advance).collect()));
        }
        all
    }
}

/// A `.dockerignore` file. The last line that covers a path decides.
#[derive(Clone, Debug, Default)]
pub struct Ignore(Vec<(Pattern, bool)>);

impl Ignore {
    /// Reads one.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
        let rule =
            |(number, line): (usize, &str)| match line.trim().strip_prefix('!').map(str::trim) {
                Some("") => Err(Error::at(number, "`!` needs a pattern")),
                exception => {
                    Ok((Pattern::new(exception.unwrap_or(line.trim())), exception.is_none()))
                }
            };
        let rules = lines
            .filter(|(_, line)| !line.starts_with('#'))
            .map(rule)
            .collect::<Result<Vec<_>, _>>()?;
        Ok(Self(rules.into_iter().filter(|(pattern, _)| !pattern.0.is_empty()).collect()))
    }

    /// Whether `path` is left out.
    pub fn ignores(&self, path: &str) -> bool {
        self.0
            .iter()
            .rfind(|(pattern, _)| pattern.covers(path))
            .is_some_and(|(_, ignores)| *ignores)
    }

    /// Whether an exception could bring back anything in the folder `path`.
    pub fn has_exception_in(&self, path: &str) -> bool {
        self.0.iter().any(|(pattern, ignores)| !ignores && pattern.reaches_into(path))
    }
}
