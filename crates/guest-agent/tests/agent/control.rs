//! Init and clock, and what they do to tokens, connections and processes.

use envd_client::Error;
use envd_proto::connect::Code;
use envd_proto::process::{LIST, SEND_SIGNAL};
use serde_json::json;

use crate::harness::{Envd, KEY, TOKEN, stalled_flood};

fn refusal<T: std::fmt::Debug>(outcome: Result<T, Error>) -> Code {
    match outcome {
        Err(Error::Refused { code, .. }) => code,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

#[tokio::test]
async fn only_health_answers_before_the_first_init() {
    let envd = Envd::uninitialized();
    assert_eq!(envd.http("GET", "/health", &[], "").await.status, 204);
    assert_eq!(envd.http("GET", "/files?path=x", &[], "").await.status, 503);
    assert_eq!(envd.call(LIST, json!({})).await, Err(Code::Unavailable));
    assert_eq!(refusal(envd.client().await.set_clock(KEY).await), Code::Unavailable);
    assert_eq!(refusal(envd.client().await.run("", None, "true").await), Code::Unavailable);
}

#[tokio::test]
async fn the_first_init_decides_the_control_key() {
    let envd = Envd::uninitialized();
    let init = envd.identity(TOKEN);
    assert_eq!(refusal(envd.client().await.init("", &init).await), Code::Unauthenticated);
    let mut host = envd.client().await;
    assert_eq!(host.init(KEY, &init).await.unwrap().envd_version, "0.6.4");

    let usurper = envd.identity("mine");
    assert_eq!(refusal(envd.client().await.init(TOKEN, &usurper).await), Code::Unauthenticated);
    assert_eq!(refusal(envd.client().await.set_clock(TOKEN).await), Code::Unauthenticated);
    host.set_clock(KEY).await.unwrap();
    host.init(KEY, &init).await.unwrap();
    assert_eq!(host.run(TOKEN, None, "exit 3").await.unwrap().exit_code, 3);
}

#[tokio::test]
async fn init_replaces_the_token_and_the_variables() {
    let envd = Envd::uninitialized();
    let mut host = envd.client().await;
    let mut parent = envd.identity("old");
    let mut child = envd.identity("new");
    parent.env_vars.insert("OLD".into(), "1".into());
    child.env_vars.insert("NEW".into(), "2".into());
    child.sandbox_id = "child".into();
    host.init(KEY, &parent).await.unwrap();
    host.init(KEY, &child).await.unwrap();

    let script = "echo $OLD,$NEW,$E2B_SANDBOX_ID; echo oops >&2";
    let output = host.run("new", None, script).await.unwrap();
    assert!(
        output.stdout.ends_with(b",2,child\n") && output.stderr.ends_with(b"oops\n"),
        "{output:?}"
    );
    assert!(!output.stdout.ends_with(b"1,2,child\n"));
    assert_eq!(refusal(host.run("old", None, "true").await), Code::Unauthenticated);
    let stranger = envd.client().await.run("new", Some("no such user"), "true").await;
    assert_eq!(refusal(stranger), Code::Unauthenticated);
}

#[tokio::test]
async fn init_drops_connections_and_frees_a_process_that_they_held_back() {
    let envd = Envd::start().await;
    let (process, mut inherited) = stalled_flood(&envd).await;
    envd.client().await.init(KEY, &envd.identity(TOKEN)).await.unwrap();

    assert_eq!(envd.listed().await, std::slice::from_ref(&process));
    let mut events = envd.follow(&[], &process).await;
    for _ in 0..20 {
        assert!(events.message().await["event"]["data"]["stdout"].is_string());
    }
    while let Some(frame) = inherited.next().await {
        assert!(matches!(frame, envd_proto::connect::Frame::Message(_)), "it ended in good order");
    }
    envd.call(SEND_SIGNAL, json!({"process": process, "signal": "SIGNAL_SIGKILL"})).await.unwrap();
    assert_eq!(events.finish().await.unwrap().end["exited"], false);
}

#[tokio::test]
async fn browsers_may_call_from_any_origin() {
    let asked = [("access-control-request-headers", "authorization")];
    let answer = Envd::start().await.http("OPTIONS", LIST, &asked, "").await;
    assert_eq!(answer.headers["access-control-allow-origin"], "*");
    assert_eq!(answer.headers["access-control-allow-headers"], "authorization");
}
