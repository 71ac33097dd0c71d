//! What the host learns of the guest: its usage and its log.

use envd_client::{Client, Error};
use envd_proto::connect::Code;
use envd_proto::process::{SEND_INPUT, START};
use envd_proto::report::Event;
use serde_json::json;

use crate::harness::{Envd, KEY, TOKEN, sh, until};

async fn events(host: &mut Client, after: u64) -> Vec<Event> {
    host.report(KEY, after).await.unwrap().events
}

async fn numbers(host: &mut Client, after: u64) -> Vec<u64> {
    events(host, after).await.iter().map(|event| event.number).collect()
}

#[tokio::test]
async fn only_the_host_gets_reports_and_flushes() {
    let envd = Envd::uninitialized();
    for (key, expected) in [(KEY, Code::Unavailable), (TOKEN, Code::Unauthenticated)] {
        let report = envd.client().await.report(key, 0).await.map(drop);
        for outcome in [report, envd.client().await.flush(key).await] {
            assert!(matches!(outcome, Err(Error::Refused { code, .. }) if code == expected));
        }
        envd.client().await.init(KEY, &envd.identity(TOKEN)).await.unwrap();
    }
    let mut host = envd.client().await;
    host.flush(KEY).await.unwrap();
    let usage = host.report(KEY, 0).await.unwrap().usage;
    assert!((0.0..=100.0).contains(&usage.cpu_percent));
    for part in [usage.memory_used, usage.memory_cached] {
        assert!(0 < part && part < usage.memory_total, "{usage:?}");
    }
    assert!(0 < usage.disk_used && usage.disk_used <= usage.disk_total, "{usage:?}");
}

#[tokio::test]
async fn a_command_is_logged_with_its_last_output_but_without_variables_or_input() {
    let envd = Envd::start().await;
    let script = r"read line; yes é | head -n 9999; printf 'end\377'; exit 3";
    let process =
        json!({"cmd": "/bin/bash", "args": ["-l", "-c", script], "envs": {"A": "secret"}});
    let (process, stream) = envd.launch(&[], json!({"process": process})).await;
    let secret_line = json!({"process": process, "input": {"stdin": "c2VjcmV0Cg=="}});
    envd.call(SEND_INPUT, secret_line).await.unwrap();
    stream.finish().await.unwrap();

    let log = events(&mut envd.client().await, 0).await;
    assert!(!format!("{log:?}").contains("secret"));
    let [started, exited] = log.as_slice() else { panic!("{log:?}") };
    for (event, message) in [(started, "started"), (exited, "exited")] {
        assert_eq!((&*event.source, &*event.message, event.warning), ("process", message, false));
        assert_eq!(event.fields["pid"], process["pid"].to_string());
        assert_eq!(event.fields["command"], script);
    }
    assert_eq!(started.fields["cwd"], envd.dir.path().to_str().unwrap());
    assert_eq!(exited.fields["exit_code"], "3");
    assert_eq!(exited.fields["output"], "\n".to_owned() + &"é\n".repeat(339) + "end\u{fffd}");
}

#[tokio::test]
async fn a_timeout_and_a_failure_to_start_are_warnings() {
    let envd = Envd::start().await;
    let mut host = envd.client().await;
    let missing = json!({"process": {"cmd": "/no/such", "args": ["it's", "x".repeat(9999)]}});
    assert!(envd.stream(START, &[], &[missing]).await.finish().await.is_err());
    envd.launch(&[("connect-timeout-ms", "2000")], sh("exec sleep 999")).await;
    until(async || events(&mut host, 0).await.len() == 3).await;

    let log = events(&mut host, 0).await;
    let failed = &log[0];
    let killed = &log[2];
    assert!(failed.warning && failed.message == "failed to start");
    assert!(failed.fields["command"].starts_with(r"/no/such 'it'\''s' xxx"));
    assert!(failed.fields["error"].contains("No such file"));
    assert!(killed.warning);
    assert_eq!([&killed.fields["signal"], &killed.fields["timed_out"]], ["9", "true"]);
}

#[tokio::test]
async fn a_resume_keeps_the_log_and_another_sandbox_starts_its_own() {
    let envd = Envd::start().await;
    let mut host = envd.client().await;
    let mut init = envd.identity(TOKEN);
    host.run(TOKEN, None, "true").await.unwrap();
    host.init(KEY, &init).await.unwrap();
    host.run(TOKEN, None, "true").await.unwrap();
    assert_eq!(numbers(&mut host, 1).await, [2, 3, 4]);
    assert_eq!(numbers(&mut host, 3).await, [4]);

    init.sandbox_id = "child".into();
    host.init(KEY, &init).await.unwrap();
    host.run(TOKEN, None, "true").await.unwrap();
    assert_eq!(numbers(&mut host, 0).await, [1, 2]);
}
