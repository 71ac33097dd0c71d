//! Runs a whole cluster on this machine's loopback until Ctrl-C. Only its logs are kept afterwards.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::clients::{self, NO_ETCD, NO_WEED};
use crate::process::Running;
use crate::progress::step;
use crate::servers::{self, HEALTH, await_answer, free_address, random_key, spawn_logged};
use crate::workspace::Workspace;

const NODES: usize = 3;
const SCHEDULERS: usize = 2;
const GATEWAY_PORT: u16 = 8080;
const BUCKET: &str = "snapshots";

struct Cluster<'a> {
    workspace: &'a Workspace,
    data: PathBuf,
    logs: PathBuf,
    /// One value that serves as the API key, the cluster's secret and the bucket's secret key.
    key: String,
    etcd: String,
    /// The cluster's processes, in the order in which they were started.
    running: Vec<(String, Running)>,
    homes: Vec<PathBuf>,
}

pub(crate) fn run(workspace: &Workspace) -> Result<()> {
    let _lock = workspace.lock("cluster")?;
    fs::create_dir_all(&workspace.clients)?;
    workspace.lock("clients").and_then(|_lock| clients::install_stores(workspace))?;
    let [data, logs] = ["cluster", "cluster-logs"].map(|name| workspace.cache.join(name));
    let homes = Vec::from_iter((1..=NODES).map(|number| data.join(format!("node-{number}"))));
    let (etcd, running) = Default::default();
    let mut cluster = Cluster { workspace, data, logs, key: random_key()?, etcd, running, homes };
    // Remove what an earlier run has left, in case it was killed.
    cluster.clear()?;
    let outcome = step("Start the cluster", || cluster.start())
        .and_then(|url| cluster.run_until_interrupted(&url));
    outcome.and(step("Stop the cluster", || cluster.clear()))
}

