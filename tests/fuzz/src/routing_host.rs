//! The host names that route to a sandbox. An input is a host, and on a second line the domain.

use api_types::SandboxHost;

use crate::Target;

pub(crate) const TARGET: Target = Target { name: "routing_host", run, seeds };

fn run(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (host, domain) = text.split_once('\n').unwrap_or((&text, "sandboxes.test"));
    let Some(parsed) = SandboxHost::parse(host, domain) else { return false };
    let SandboxHost { id, port } = &parsed;
    assert_ne!(*port, 0);
    assert!(!id.contains(['.', ':']), "{id:?} is more than one label");
    for same in [format!("{port}-{id}.{domain}"), format!("{}:1", host.to_ascii_uppercase())] {
        assert_eq!(SandboxHost::parse(&same, domain).as_ref(), Some(&parsed), "{same:?}");
    }
    assert_eq!(SandboxHost::parse(host, &format!("other.{domain}")), None);
    true
}

fn seeds() -> Vec<Vec<u8>> {
    let hosts = [
        "49983-i0a1b2c3d4e5f6.sandboxes.test",
        "65535-A-b.Sandboxes.Test.:443",
        "80-abc.localhost:8000\nlocalhost:8000",
    ];
    hosts.map(Vec::from).into()
}
