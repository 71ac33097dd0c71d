//! The process service.

use envd_proto::connect::Code;
use envd_proto::process::{
    CLOSE_STDIN, CONNECT, SEND_INPUT, SEND_SIGNAL, START, STREAM_INPUT, UPDATE,
};
use serde_json::{Value, json};

use crate::harness::{Envd, sh, stalled_flood, until};

fn signal(process: &Value, name: &str) -> Value {
    json!({"process": process, "signal": format!("SIGNAL_{name}")})
}

#[tokio::test]
async fn text_and_bytes_pass_unchanged() {
    let envd = Envd::start().await;
    let text = "a b\"'\n%41+é$HOME";
    let args = ["-c", r#"printf '%s%s\377\0' "$0" "$V" > /dev/stdout; exit 7"#, text];
    let request = json!({"process": {"cmd": "/bin/sh", "args": args, "envs": {"V": text}}});
    let done = envd.launch(&[], request).await.1.finish().await.unwrap();
    assert_eq!(done.output, [text.as_bytes(), text.as_bytes(), b"\xff\0"].concat());
    let status = "exit status 7";
    assert_eq!(done.end, json!({"exitCode": 7, "exited": true, "status": status, "error": status}));
}

#[tokio::test]
async fn requests_that_cannot_start_say_so() {
    let envd = Envd::start().await;
    for process in [
        json!({}),
        json!({"cmd": "/no/such/program"}),
        json!({"cmd": "true", "cwd": "/no/such/directory"}),
        json!({"cmd": "true", "args": ["\0"]}),
        json!({"cmd": "true", "envs": {"A=B": ""}}),
        json!({"cmd": 7}),
    ] {
        let events = envd.stream(START, &[], &[json!({"process": process})]).await;
        assert_eq!(events.finish().await.err(), Some(Code::InvalidArgument), "{process}");
    }
}

#[tokio::test]
async fn every_listener_gets_every_byte() {
    let envd = Envd::start().await;
    let (process, starter) = envd.launch(&[], sh("read go; seq 1500000")).await;
    let other = envd.follow(&[], &process).await;
    envd.call(CLOSE_STDIN, json!({"process": process})).await.unwrap();
    let expected: String = (1..=1_500_000).map(|n| format!("{n}\n")).collect();
    let (starter, other) = tokio::join!(starter.finish(), other.finish());
    assert!(starter.unwrap().output == expected.as_bytes());
    assert!(other.unwrap().output == expected.as_bytes());
}

#[tokio::test]
async fn a_stalled_reader_holds_output_back_but_not_a_kill() {
    let envd = Envd::start().await;
    let (process, events) = stalled_flood(&envd).await;
    let io = std::fs::read_to_string(format!("/proc/{}/io", process["pid"])).unwrap();
    let written = io.lines().find_map(|line| line.strip_prefix("wchar: ")).unwrap();
    envd.call(SEND_SIGNAL, signal(&process, "SIGKILL")).await.unwrap();
    until(async || envd.listed().await.is_empty()).await;

    let done = events.finish().await.unwrap();
    assert!(done.output.len() >= written.parse().unwrap(), "bytes were lost");
    assert_eq!((&done.end["exitCode"], &done.end["exited"]), (&json!(-1), &json!(false)));
    assert_eq!(envd.call(SEND_SIGNAL, signal(&process, "SIGKILL")).await, Err(Code::NotFound));
}

#[tokio::test]
async fn a_process_outlives_its_client_and_its_exit_can_be_fetched() {
    let envd = Envd::start().await;
    let mut request = sh("head -c 50000000 /dev/zero; exit 5");
    request["tag"] = json!("job");
    drop(envd.launch(&[], request).await);
    until(async || envd.listed().await.is_empty()).await;
    let events = envd.follow(&[], &json!({"tag": "job"})).await;
    assert_eq!(events.finish().await.unwrap().end["exitCode"], 5);

    let unknown = envd.stream(CONNECT, &[], &[json!({"process": {"tag": "other"}})]).await;
    assert_eq!(unknown.finish().await.err(), Some(Code::NotFound));
}

#[tokio::test]
async fn the_end_waits_for_background_output_unless_signalled() {
    let envd = Envd::start().await;
    let (process, events) = envd.launch(&[], sh("exec 3<&0; (cat <&3; echo late) &")).await;
    until(async || envd.listed().await.is_empty()).await;
    envd.call(CLOSE_STDIN, json!({"process": process})).await.unwrap();
    assert_eq!(events.finish().await.unwrap().output, b"late\n");

    let (process, mut events) = envd.launch(&[], sh("exec 3<&0; cat <&3 & echo up; wait")).await;
    events.message().await;
    envd.call(SEND_SIGNAL, signal(&process, "SIGTERM")).await.unwrap();
    assert_eq!(events.finish().await.unwrap().end["status"], "signal: terminated");
}

#[tokio::test]
async fn input_arrives_in_order_until_stdin_is_closed() {
    let envd = Envd::start().await;
    let (process, events) = envd.launch(&[], sh("cat")).await;
    let send = |input| envd.call(SEND_INPUT, json!({"process": process, "input": input}));
    send(json!({"stdin": "YQ=="})).await.unwrap();
    assert_eq!(send(json!({"pty": "YQ=="})).await, Err(Code::InvalidArgument));
    let messages = [
        json!({"start": {"process": process}}),
        json!({"keepalive": {}}),
        json!({"data": {"input": {"stdin": "Yg"}}}),
    ];
    let mut answer = envd.stream(STREAM_INPUT, &[], &messages).await;
    assert_eq!(answer.message().await, json!({}));
    envd.call(CLOSE_STDIN, json!({"process": process})).await.unwrap();
    assert_eq!(events.finish().await.unwrap().output, b"ab");
    assert_eq!(send(json!({"stdin": "YQ=="})).await, Err(Code::NotFound));

    let mut request = sh("cat");
    request["stdin"] = json!(false);
    assert_eq!(envd.launch(&[], request).await.1.finish().await.unwrap().end["exitCode"], 0);
}

#[tokio::test]
async fn a_terminal_resizes_and_controls_its_process() {
    let envd = Envd::start().await;
    let mut request = sh("read go; stty size < /dev/tty");
    request["pty"] = json!({"size": {"cols": 80, "rows": 24}});
    let (process, events) = envd.launch(&[], request).await;
    let size = json!({"size": {"cols": 100, "rows": 30}});
    envd.call(UPDATE, json!({"process": process, "pty": size})).await.unwrap();
    let closed = envd.call(CLOSE_STDIN, json!({"process": process})).await;
    assert_eq!(closed, Err(Code::InvalidArgument));
    envd.call(SEND_INPUT, json!({"process": process, "input": {"pty": "Cg=="}})).await.unwrap();
    assert_eq!(events.finish().await.unwrap().output, b"\r\n30 100\r\n");
}

#[tokio::test]
async fn a_timeout_kills_on_start_but_only_disconnects_on_connect() {
    let envd = Envd::start().await;
    let timeout = [("connect-timeout-ms", "1500")];
    let (kept, _events) = envd.launch(&[], sh("cat")).await;
    let follower = envd.follow(&timeout, &kept).await;
    let (doomed, events) = envd.launch(&timeout, sh("cat")).await;
    assert_eq!(follower.finish().await.err(), Some(Code::DeadlineExceeded));
    assert_eq!(events.finish().await.err(), Some(Code::DeadlineExceeded));
    let end = envd.follow(&[], &doomed).await.finish().await.unwrap().end;
    assert_eq!(end["status"], "signal: killed");
    assert_eq!(envd.listed().await, [kept]);
}

#[tokio::test]
async fn an_idle_stream_carries_keepalives() {
    let envd = Envd::start().await;
    let (_, mut events) = envd.launch(&[("keepalive-ping-interval", "1")], sh("cat")).await;
    assert_eq!(events.message().await, json!({"event": {"keepalive": {}}}));
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_command_runs_as_the_user_that_it_names() {
    let nobody = [("authorization", "Basic bm9ib2R5Og==")];
    let request = sh("echo $USER $(id -un) $(id -G) > /dev/stdout");
    let envd = Envd::start().await;
    let done = envd.launch(&nobody, request).await.1.finish().await.unwrap();
    assert_eq!(done.output, b"nobody nobody 65534\n");
}
