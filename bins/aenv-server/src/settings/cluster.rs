//! The `[cluster]` table of the settings file, which says which cluster this process belongs to.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use axum::http::Uri;
use serde::{Deserialize, Serialize};

use super::tables::seconds;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Cluster {
    pub(crate) etcd: Vec<String>,
    pub(super) advertise: Option<String>,
    name: Option<String>,
    pub(super) ca: Option<PathBuf>,
    pub(super) etcd_certificate: Option<PathBuf>,
    pub(super) etcd_key: Option<PathBuf>,
    etcd_user: Option<String>,
    pub(super) etcd_password_file: Option<PathBuf>,
    lease_seconds: Option<NonZeroU32>,
    restart_seconds: Option<NonZeroU32>,
    abandon_seconds: Option<NonZeroU32>,
    idempotency_seconds: Option<NonZeroU32>,
    pub(crate) peers: bool,
}

impl Cluster {
    pub(super) fn check(&self) -> Result<()> {
        let urls = self.etcd.iter().map(|url| ("cluster.etcd", url));
        for (key, url) in urls.chain(self.advertise.iter().map(|url| ("cluster.advertise", url))) {
            cluster::base_url(key, url)?;
        }
        self.name.iter().try_for_each(|name| cluster::check_name("cluster.name", name))?;
        ensure!(
            self.etcd_certificate.is_some() == self.etcd_key.is_some(),
            "cluster.etcd_certificate and cluster.etcd_key go together"
        );
        ensure!(
            self.etcd_user.is_some() == self.etcd_password_file.is_some(),
            "cluster.etcd_user and cluster.etcd_password_file go together"
        );
        ensure!(
            self.lease_seconds.is_none_or(|it| it.get() >= 3),
            "cluster.lease_seconds must be at least 3"
        );
        ensure!(
            !self.peers || cfg!(feature = "peers"),
            "cluster.peers needs a server that was built with the cargo feature `peers`"
        );
        Ok(())
    }

    pub(crate) fn options(&self, secret: &str) -> cluster::Options {
        let mut options = cluster::Options::new(self.etcd.clone(), secret);
        options.name = self.name.clone().unwrap_or(options.name);
        options.authorities.clone_from(&self.ca);
        options.identity = self.etcd_certificate.clone().zip(self.etcd_key.clone());
        options.login = self.etcd_user.clone().zip(self.etcd_password_file.clone());
        options.lease = self.lease_seconds.map_or(options.lease, seconds);
        options.restart = self.restart_seconds.map_or(options.restart, seconds);
        options.abandon_after = self.abandon_seconds.map_or(options.abandon_after, seconds);
        options.keep_receipts = self.idempotency_seconds.map_or(options.keep_receipts, seconds);
        options
    }

    /// Returns the URL at which the rest of the cluster reaches `listener`.
    pub(crate) fn url_of(&self, scheme: &str, listener: SocketAddr) -> Result<String> {
        match &self.advertise {
            Some(url) => Ok(url.clone()),
            None => Ok(format!("{scheme}://{}", self.address_of(listener)?)),
        }
    }

    /// Returns the address at which other hosts reach `listener`. For a wildcard listener, that is the local
    /// address on the route to etcd.
    pub(crate) fn address_of(&self, listener: SocketAddr) -> Result<SocketAddr> {
        if !listener.ip().is_unspecified() {
            return Ok(listener);
        }
        let found = self.etcd.iter().find_map(|url| address_toward(url, listener.ip()));
        let found = found
            .context("cannot tell this host's address: give one in --listen or --advertise")?;
        Ok(SocketAddr::new(found, listener.port()))
    }

    /// Resolves a URL to socket addresses. The list is empty if the URL cannot be resolved.
    fn addresses_of(url: &str) -> Vec<SocketAddr> {
        let resolve = || {
            let url = url.trim().parse::<Uri>().ok()?;
            let usual = if url.scheme_str() == Some("https") { 443 } else { 80 };
            let host = url.host()?.trim_matches(['[', ']']);
            (host, url.port_u16().unwrap_or(usual)).to_socket_addrs().ok()
        };
        resolve().into_iter().flatten().collect()
    }
}

/// Returns the local address on the route to `url`. Connecting a UDP socket selects a route and sends nothing.
fn address_toward(url: &str, any: IpAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((any, 0)).ok()?;
    Cluster::addresses_of(url).into_iter().find(|target| socket.connect(target).is_ok())?;
    Some(socket.local_addr().ok()?.ip().to_canonical())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_on_every_address_is_known_by_the_one_that_leads_to_etcd() {
        let cluster = Cluster { etcd: vec!["http://127.0.0.1:2379".into()], ..Cluster::default() };
        let url = |listener: &str| cluster.url_of("http", listener.parse().unwrap()).unwrap();
        assert_eq!(
            [url("0.0.0.0:1"), url("10.1.2.3:2")],
            ["http://127.0.0.1:1", "http://10.1.2.3:2"]
        );
    }
}
