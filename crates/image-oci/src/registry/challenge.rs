//! What a registry asks for in `WWW-Authenticate`.

#[derive(Debug, PartialEq)]
pub(super) enum Challenge {
    Basic,
    /// The registry wants a bearer token from the token service at the URL `realm`.
    Bearer {
        realm: String,
        service: Option<String>,
    },
}

impl Challenge {
    pub(super) fn parse(header: &str) -> Option<Self> {
        let (scheme, mut rest) = header.trim().split_once(' ').unwrap_or((header, ""));
        if scheme.eq_ignore_ascii_case("basic") {
            return Some(Self::Basic);
        }
        let mut realm = None;
        let mut service = None;
        while let Some((key, after)) = rest.split_once('=') {
            let (value, after) = match after.strip_prefix('"') {
                Some(quoted) => quoted.split_once('"')?,
                None => after.split_once(',').unwrap_or((after, "")),
            };
            match &*key.trim_matches([' ', ',']).to_ascii_lowercase() {
                "realm" => realm = realm.or(Some(value.to_owned())),
                "service" => service = Some(value.to_owned()),
                _ => {}
            }
            rest = after;
        }
        scheme.eq_ignore_ascii_case("bearer").then_some(Self::Bearer { realm: realm?, service })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commas_and_equals_signs_within_quotes_are_text() {
        let header =
            r#"Bearer scope="repository:a:pull,push",realm="https://a.test/t?x=1", service=hub"#;
        let expected =
            Challenge::Bearer { realm: "https://a.test/t?x=1".into(), service: Some("hub".into()) };
        assert_eq!(Challenge::parse(header), Some(expected));
        assert_eq!(
            ["basic realm=\"a\"", "Bearer", "Digest realm=a"].map(Challenge::parse),
            [Some(Challenge::Basic), None, None]
        );
    }
}
