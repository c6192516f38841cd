//! HTTPS and HTTP/2, with curl as the client.

use std::process::{Command, Stdio};

use hearth_harness::{Shared, eventually};
use serde_json::json;

use crate::observability::await_log;
use crate::*;

/// Writes a self-signed certificate into the server's folder, as `NAME.crt` and `NAME.key`.
fn make_certificate(server: &Server, name: &str) {
    let line = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
         -keyout {name}.key -out {name}.crt \
         -addext subjectAltName=IP:127.0.0.1,DNS:*.fn.test -addext basicConstraints=CA:FALSE"
    );
    Output::of(Command::new("openssl").args(line.split(' ')).current_dir(&server.root)).success();
}

/// Returns a curl that sends every URL to the server, has its key, and trusts only `site.crt`.
pub fn curl(server: &Server, arguments: &[&str]) -> Command {
    let mut curl = Command::new("curl");
    curl.args(["-qsS", "--noproxy", "*", "--cacert", "site.crt", "--connect-to", &format!("::{}", server.address)]);
    curl.args(["-H", &format!("X-API-Key: {}", server.key)]).args(arguments).current_dir(&server.root);
    curl
}

/// Makes a server that will serve HTTPS for `*.fn.test`.
fn unstarted_with_tls() -> Server {
    let mut server = unstarted();
    make_certificate(&server, "site");
    let config = "domain = 'fn.test'\n[tls]\ncert = 'site.crt'\nkey = 'site.key'";
    std::fs::write(server.root.path().join("server.toml"), config).unwrap();
    server.set_variable("HEARTH_CONFIG", "server.toml");
    server
}

/// Starts a server that serves HTTPS, with a probe that has one sandbox.
pub fn with_tls() -> Server {
    let mut server = unstarted_with_tls();
    server.start().deploy("timeout = '1h'\npool.max = 1").success();
    server
}

static SERVER: Shared<Server> = Shared::new(with_tls);

/// Runs curl, and returns what it prints.
#[track_caller]
fn fetch(server: &Server, arguments: &[&str]) -> String {
    Output::of(&mut curl(server, arguments)).success()
}

#[test]
fn https_speaks_both_versions_of_http() {
    let server = SERVER.get();
    for (flag, version) in [("--http1.1", "1.1"), ("--http2", "2")] {
        let answer = fetch(&server, &[flag, "-w", "\n%{http_version}", "-d", "body", "https://probe.fn.test/a%2F?b"]);
        let (seen, spoken_version) = answer.split_once('\n').unwrap();
        assert_eq!(spoken_version, version);
        let seen: Value = serde_json::from_str(seen).unwrap();
        assert_eq!(seen["target"], "/a%2F?b");
        assert_eq!(seen["body"], "body");
        assert_eq!(seen["headers"]["host"], json!(["probe.fn.test"]));
        assert_eq!(seen["headers"]["x-forwarded-proto"], json!(["https"]));
    }
}

#[test]
fn a_renewed_certificate_is_picked_up() {
    let mut server = unstarted_with_tls();
    let health = "https://api.fn.test/healthz";
    fetch(server.start(), &[health]);
    // From here on, curl trusts only the new certificate.
    make_certificate(&server, "site");
    eventually(|| Output::of(&mut curl(&server, &[health])).code, |&code| code == 0);
}

#[test]
fn a_bad_certificate_or_key_is_refused_with_the_cause() {
    let server = unstarted_with_tls();
    make_certificate(&server, "other");
    let serve_with = |name, value| Output::of(server.command(&["serve"]).env(name, value));
    serve_with("HEARTH_TLS__KEY", "other.key").failure(1, "is not that of the first certificate in site.crt");
    serve_with("HEARTH_TLS__KEY", "site.crt").failure(1, "holds no PEM private key");
    serve_with("HEARTH_TLS__CERT", "absent").failure(1, "absent does not exist");
}

#[test]
fn http2_carries_large_bodies() {
    let server = SERVER.get();
    let body: String = (0..400_000).map(|number| format!("{number}\n")).collect();
    std::fs::write(server.root.path().join("body"), &body).unwrap();
    assert!(fetch(&server, &["--http2", "-T", "body", "https://probe.fn.test/mirror"]) == body);
}

#[test]
fn http2_cookies_are_joined_into_one_header() {
    let seen = fetch(&SERVER.get(), &["--http2", "-H", "Cookie: a=1", "-H", "Cookie: b=2", "https://probe.fn.test/"]);
    assert_contains(&seen, r#""cookie": ["a=1; b=2"]"#);
}

#[test]
fn an_http2_caller_that_leaves_ends_its_sandbox() {
    let server = SERVER.get();
    NamedProbe::deployed(&server, "left", "timeout = '1h'\npool.max = 1");
    for (moment, first_step) in [("before the head", "pass"), ("during the body", STREAM)] {
        let script = format!("X-Script: {first_step}; print('waiting {moment}'); time.sleep(600)");
        let mut command = curl(&server, &["--http2", "-H", &script, "https://left.fn.test/"]);
        let mut caller = command.stdout(Stdio::null()).spawn().unwrap();
        await_log(&server, "left", &format!("waiting {moment}"));
        caller.kill().unwrap();
        caller.wait().unwrap();

        // Only a new sandbox has had no other call.
        assert_eq!(server.cli(&["invoke", "left", "/eval", "-d", "len(calls)"]).success(), "1");
    }
}

#[test]
fn http2_also_works_in_the_clear() {
    let server = with_probe("");
    let arguments = ["--http2-prior-knowledge", "-w", " %{http_version}", "-d", "6 * 7", "http://probe.localhost/eval"];
    assert_eq!(fetch(&server, &arguments), "42 2");
}