impl Cluster<'_> {
    /// Starts every process of the cluster, and returns the gateway's URL.
    fn start(&mut self) -> Result<String> {
        [&self.data, &self.logs].into_iter().try_for_each(fs::create_dir_all)?;
        self.start_etcd()?;
        let config = self.data.join("node.toml");
        let endpoint = self.start_s3()?;
        let settings = format!(
            "backend = 'oss'\nendpoint = '{endpoint}'\nbucket = '{BUCKET}'\nregion = 'local'"
        );
        fs::write(&config, format!("[repository]\n{settings}\n"))?;
        // Start the nodes one after another, so that only the first builds the template `base`.
        for (number, home) in (1..).zip(self.homes.clone()) {
            let mut serve = servers::server_command(self.workspace, "serve", &home)?;
            serve.arg("--config").arg(&config).env_remove("AWS_SESSION_TOKEN");
            serve.envs([("AWS_ACCESS_KEY_ID", "aenv"), ("AWS_SECRET_ACCESS_KEY", &self.key)]);
            self.start_part(&format!("node-{number}"), &mut serve, free_address()?)?;
        }
        let program = self.workspace.bin.join("aenv-server");
        for number in 1..=SCHEDULERS {
            self.start_part(
                &format!("scheduler-{number}"),
                Command::new(&program).arg("scheduler"),
                free_address()?,
            )?;
        }
        let usual =
            TcpListener::bind((Ipv4Addr::LOCALHOST, GATEWAY_PORT)).and_then(|it| it.local_addr());
        let address = usual.or_else(|_| free_address())?;
        self.start_part("gateway", Command::new(&program).arg("gateway"), address)?;
        Ok(format!("http://{address}"))
    }

    fn start_etcd(&mut self) -> Result<()> {
        let address = free_address()?;
        let peers = format!("http://{}", free_address()?);
        self.etcd = format!("http://{address}");
        let mut etcd = Command::new(clients::etcd(self.workspace).context(NO_ETCD)?);
        etcd.arg("--data-dir").arg(self.data.join("etcd")).arg("--auto-compaction-retention=5m");
        etcd.args(["--listen-client-urls", &self.etcd, "--advertise-client-urls", &self.etcd]);
        etcd.args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers]);
        self.launch(
            "etcd",
            etcd.arg(format!("--initial-cluster=default={peers}")),
            (address, HEALTH),
        )
    }

    /// Starts SeaweedFS, and returns its S3 endpoint.
    fn start_s3(&mut self) -> Result<String> {
        let dir = self.data.join("s3");
        let mut weed = Command::new(clients::weed(self.workspace).context(NO_WEED)?);
        fs::create_dir(&dir)?;
        let login = format!(r#"{{"accessKey": "aenv", "secretKey": "{}"}}"#, self.key);
        let identity =
            format!(r#"{{"name": "aenv", "credentials": [{login}], "actions": ["Admin"]}}"#);
        fs::write(dir.join("s3.json"), format!(r#"{{"identities": [{identity}]}}"#))?;
        weed.args(["server", "-dir=.", "-ip=127.0.0.1", "-master.telemetry=false"])
            .current_dir(&dir);
        weed.args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-volume.preStopSeconds=0"]);
        weed.args(["-volume.max=100", "-master.volumeSizeLimitMB=1024"]);
        let [master, volume, filer, s3] =
            [free_address()?, free_address()?, free_address()?, free_address()?];
        for (name, address) in
            [("master", master), ("volume", volume), ("filer", filer), ("s3", s3)]
        {
            weed.arg(format!("-{name}.port={}", address.port()));
            weed.arg(format!("-{name}.port.grpc={}", free_address()?.port()));
        }
        // The readiness probe also creates the bucket.
        self.launch("s3", &mut weed, (filer, &format!("PUT /buckets/{BUCKET}/.made")))?;
        Ok(format!("http://{s3}"))
    }

    fn start_part(&mut self, name: &str, command: &mut Command, address: SocketAddr) -> Result<()> {
        command
            .args(["--etcd", &self.etcd, "--listen", &address.to_string()])
            .env("AENV_API_KEY", &self.key);
        self.launch(name, command, (address, HEALTH))
    }

    /// Starts a process, and waits until it answers `probe`. It gets its own process group, so that Ctrl-C
    /// does not end etcd and the S3 server while the nodes still need them to stop.
    fn launch(
        &mut self,
        name: &str,
        command: &mut Command,
        probe: (SocketAddr, &str),
    ) -> Result<()> {
        let log = self.logs.join(format!("{name}.log"));
        let mut process = spawn_logged(command.process_group(0), &log)?;
        let answered = await_answer(self.workspace, &mut process, probe, &log);
        self.running.push((name.to_owned(), process));
        answered.with_context(|| format!("cannot start {name}"))
    }

    fn run_until_interrupted(&self, url: &str) -> Result<()> {
        let key = &self.key;
        let bin = self.workspace.bin.display();
        println!("\nThe cluster runs until Ctrl-C. In another shell:\n");
        println!("  export AENV_URL={url} AENV_API_KEY={key} PATH=\"{bin}:$PATH\"");
        println!("  aenv nodes\n  aenv start base\n  eval \"$(aenv env)\"    # for E2B's SDKs\n");
        println!(
            "The logs are in {}. To see what a failure does, kill one of these:\n",
            self.logs.display()
        );
        self.running.iter().for_each(|(name, process)| println!("  {name:<12} {}", process.0.id()));
        // This waits until a signal arrives, which is not a failure here.
        let _ = self.workspace.signals.poll(|| Ok(None::<()>));
        Ok(())
    }

    fn clear(&mut self) -> Result<()> {
        let used = self.homes.iter().filter(|home| home.exists());
        let stopped = Vec::from_iter(used.map(|home| servers::stop(self.workspace, home)));
        self.running.drain(..).rev().for_each(drop);
        stopped.into_iter().collect::<Result<()>>()?;
        let mut remove = self.workspace.as_root("rm".as_ref());
        let status = remove.args(["-rf", "--one-file-system"]).arg(&self.data).status()?;
        status
            .success()
            .then_some(())
            .with_context(|| format!("cannot remove {}", self.data.display()))
    }
}
