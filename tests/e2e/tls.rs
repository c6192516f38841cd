//! HTTPS and HTTP/2, with curl as the client.

use std::process::{Command, Stdio};

use hearth_harness::eventually;
use serde_json::json;

use crate::*;

/// Writes `NAME.crt` and `NAME.key`.
fn make_certificate(server: &Server, name: &str) {
    let line = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout {name}.key -out {name}.crt \
         -addext subjectAltName=IP:127.0.0.1,DNS:*.fn.test -addext basicConstraints=CA:FALSE"
    );
    Output::of(Command::new("openssl").args(line.split(' ')).current_dir(&server.root)).success();
}

pub fn curl(server: &Server, arguments: &[&str]) -> Command {
    let mut curl = Command::new("curl");
    curl.args(["-qsS", "--noproxy", "*", "--cacert", "site.crt", "--connect-to", &format!("::{}", server.address)]);
    curl.args(["-H", &format!("X-API-Key: {}", server.key)]).args(arguments).current_dir(&server.root);
    curl
}

pub fn with_tls() -> Server {
    let mut server = unstarted();
    make_certificate(&server, "site");
    let config = "domain = 'fn.test'\n[tls]\ncert = 'site.crt'\nkey = 'site.key'";
    std::fs::write(server.root.path().join("server.toml"), config).unwrap();
    server.set_variable("HEARTH_CONFIG", "server.toml").start().deploy("timeout = '1h'\npool.max = 1").success();
    server
}

#[test]
fn https_speaks_both_versions_and_picks_up_a_renewed_certificate() {
    let mut server = with_tls();
    for (flag, version) in [("--http1.1", "1.1"), ("--http2", "2")] {
        let arguments = [flag, "-w", "\n%{http_version}", "-d", "body", "https://probe.fn.test/a%2F?b"];
        let answer = Output::of(&mut curl(&server, &arguments)).success();
        let (seen, spoken) = answer.split_once('\n').unwrap();
        let seen: Value = serde_json::from_str(seen).unwrap();
        assert_eq!((spoken, &seen["target"], &seen["body"]), (version, &json!("/a%2F?b"), &json!("body")));
        assert_eq!(
            (&seen["headers"]["host"], &seen["headers"]["x-forwarded-proto"]),
            (&json!(["probe.fn.test"]), &json!(["https"]))
        );
    }

    // curl trusts only what is in the file now.
    make_certificate(&server, "site");
    eventually(|| Output::of(&mut curl(&server, &["https://api.fn.test/healthz"])).code, |&code| code == 0);

    make_certificate(server.stop(), "other");
    let serve = |name, value| Output::of(server.command(&["serve"]).env(name, value));
    serve("HEARTH_TLS__KEY", "other.key").failure(1, "is not that of the first certificate in site.crt");
    serve("HEARTH_TLS__KEY", "site.crt").failure(1, "holds no PEM private key");
    serve("HEARTH_TLS__CERT", "absent").failure(1, "absent does not exist");
}

#[test]
fn http2_streams_bodies_joins_cookies_and_notices_a_caller_that_leaves() {
    let server = with_tls();
    let body: String = (0..400_000).map(|number| format!("{number}\n")).collect();
    std::fs::write(server.root.path().join("body"), &body).unwrap();
    assert!(
        Output::of(&mut curl(&server, &["--http2", "-T", "body", "https://probe.fn.test/mirror"])).success() == body
    );
    let cookies = Output::of(&mut curl(
        &server,
        &["--http2", "-H", "Cookie: a=1", "-H", "Cookie: b=2", "https://probe.fn.test/"],
    ));
    assert!(cookies.success().contains(r#""cookie": ["a=1; b=2"]"#));

    for (round, start) in ["pass", STREAM].into_iter().enumerate() {
        let script = format!("X-Script: {start}; print('begun'); time.sleep(600)");
        let mut caller =
            curl(&server, &["--http2", "-H", &script, "https://probe.fn.test/"]).stdout(Stdio::null()).spawn().unwrap();
        eventually(|| server.cli(&["logs", "probe"]).success(), |log| log.matches("begun").count() > round);
        caller.kill().and_then(|()| caller.wait()).unwrap();
        assert_eq!(server.cli(&["invoke", "probe", "/eval", "-d", "len(calls)"]).success(), "1");
    }
}

#[test]
fn http2_also_works_in_the_clear() {
    let server = with_probe("");
    let arguments = ["--http2-prior-knowledge", "-w", " %{http_version}", "-d", "6 * 7", "http://probe.localhost/eval"];
    assert_eq!(Output::of(&mut curl(&server, &arguments)).success(), "42 2");
}
