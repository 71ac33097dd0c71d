//! The filesystem calls, downloads and uploads.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use envd_proto::connect::Code;
use envd_proto::filesystem::{LIST_DIR, MAKE_DIR, MOVE, REMOVE, STAT};
use flate2::Compression;
use flate2::write::GzEncoder;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::harness::{Envd, TOKEN};

fn escaped(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

fn url(path: &Path) -> String {
    format!("/files?path={}", escaped(path.to_str().unwrap()).replace("%20", "+"))
}

async fn at(envd: &Envd, call: &str, name: &str) -> Result<Value, Code> {
    Ok(envd.call(call, json!({"path": envd.path(name)})).await?["entry"].take())
}

/// Content that spans several chunks. Its pattern's period does not divide the chunk size, so misplaced
/// chunks are detected.
fn large() -> Vec<u8> {
    (0..251).cycle().take(1_000_000).collect()
}

#[tokio::test]
async fn a_file_goes_up_and_comes_back_under_any_name() {
    let envd = Envd::start().await;
    let path = envd.path("new dir/a \"b\"\n%41+é");
    for content in [large(), b"short".into(), vec![]] {
        let written = envd.http("POST", &url(&path), &[], content.clone()).await.json();
        assert_eq!(written, json!([{"type": "file", "name": "a \"b\"\n%41+é", "path": path}]));
        assert!(fs::read(&path).unwrap() == content);
        assert!(envd.http("GET", &url(&path), &[], "").await.body == content);
    }
}

#[tokio::test]
async fn each_part_of_a_form_names_its_own_file() {
    let envd = Envd::start().await;
    let names = [("q%22%0Aé", "q\"\né"), ("d/100%+;", "d/100%+;"), ("end\\\\", "end\\")];
    let part = |(sent, name)| {
        let path = envd.path(sent).display().to_string();
        format!(
            "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"{path}\"\r\n\r\n{name}\r\n"
        )
    };
    let form = names.map(part).concat() + "--b--\r\n";
    let headers = [("content-type", "multipart/form-data; boundary=b")];
    assert_eq!(envd.http("POST", "/files", &headers, form.clone()).await.status, 200);
    for (_, name) in names {
        assert_eq!(fs::read_to_string(envd.path(name)).unwrap(), name);
    }
    let cut = form[..form.len() - 9].to_owned();
    assert_eq!(envd.http("POST", "/files", &headers, cut).await.status, 400);
}

#[tokio::test]
async fn gzip_is_unpacked_and_checked() {
    let envd = Envd::start().await;
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(&large()).unwrap();
    let packed = encoder.finish().unwrap();
    let path = envd.path("f");
    let gzip = [("content-encoding", "gzip")];
    assert_eq!(envd.http("POST", &url(&path), &gzip, packed.clone()).await.status, 200);
    assert!(fs::read(&path).unwrap() == large());
    for damaged in [&packed[..packed.len() / 2], &packed[..packed.len() - 1], b"not gzip at all"] {
        assert_eq!(envd.http("POST", &url(&path), &gzip, damaged.to_vec()).await.status, 400);
    }
}

#[tokio::test]
async fn an_upload_replaces_the_files_metadata() {
    let envd = Envd::start().await;
    let url = url(&envd.path("f"));
    envd.http("POST", &url, &[("X-Metadata-Old", "1")], "").await;
    let written = envd.http("POST", &url, &[("X-Metadata-New", "a b")], "").await.json();
    assert_eq!(written[0]["metadata"], json!({"new": "a b"}));
    assert_eq!(at(&envd, STAT, "f").await.unwrap()["metadata"], json!({"new": "a b"}));
    let huge = "x".repeat(4096);
    assert_eq!(envd.http("POST", &url, &[("x-metadata-k", &huge)], "").await.status, 400);
}

#[tokio::test]
async fn downloads_honour_ranges_and_dates() {
    let envd = Envd::start().await;
    fs::write(envd.path("f"), large()).unwrap();
    let url = url(&envd.path("f"));
    let get = async |headers| envd.http("GET", &url, headers, "").await;
    let middle = get(&[("range", "bytes=10-599999")]).await;
    assert_eq!(middle.status, 206);
    assert_eq!(middle.headers["content-range"], "bytes 10-599999/1000000");
    assert!(middle.body == large()[10..600_000]);
    assert_eq!(get(&[("range", "bytes=-3")]).await.body, large()[999_997..]);
    assert_eq!(get(&[("range", "bytes=1000000-")]).await.status, 416);
    assert_eq!(get(&[("range", "bytes=0-1"), ("if-range", "\"other\"")]).await.status, 200);
    let since = [("if-modified-since", middle.headers["last-modified"].to_str().unwrap())];
    assert_eq!(get(&since).await.status, 304);
}

#[tokio::test]
async fn only_regular_files_are_transferred() {
    let envd = Envd::start().await;
    rustix::fs::mkfifoat(rustix::fs::CWD, envd.path("fifo"), rustix::fs::Mode::RWXU).unwrap();
    for (verb, name, status) in [
        ("GET", "none", 404),
        ("GET", "", 400),
        ("GET", "fifo", 400),
        ("POST", "", 400),
        ("POST", "fifo", 400),
    ] {
        let answer = envd.http(verb, &url(&envd.path(name)), &[], "").await;
        assert_eq!(
            (answer.status, &answer.json()["code"]),
            (status, &json!(status)),
            "{verb} {name}"
        );
    }
    let sizeless = envd.http("GET", "/files?path=/proc/self/status", &[], "").await;
    assert!(sizeless.body.starts_with(b"Name:"));
}

#[tokio::test]
async fn a_signature_allows_one_operation_on_one_path_until_it_expires() {
    let envd = Envd::start().await;
    let path = envd.path("f");
    let send = async |verb, signed: &str, operation, expiry: i64| {
        let text = format!("{}:{operation}::{TOKEN}:{expiry}", envd.path(signed).display());
        let signature = escaped(&STANDARD_NO_PAD.encode(Sha256::digest(text)));
        let url = format!("{}&signature=v1_{signature}&signature_expiration={expiry}", url(&path));
        envd.http(verb, &url, &[("x-access-token", "")], "").await
    };
    assert_eq!(send("POST", "f", "write", i64::MAX).await.status, 200);
    assert_eq!(send("GET", "f", "read", i64::MAX).await.status, 200);
    assert_eq!(send("POST", "f", "read", i64::MAX).await.status, 401);
    assert_eq!(send("GET", "g", "read", i64::MAX).await.status, 401);
    let expired = send("GET", "f", "read", 1).await.json();
    assert_eq!(expired, json!({"code": 401, "message": "signature is already expired"}));
    assert_eq!(envd.http("GET", &url(&path), &[("x-access-token", "")], "").await.status, 401);
}

#[tokio::test]
async fn directories_are_made_moved_and_removed() {
    let envd = Envd::start().await;
    assert_eq!(at(&envd, MAKE_DIR, "a/b").await.unwrap()["type"], "FILE_TYPE_DIRECTORY");
    assert_eq!(at(&envd, MAKE_DIR, "a/b").await, Err(Code::AlreadyExists));
    fs::write(envd.path("a/f"), "12345").unwrap();
    assert_eq!(at(&envd, MAKE_DIR, "a/f").await, Err(Code::InvalidArgument));
    assert_eq!(at(&envd, STAT, "a/f/g").await, Err(Code::NotFound));

    let request = json!({"source": envd.path("a"), "destination": envd.path("x/y")});
    assert_eq!(envd.call(MOVE, request.clone()).await.unwrap()["entry"]["name"], "y");
    assert_eq!(envd.call(MOVE, request).await, Err(Code::NotFound));
    symlink("x", envd.path("link")).unwrap();
    at(&envd, REMOVE, "link").await.unwrap();
    assert_eq!(at(&envd, STAT, "x/y/f").await.unwrap()["size"], "5");
    for _ in 0..2 {
        at(&envd, REMOVE, "x").await.unwrap();
    }
    assert!(!envd.path("x").exists());
    assert_eq!(envd.call(REMOVE, json!({})).await, Err(Code::InvalidArgument));
}

#[tokio::test]
async fn listings_go_depth_first_and_follow_only_the_root() {
    let envd = Envd::start().await;
    fs::create_dir_all(envd.path("d/b/c/deep")).unwrap();
    symlink("b", envd.path("d/a")).unwrap();
    symlink("nowhere", envd.path("d/z")).unwrap();
    symlink("d", envd.path("root")).unwrap();
    let listing =
        envd.call(LIST_DIR, json!({"path": envd.path("root"), "depth": 2})).await.unwrap();
    let entries = listing["entries"].as_array().unwrap();
    let paths: Vec<_> =
        entries.iter().map(|entry| Path::new(entry["path"].as_str().unwrap())).collect();
    assert_eq!(paths, ["a", "b", "b/c", "z"].map(|name| envd.path("root").join(name)));
    assert_eq!(
        (&entries[0]["type"], &entries[0]["isSymlink"]),
        (&json!("FILE_TYPE_DIRECTORY"), &json!(true))
    );
    assert_eq!(entries[0]["symlinkTarget"], json!(envd.path("d/b").canonicalize().unwrap()));
    assert_eq!(entries[3]["type"], "FILE_TYPE_SYMLINK");

    let old = [("content-type", "application/json"), ("user-agent", "connect-python")];
    let workdir = envd.http("POST", LIST_DIR, &old, "{}").await.json();
    let brief = json!({"name": "d", "type": "FILE_TYPE_DIRECTORY", "path": envd.path("d")});
    assert_eq!(workdir["entries"][0], brief);
}

#[tokio::test]
#[ignore = "needs root"]
async fn what_an_upload_makes_belongs_to_its_user() {
    let envd = Envd::start().await;
    envd.http("POST", &(url(&envd.path("d/f")) + "&username=nobody"), &[], "").await;
    let owners = ["", "d", "d/f"].map(|name| envd.path(name).metadata().unwrap().uid());
    assert_eq!(owners, [0, 65534, 65534]);
}
