//! The host names under which a sandbox's ports are reached.

/// The sandbox and the port that a host name of the form `<port>-<id>.<domain>` refers to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SandboxHost {
    /// The sandbox's id, in lower case.
    pub id: String,
    /// The port in the sandbox.
    pub port: u16,
}

impl SandboxHost {
    /// Parses `host` as `<port>-<id>.<domain>`, and returns `None` if it has another form. A `:port` suffix on
    /// `host` or `domain` is ignored.
    pub fn parse(host: &str, domain: &str) -> Option<Self> {
        let name =
            |text: &str| Some(text.split(':').next()?.trim_end_matches('.').to_ascii_lowercase());
        let host = name(host)?;
        let (label, rest) = host.split_once('.')?;
        if rest != name(domain)? {
            return None;
        }
        let (port, id) = label.split_once('-')?;
        Some(Self { id: id.to_owned(), port: parse_port(port)? })
    }
}

/// Parses the number of a port in a sandbox. Returns `None` unless it is from 1 to 65535.
pub fn parse_port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|port| *port != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_names_a_sandbox_only_directly_under_the_domain() {
        let parse = |host| SandboxHost::parse(host, "sandboxes.test:8000");
        for host in ["80-abc.sandboxes.test", "80-abc.sandboxes.test:1", "80-ABC.Sandboxes.Test."] {
            assert_eq!(parse(host), Some(SandboxHost { id: "abc".into(), port: 80 }), "{host}");
        }
        for host in [
            "",
            "[::1]:8000",
            "127.0.0.1",
            "api.sandboxes.test",
            "my-api.sandboxes.test",
            "80-abc.other.test",
            "80-abc.more.sandboxes.test",
            "0-abc.sandboxes.test",
            "65536-abc.sandboxes.test",
        ] {
            assert_eq!(parse(host), None, "{host}");
        }
    }
}
