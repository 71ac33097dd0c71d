//! The headers that the host sets in a guest's requests, and the placeholders for secrets in their values.

use std::collections::BTreeMap;

use egress_relay::protocol::Header;
use http::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use super::parse::{Destination, ParseError, check_length, invalid};

const MAX_HOSTS: usize = 10;
const MAX_HEADERS: usize = 20;
const MAX_HOST_BYTES: usize = 128;
const MAX_NAME_BYTES: usize = 64;
const MAX_VALUE_BYTES: usize = 2048;
/// These say where a request goes and where it ends, so no rule may change them.
const RESERVED_HEADERS: [&str; 7] =
    ["connection", "content-length", "host", "te", "trailer", "transfer-encoding", "upgrade"];

const PLACEHOLDER_START: &str = "${e2b.";
const SECRETS: &str = "secrets.";
const RANDOMIZED: &str = "v2.";
const PLACEHOLDER_FORM: &str = "a placeholder is written ${e2b.secrets.NAME}, with only letters, digits, '-' and '_' in the name";

/// For each hostname or `*.domain`, the headers to set in the guest's HTTPS requests to it. A rule opens no access.
///
/// ```
/// let mut rules = sandbox_net::Rules::default();
/// rules.insert("api.example.com", [("Authorization".into(), "Bearer ${e2b.secrets.key}".into())].into())?;
/// # Ok::<(), sandbox_net::ParseError>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rules(BTreeMap<String, BTreeMap<String, String>>);

impl Rules {
    /// Adds the rule for `host`, which must not have one yet.
    pub fn insert(
        &mut self,
        host: &str,
        headers: BTreeMap<String, String>,
    ) -> Result<(), ParseError> {
        check_length("bytes in a rule's host", host.len(), MAX_HOST_BYTES)?;
        check_length("hosts with rules", self.0.len() + 1, MAX_HOSTS)?;
        check_length("headers in a rule", headers.len(), MAX_HEADERS)?;
        if host == "*" {
            return Err(invalid(host, "a rule is for a hostname or for *.domain"));
        }
        let pattern: Destination = host.parse()?;
        if pattern.network().is_some() {
            return Err(invalid(
                host,
                "a rule is for a hostname or for *.domain, and not for an address",
            ));
        }
        if self.0.contains_key(&pattern.to_string()) {
            return Err(invalid(host, "it has a rule already"));
        }
        for (name, value) in &headers {
            check_header_name(name)?;
            check_value(name, value)?;
            if headers.keys().any(|other| other != name && other.eq_ignore_ascii_case(name)) {
                return Err(invalid(name, "a rule has this header twice"));
            }
        }
        self.0.insert(pattern.to_string(), headers);
        Ok(())
    }

    /// Whether there is no rule.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each rule's host and headers, apart from the headers that have a randomized placeholder. Whoever knows such a
    /// value can have it filled, so it is not to be shown.
    pub fn visible(&self) -> impl Iterator<Item = (&str, BTreeMap<String, String>)> {
        self.0.iter().map(|(host, headers)| {
            let shown = headers.iter().filter(|(_, value)| !is_conditional(value));
            (host.as_str(), shown.map(|(name, value)| (name.clone(), value.clone())).collect())
        })
    }

    /// The hostnames that have a rule of their own.
    pub(crate) fn hostnames(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str).filter(|host| !host.starts_with('*'))
    }

    /// The headers of the rule for `hostname` itself, or else of the longest wildcard that matches it.
    pub(crate) fn headers_for(&self, hostname: &str) -> Vec<Header> {
        let mut wildcards =
            hostname.match_indices('.').map(|(dot, _)| format!("*{}", &hostname[dot..]));
        let rule = self.0.get(hostname).or_else(|| wildcards.find_map(|it| self.0.get(&it)));
        let header = |(name, value): (&String, &String)| Header {
            name: name.clone(),
            value: value.clone(),
            has_secrets: value.contains(PLACEHOLDER_START),
            is_conditional: is_conditional(value),
        };
        rule.into_iter().flatten().map(header).collect()
    }
}

pub(crate) fn check_header_name(name: &str) -> Result<(), ParseError> {
    check_length("bytes in a header's name", name.len(), MAX_NAME_BYTES)?;
    let parsed = HeaderName::try_from(name)
        .map_err(|_| invalid(name, "it is not the name of an HTTP header"))?;
    if RESERVED_HEADERS.contains(&parsed.as_str()) {
        return Err(invalid(name, "this header cannot be set, since HTTP itself needs it"));
    }
    Ok(())
}

/// An error names the header and not its value, which may be a key.
fn check_value(name: &str, value: &str) -> Result<(), ParseError> {
    check_length("bytes in a header's value", value.len(), MAX_VALUE_BYTES)?;
    HeaderValue::try_from(value)
        .map_err(|_| invalid(name, "its value must be one line of printable ASCII"))?;
    let parts = split(value).map_err(|fault| invalid(name, fault))?;
    let is_mistyped = |part: &Part| matches!(part, Part::Text(text) if text.to_ascii_lowercase().contains("e2b.secrets."));
    if parts.iter().any(is_mistyped) { Err(invalid(name, PLACEHOLDER_FORM)) } else { Ok(()) }
}

