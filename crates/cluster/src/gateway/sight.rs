//! Tells an etcd that is down from a gateway that is cut off from it.
//!
//! In the first case no sandbox can move, so what the gateway knows stays true, and it serves on. In the
//! second it could show a client a VM whose sandbox has been restored elsewhere, so it steps aside. The
//! witness is a scheduler that still has etcd.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::calls::Calls;
use crate::error::{Error, Result};

const INTERVAL: Duration = Duration::from_millis(250);
const ANSWER_LIMIT: Duration = Duration::from_secs(1);
/// When etcd goes or comes back, the two notice that up to this long apart.
const LAG: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(super) struct Sight {
    is_cut_off: AtomicBool,
}

impl Sight {
    pub(super) fn check(&self) -> Result<()> {
        match self.is_cut_off.load(Ordering::Relaxed) {
            true => Err(Error::Unavailable(
                "this gateway is cut off from the cluster's etcd: use another".into(),
            )),
            false => Ok(()),
        }
    }

    pub(super) async fn watch(&self, calls: &Calls) -> Infallible {
        let mut since = None;
        loop {
            sleep(INTERVAL).await;
            let is_alone = calls.directory.check().is_err() && a_scheduler_has_etcd(calls).await;
            since = is_alone.then(|| since.unwrap_or_else(Instant::now));
            let is_cut_off = since.is_some_and(|it| it.elapsed() > LAG);
            if !self.is_cut_off.swap(is_cut_off, Ordering::Relaxed) && is_cut_off {
                tracing::error!(
                    "the rest of the cluster has etcd, so this gateway refuses all requests"
                );
                calls.directory.sever();
            }
        }
    }
}

async fn a_scheduler_has_etcd(calls: &Calls) -> bool {
    let members = calls.directory.members();
    let asked = Vec::from_iter(members.schedulers.values().map(|url| is_healthy(calls, url)));
    join_all(asked).await.contains(&true)
}

async fn is_healthy(calls: &Calls, url: &str) -> bool {
    let request = Request::get("/health").body(Body::empty()).expect("a valid path");
    let answer = timeout(ANSWER_LIMIT, calls.http.send(url, request)).await;
    matches!(answer, Ok(Ok(answer)) if answer.status().is_success())
}
