//! Measures how many sandboxes a gateway, two schedulers and etcd can place in a second.
//!
//! Each fake node writes a claim with the same code as a real node, but starts no VM.

use std::future::ready;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use orchestrator::{ClaimStatus, ClaimStore, Need};
use tokio::net::TcpListener;

use super::*;
use crate::client::ClusterClient;
use crate::placement::tests::{load, on};
use crate::protocol::{AskForReport, ChooseNode, Describe, Inventory, Report, Wanted, path};
use crate::{Gateway, Scheduler, http, keys};

const NODES: u32 = 50;
const CLIENTS: usize = 128;

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, url)
}

fn serve(listener: TcpListener, router: Router) {
    tokio::spawn(axum::serve(listener, router).into_future());
}

/// Starts a fake node, and returns the counter of its sandboxes.
async fn stand_in(etcd: &EtcdServer, id: String) -> Arc<AtomicU32> {
    let (listener, url) = listen().await;
    let running = Arc::<AtomicU32>::default();
    let (cluster, lease) = etcd.node(&id, &url).await;
    let claim = Arc::new(claim(&id));
    let counted = running.clone();
    let created = running.clone();
    let holder = cluster.clone();
    tokio::spawn(async move { holder.lease_keeper.hold(lease).await });
    let inventory = Inventory {
        provenance: on("qemu"),
        others: Vec::new(),
        format_version: 1,
        layers: [].into(),
        peer_address: None,
    };
    let report = move || {
        let load = load(counted.load(Ordering::Relaxed), 10_000, 64);
        ready(Json(Report { load, digest: 0, inventory: Some(inventory.clone()) }))
    };
    let create = move || async move {
        let sandbox = format!("{id}-{}", created.fetch_add(1, Ordering::Relaxed));
        assert!(cluster.write(&sandbox, &ClaimStatus::default(), Some(&claim)).await.unwrap());
        (StatusCode::CREATED, Json(json!({ "sandboxID": sandbox, "clientID": id })))
    };
    let router = Router::new()
        .route(&path::<AskForReport>(), post(report))
        .route(&path::<Describe>(), post(async || Json(Need::default())))
        .route("/sandboxes", post(create));
    serve(listener, router);
    running
}

/// Runs `work` `count` times concurrently, and returns the number of runs per second.
async fn rate<F: Future<Output = ()>>(count: u32, work: impl Fn() -> F) -> f64 {
    let start = Instant::now();
    stream::iter(0..count).for_each_concurrent(CLIENTS, |_| work()).await;
    f64::from(count) / start.elapsed().as_secs_f64()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_create_takes_one_write_to_etcd_and_a_burst_reaches_every_node() {
    let Some(mut etcd) = EtcdServer::start().await else { return };
    // Use a long lease. If one expired on a slow host, that would count as a write to etcd.
    etcd.options.lease = Duration::from_secs(600);
    let creates = std::env::var("AENV_CREATES").map_or(1000, |text| text.parse().unwrap());
    let client = &ClusterClient::new(&etcd.options).unwrap();
    let mut nodes = Vec::new();
    for number in 0..NODES {
        nodes.push(stand_in(&etcd, format!("node{number}")).await);
    }
    let get = async |url: &str, path: &str| {
        let answer =
            client.http.send(url, Request::get(path).body(Body::empty()).unwrap()).await.unwrap();
        String::from_utf8(http::read(url, answer.into_body()).await.unwrap().into()).unwrap()
    };
    let mut last_scheduler = String::new();
    for _ in 0..2 {
        let (listener, url) = listen().await;
        let scheduler = Scheduler::new(&etcd.options).unwrap();
        serve(listener, scheduler.router());
        last_scheduler.clone_from(&url);
        tokio::spawn(async move { scheduler.run(&url).await });
        until(async || {
            get(&last_scheduler, "/metrics").await.contains(&format!("nodes {NODES}\n"))
        })
        .await;
    }
    let (listener, url) = listen().await;
    let gateway = Gateway::new(&etcd.options, KEY, "localhost").unwrap();
    serve(listener, gateway.router());
    tokio::spawn(async move { gateway.run().await });
    until(async || {
        let metrics = get(&url, "/metrics").await;
        metrics.contains("schedulers 2\n") && metrics.contains("etcd_up 1\n")
    })
    .await;

    let revision = async || client.etcd.list(keys::SCHEDULERS).await.unwrap().1;
    let before = revision().await;
    let url = &url;
    let created = rate(creates, || async move {
        let request = Request::post("/sandboxes").header(api_types::API_KEY_HEADER, KEY);
        let answer = client
            .http
            .send(url, request.body(Body::from(r#"{"templateID":"a"}"#)).unwrap())
            .await
            .unwrap();
        let status = answer.status();
        let body = http::read(url, answer.into_body()).await.unwrap();
        assert_eq!(status, StatusCode::CREATED, "{body:?}");
    })
    .await;
    let writes = revision().await - before;
    let place = &ChooseNode { wanted: Wanted::Known(Need::default()), tried: Vec::new() };
    let scheduler = &last_scheduler;
    let chosen = rate(creates, || async move {
        assert!(client.ask_quickly(scheduler, place).await.unwrap().is_some())
    })
    .await;

    let counts = Vec::from_iter(nodes.iter().map(|it| it.load(Ordering::Relaxed)));
    let least = counts.iter().min().unwrap();
    let most = counts.iter().max().unwrap();
    println!("{creates} creates on {NODES} nodes, each of which got {least} to {most}");
    println!(
        "{created:.0} creates a second, with {writes} writes to etcd; {chosen:.0} choices a second by one scheduler"
    );
    assert_eq!((writes, counts.iter().sum::<u32>()), (creates.into(), creates));
    assert!(*least > 0);
}