fn is_conditional(value: &str) -> bool {
    split(value)
        .into_iter()
        .flatten()
        .any(|part| matches!(part, Part::Secret(Placeholder::Randomized(_))))
}

/// How a header's value refers to a secret.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Placeholder {
    /// `${e2b.secrets.NAME}`. The name is in lower case here.
    Named(String),
    /// `${e2b.secrets.v2.TOKEN}`, with the random token that the secret was given at its creation.
    Randomized(String),
}

impl std::fmt::Display for Placeholder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Named(name) => write!(f, "{PLACEHOLDER_START}{SECRETS}{name}}}"),
            Self::Randomized(token) => {
                write!(f, "{PLACEHOLDER_START}{SECRETS}{RANDOMIZED}{token}}}")
            }
        }
    }
}

/// A piece of a header's value.
#[derive(Debug, PartialEq)]
pub(crate) enum Part<'a> {
    Text(&'a str),
    Secret(Placeholder),
}

/// Splits a header's value at its placeholders.
pub(crate) fn split(value: &str) -> Result<Vec<Part<'_>>, &'static str> {
    let mut pieces = value.split(PLACEHOLDER_START);
    let mut parts = Vec::from_iter(pieces.next().map(Part::Text));
    for piece in pieces {
        let (inside, after) = piece
            .split_once('}')
            .ok_or("its value has a placeholder that is unclosed or nested")?;
        if inside.starts_with("identity.") {
            return Err("only the placeholders of secrets are supported, and not those of `iam`");
        }
        let reference = inside.strip_prefix(SECRETS).ok_or(PLACEHOLDER_FORM)?;
        let token = reference.strip_prefix(RANDOMIZED);
        let word = token.unwrap_or(reference);
        if word.is_empty() || !word.bytes().all(crate::hostname::is_hostname_byte) {
            return Err(PLACEHOLDER_FORM);
        }
        let placeholder = match token {
            Some(token) => Placeholder::Randomized(token.to_owned()),
            None => Placeholder::Named(word.to_ascii_lowercase()),
        };
        parts.extend([Part::Secret(placeholder), Part::Text(after)]);
    }
    Ok(parts)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(rules: &mut Rules, host: &str, name: &str, value: &str) -> Result<(), ParseError> {
        rules.insert(host, [(name.into(), value.into())].into())
    }

    #[test]
    fn an_exact_host_wins_and_then_the_longest_wildcard() {
        let mut rules = Rules::default();
        for host in ["*.test", "*.A.test", "x.a.test."] {
            add(&mut rules, host, "Rule", host).unwrap();
        }
        let rule_for = |name| rules.headers_for(name).pop().map(|it| it.value).unwrap_or_default();
        assert_eq!(
            ["x.a.test", "y.x.a.test", "a.test", "test"].map(rule_for),
            ["x.a.test.", "*.A.test", "*.test", ""]
        );
    }

    #[test]
    fn a_value_is_split_at_each_placeholder_of_a_secret() {
        let named = Part::Secret(Placeholder::Named("key".into()));
        let randomized = Part::Secret(Placeholder::Randomized("Ab".into()));
        let parts = split("${HOME} ${e2b.secrets.KEY}:${e2b.secrets.v2.Ab}").unwrap();
        assert_eq!(
            parts,
            [Part::Text("${HOME} "), named, Part::Text(":"), randomized, Part::Text("")]
        );
    }

    #[test]
    fn a_header_with_a_randomized_placeholder_is_conditional_and_hidden() {
        let mut rules = Rules::default();
        add(&mut rules, "a.test", "Key", "${e2b.secrets.v2.abc}").unwrap();
        assert!(rules.headers_for("a.test")[0].is_conditional);
        assert_eq!(Vec::from_iter(rules.visible()), [("a.test", BTreeMap::new())]);
    }

    #[test]
    fn an_error_names_the_fault_and_never_the_value() {
        for (host, name, value, expected) in [
            ("*", "A", "key", "*.domain"),
            ("192.0.2.1", "A", "key", "not for an address"),
            ("a.test", "A B", "key", "not the name"),
            ("a.test", "Host", "key", "cannot be set"),
            ("a.test", "A", "key\r\nB: 1", "one line"),
            ("a.test", "A", "key ${ E2B.secrets.a }", "is written"),
            ("a.test", "A", "key ${e2b.secret.a}", "is written"),
            ("a.test", "A", "key ${e2b.secrets.a", "unclosed"),
            ("a.test", "A", "key ${e2b.secrets.${e2b.secrets.a}}", "nested"),
            ("a.test", "A", "key ${e2b.identity.tokens.a}", "`iam`"),
            ("a.test", "A", &"key".repeat(683), "limit of 2048"),
        ] {
            let error = add(&mut Rules::default(), host, name, value).unwrap_err().to_string();
            assert!(error.contains(expected) && !error.contains("key"), "{error}");
        }
    }
}
