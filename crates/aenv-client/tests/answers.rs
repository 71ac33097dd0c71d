//! Tests the client against a scripted server, for responses that a healthy server rarely or never gives.

use aenv_client::{Client, Command, Credentials, Error, Filter};
use api_types::{Fork, ForkResult, Sandbox, SandboxDetail};
use envd_proto::connect;
use envd_proto::process::{Event, EventResponse};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

/// A scripted response: the part of its head that follows `HTTP/1.1`, and its body.
type Answer = (&'static str, Vec<u8>);

/// Starts a server that sends each response in turn and then stops listening. Its task returns the requests'
/// heads.
async fn script(answers: Vec<Answer>) -> (Client, JoinHandle<Vec<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
    let server = tokio::spawn(async move {
        let mut requests = Vec::new();
        for (head, body) in answers {
            let mut stream = BufReader::new(listener.accept().await.unwrap().0);
            let mut request = String::new();
            while stream.read_line(&mut request).await.unwrap() > "\r\n".len() {}
            let length = request.lines().find_map(|line| line.strip_prefix("content-length: "));
            let length = length.map_or(0, |text| text.parse().unwrap());
            stream.read_exact(&mut vec![0; length]).await.unwrap();
            let head = format!("HTTP/1.1 {head}\r\nconnection: close\r\n\r\n");
            stream.write_all(&[head.into_bytes(), body].concat()).await.unwrap();
            requests.push(request);
        }
        requests
    });
    (Client::new(&Credentials::new(url, "the-key")).unwrap(), server)
}

fn page(ids: &[&str]) -> Vec<u8> {
    let listed = ids.iter().map(|id| {
        let mut detail = SandboxDetail::default();
        detail.sandbox.sandbox_id = id.to_string();
        detail
    });
    serde_json::to_vec(&listed.collect::<Vec<_>>()).unwrap()
}

#[tokio::test]
async fn a_list_follows_its_pages_and_keeps_its_filter() {
    let first = ("200 OK\r\nx-next-token: a+b", page(&["one"]));
    let (client, server) = script(vec![first, ("200 OK", page(&["two"]))]).await;
    let mut filter = Filter::default();
    filter.metadata.insert("a b".into(), "c".into());
    let listed = client.list(&filter).await.unwrap();
    assert!(listed.iter().map(|listed| &listed.sandbox.sandbox_id).eq(["one", "two"]));
    let second = &server.await.unwrap()[1];
    let expected = "GET /v2/sandboxes?metadata=a%252520b%3Dc&nextToken=a%2Bb ";
    assert!(second.starts_with(expected), "{second}");
}

#[tokio::test]
async fn a_prefix_of_two_ids_finds_neither() {
    let missing = json!({"code": 404, "message": "no"}).to_string().into();
    let all = page(&["ab1", "cab", "ab2"]);
    let (client, _) = script(vec![("404 Not Found", missing), ("200 OK", all)]).await;
    assert!(matches!(client.find("ab").await, Err(Error::Ambiguous { count: 2, .. })));
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let (client, _) = script(vec![("307 Temporary Redirect\r\nlocation: /other", vec![])]).await;
    assert!(matches!(client.node().await, Err(Error::Redirected(target)) if target == "/other"));
}

#[tokio::test]
async fn another_kind_of_server_is_told_apart() {
    let html = || b"<html>".to_vec();
    let (client, _) = script(vec![("200 OK", html()), ("404 Not Found", html())]).await;
    for _ in 0..2 {
        assert!(matches!(client.node().await, Err(Error::Malformed(_))));
    }
}

#[tokio::test]
async fn a_failed_child_does_not_hide_the_others() {
    let failure = json!({"error": {"code": 500, "message": "no memory"}});
    let children = json!([failure, ForkResult::Sandbox(Sandbox::default())]);
    let (client, _) = script(vec![("201 Created", children.to_string().into())]).await;
    let children = client.fork("id", &Fork::default()).await.unwrap();
    assert!(matches!(children[..], [Err(Error::Api { status: 500, .. }), Ok(_)]));
}

#[tokio::test]
async fn a_process_cut_short_has_no_status_and_its_guest_sees_no_key() {
    let start = connect::encode(&EventResponse { event: Event::Start { pid: 7 } }).unwrap();
    let (client, server) = script(vec![("200 OK", start.into())]).await;
    let (_, mut events) = client.spawn(&Sandbox::default(), Command::new(["true"])).await.unwrap();
    assert!(matches!(events.next().await, Err(Error::Broken(_))));
    assert!(!server.await.unwrap()[0].contains("the-key"));
}
