//! `aenv-server doctor`. It makes the same choices as `serve`, and changes nothing.

use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use blockdev::Kind;
use guest_assets::Assets;
use vmm_firecracker::Firecracker;

use crate::settings::{Cluster, Settings};
use crate::setup::UBLK_DEVICES;
use crate::{host, key, listen};

/// What was found, and how a production host would differ.
struct Finding {
    fact: String,
    advice: Option<String>,
}

impl Finding {
    fn new(fact: impl Into<String>, advice: Option<&str>) -> Result<Self> {
        Ok(Self { fact: fact.into(), advice: advice.map(str::to_owned) })
    }
}

pub(crate) fn run(settings: &Settings) -> Result<()> {
    let mut checks = vec![
        ("account", crate::require_root("serve").and_then(|()| Finding::new("root", None))),
        ("kernel", kernel()),
        ("engine", engine(settings)),
        ("disk export", disk_export(settings)),
        ("network", network()),
        ("cgroups", cgroups(settings)),
        ("guest assets", assets(settings)),
        ("listening", listening(settings)),
    ];
    if !settings.cluster.etcd.is_empty() {
        checks.push(("cluster", etcd(settings)));
    }
    for (name, finding) in &checks {
        match finding {
            Ok(Finding { fact, advice: None }) => println!("ok    {name:<13}{fact}"),
            Ok(Finding { fact, advice: Some(advice) }) => {
                println!("note  {name:<13}{fact}\n{:19}{advice}", "")
            }
            Err(error) => println!("FAIL  {name:<13}{error:#}"),
        }
    }
    ensure!(checks.iter().all(|(_, finding)| finding.is_ok()), "this host cannot serve yet");
    Ok(())
}

fn kernel() -> Result<Finding> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let numbers: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    Finding::new(
        format!("Linux {release}"),
        (numbers < vec![6, 8]).then_some("Production wants Linux 6.8 or later."),
    )
}

fn engine(settings: &Settings) -> Result<Finding> {
    let (program, reason) = host::choose_engine(settings)?;
    let info = program.engine()?.info().clone();
    let emulated = format!(
        "Here {}. Production wants Firecracker, on bare metal or with nested virtualization.",
        host::EMULATION_WARNING
    );
    let advice = match (info.name.as_str(), info.kvm) {
        (Firecracker::NAME, _) => None,
        (_, true) => Some("Production wants Firecracker, which is jailed and starts faster."),
        (_, false) => Some(emulated.as_str()),
    };
    Finding::new(format!("{info}, because {reason}"), advice)
}

fn disk_export(settings: &Settings) -> Result<Finding> {
    let choice = host::choose_export(settings.disk_export)?;
    let fact = format!("{}, because {}", choice.name, choice.reason);
    if choice.name != Kind::Ublk.to_string() {
        let advice = "Production wants ublk: `modprobe ublk_drv`, and a server built with `--features ublk`.";
        return Finding::new(fact, Some(advice));
    }
    let Some(limit) = blockdev_ublk::device_limit() else { return Finding::new(fact, None) };
    let advice = "Older kernels hold root to that limit, and past it `auto` uses FUSE. `aenv-server setup` raises it.";
    Finding::new(format!("{fact}; ublks_max is {limit}"), (limit < UBLK_DEVICES).then_some(advice))
}

fn network() -> Result<Finding> {
    sandbox_net::check()?;
    Finding::new("namespaces, tun, veth and nftables work", None)
}

fn cgroups(settings: &Settings) -> Result<Finding> {
    let parent = settings.node.config()?.cgroup;
    match vmm::Cgroups::find(parent.as_deref()) {
        Ok(found) => Finding::new(format!("version {}", found.version()), None),
        Err(error) if parent.is_some() => Err(error.into()),
        Err(error) => Finding::new(
            error.to_string(),
            Some("VMs run without limits on their VMMs. Production wants /sys/fs/cgroup writable."),
        ),
    }
}

/// A port that is taken is no failure, since an upgrade asks while the old server still runs.
fn listening(settings: &Settings) -> Result<Finding> {
    settings.tls.as_ref().map(listen::acceptor).transpose()?;
    let mut found = Vec::new();
    for address in [settings.listen].into_iter().chain(settings.tls.as_ref().map(|it| it.listen)) {
        match TcpListener::bind(address) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                let advice = "Unless it is this server that has it, choose another.";
                return Finding::new(format!("{address} is in use"), Some(advice));
            }
            bound => bound.with_context(|| format!("cannot listen on {address}"))?,
        };
        found.push(format!("{address} is free"));
    }
    Finding::new(found.join(", and "), None)
}

fn etcd(settings: &Settings) -> Result<Finding> {
    // This reads its certificates.
    cluster::Member::new(&settings.cluster.options("unused"), "")?;
    // A service may be given it in a way that this process is not.
    let lack = key::of_cluster().err().map(|error| format!("Also, {error}."));
    let is_open = |address| TcpStream::connect_timeout(&address, Duration::from_secs(2)).is_ok();
    let mut members = settings.cluster.etcd.iter();
    match members.find(|url| !Cluster::addresses_of(url).into_iter().any(is_open)) {
        None => Finding::new("each member of etcd takes connections", lack.as_deref()),
        Some(url) => Finding::new(
            format!("etcd at {url} takes no connections"),
            Some("The server waits until one member does."),
        ),
    }
}

fn assets(settings: &Settings) -> Result<Finding> {
    let assets = Assets::open(&settings.assets)?;
    Finding::new(
        format!(
            "Linux {} and a base root, in {}",
            assets.kernel_release(),
            settings.assets.display()
        ),
        None,
    )
}
