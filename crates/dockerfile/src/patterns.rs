//! Patterns for the files of a build's context. Paths are relative to the context, and separated by `/`.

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
    /// Parses a pattern. As in Docker, `..` cannot lead above the context, and a leading `/` means the
    /// context's root.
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

    /// Whether the pattern matches `path` itself.
    pub fn matches(&self, path: &str) -> bool {
        self.states(path).last().is_some_and(|last| last.contains(&self.0.len()))
    }

    /// Whether the pattern matches `path` or one of its ancestors.
    pub fn covers(&self, path: &str) -> bool {
        self.states(path).iter().any(|states| states.contains(&self.0.len()))
    }

    /// Whether the pattern could match anything inside the folder `path`, or matches that folder or one of its
    /// ancestors.
    pub fn reaches_into(&self, path: &str) -> bool {
        self.covers(path) || self.states(path).last().is_some_and(|last| !last.is_empty())
    }

    /// Runs the pattern over `path` as a non-deterministic automaton, whose state is the number of parts
    /// consumed. Returns the possible states before the first name in `path` and after each name.
    fn states(&self, path: &str) -> Vec<Vec<usize>> {
        // `**` may match no name at all, except at the end of the pattern, where it needs at least one.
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

/// A `.dockerignore` file. The last line that matches a path or one of its ancestors decides whether the path
/// is ignored.
#[derive(Clone, Debug, Default)]
pub struct Ignore(Vec<(Pattern, bool)>);

impl Ignore {
    /// Parses the text of a `.dockerignore` file.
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

    /// Whether a `!` line could re-include anything inside the folder `path`.
    pub fn has_exception_in(&self, path: &str) -> bool {
        self.0.iter().any(|(pattern, ignores)| !ignores && pattern.reaches_into(path))
    }
}
