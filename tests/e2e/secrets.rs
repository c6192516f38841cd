//! Where secrets are kept, and where they are not.

use std::fs;
use std::process::Command;

use hearth_harness::{Helper, Internet, eventually};
use serde_json::json;

use crate::outside::*;
use crate::*;

fn is_found(text: &str, folder: &std::path::Path) -> bool {
    let found =
        Output::of(Command::new("grep").args(["-rqaF", "-D", "skip", "--exclude-dir=layers", text]).arg(folder));
    found.code == 0
}

#[test]
fn an_unpacked_snapshot_has_a_planted_marker_and_nothing_has_the_secret() {
    let mut server = unstarted();
    let internet = Internet::new(&server, &["api"]);
    set_secret(internet.connect(server.set_variable("HEARTH_LOG", "debug")), "key", SECRET);
    server.deploy("[[credential]]\nhost = 'api.mock.test'\nsecret = 'key'\nenv = 'KEY'").success();
    let fetch = "calls.append([sh(f'curl -si https://api.mock.test/reflect/{way} | tee -a ~/kept') for way in ('body', 'header', 'gzip')])";
    server.in_session("a", &format!("{fetch} or calls.append('planted-' + 'marker')"));
    assert_eq!(internet["api"].saw(SECRET).len(), 3);
    server.act(&server.session("a"), "suspend");
    assert!(
        is_found("planted-marker", &server.data.join("cache"))
            && is_found("hearth-placeholder-", &server.data.join("cache"))
    );
    assert!(!is_found(SECRET, server.root.path()));
    let mut shown = ["secrets", "secrets/key", "functions/probe", "functions/probe/egress"]
        .map(|route| server.get(&format!("/v1/{route}")).expect(200))
        .to_vec();
    shown.push(Wire::connect(&server.admin_address).exchange("GET /metrics", &[], b""));
    for wrong in [json!(SECRET), json!({"value": [SECRET]}), json!({SECRET: ""})] {
        shown.push(server.api("PUT /secrets/key", wrong));
    }
    assert!(shown.iter().all(|reply| !reply.text().contains(SECRET)), "{shown:?}");
}

#[test]
fn secrets_are_the_orgs_and_need_the_master_key() {
    let (mut server, internet) = connected(&["api"]);
    let set = |server: &Server, bytes: &[u8]| {
        fs::write(server.root.path().join("value"), bytes).unwrap();
        let stdin = fs::File::open(server.root.path().join("value")).unwrap();
        Output::of(server.command(&["secret", "set", "key", "--host", "*.mock.test"]).stdin(stdin))
    };
    let sandbox = server.create(json!({"credentials": [bearer("api")]}));
    let call = |server: &Server| curl(server, &sandbox, "https://api.mock.test");
    for typed in [&b"one\n"[..], b"\xef\xbb\xbfone\r\n", b"\xff\xfeo\0n\0e\0\r\0\n\0"] {
        set(&server, typed).success();
        assert_eq!(
            (&*call(&server), internet["api"].last().headers["authorization"].as_bytes()),
            ("from upstream", &b"Bearer one"[..])
        );
    }
    set(&server, b"").failure(1, "stdin has no value");

    let key = server.cli(&["org", "create", "acme"]).success();
    let as_acme = |line: &str, body: Value| {
        server.wire().exchange(line, &[("X-API-Key", key.trim())], body.to_string().as_bytes())
    };
    as_acme("DELETE /v1/secrets/key", json!({})).expect_error(404, "not_found", "no secret");
    let theirs = Sandbox::of(&as_acme("POST /v1/sandboxes", json!({"credentials": [bearer("api")]})).json());
    let said =
        as_acme(&format!("POST /v1/sandboxes/{}/exec", theirs.0), json!({"command": "curl -s https://api.mock.test"}));
    assert!(said.text().contains("there is no secret"), "{said:?}");

    let file = server.stop().data.join("master-key");
    let master_key = fs::read(&file).unwrap();
    fs::remove_file(&file).unwrap();
    server.cli(&["serve"]).failure(1, "restore the file");
    fs::write(&file, "ab".repeat(32)).unwrap();
    assert!(call(server.allow_warning("another master key").start()).contains("under another master key"));
    assert!(server.log().contains("restore that key"));
    fs::write(server.stop().root.path().join("shared-key"), master_key).unwrap();
    assert_eq!(call(server.set_variable("HEARTH_MASTER_KEY_FILE", "shared-key").start()), "from upstream");
    server.cli(&["secret", "rm", "key"]).success();
    assert!(call(&server).contains("there is no secret"));
}

#[test]
fn secret_env_enters_the_sandbox_and_a_rotation_rebuilds_the_base_snapshot() {
    let mut server = started();
    let settings = "isolation = 'request'\npool.warm = 0\nsecret_env.PASSWORD = 'db'";
    server.deploy(settings).failure(1, "`secret_env.PASSWORD`: there is no secret \"db\"");
    let bound = json!({"value": "x", "hosts": ["db.test"]});
    server.api("PUT /secrets/db", bound.clone()).expect(200);
    server.deploy(settings).failure(1, "cannot enter a sandbox");
    server.api("PUT /secrets/db", json!({"value": "first-password", "hosts": []})).expect(200);
    server.deploy(settings).success();
    let read = "os.environ['PASSWORD']";
    assert_eq!([server.eval(read), server.in_session("a", read)], ["first-password"; 2]);
    assert_eq!(server.run(&server.session("a"), "echo $PASSWORD"), "first-password\n");
    server.api("PUT /secrets/db", bound).expect_error(409, "conflict", "[secret_env]");
    server.cli(&["secret", "rm", "db"]).failure(1, "deploy it without that first");

    let old_base = server.stored("snapshot");
    set_secret(&server, "db", "second-password");
    assert_eq!([server.eval(read), server.in_session("a", read)], ["second-password", "first-password"]);
    eventually(|| server.try_eval(read), |reply| reply.header("hearth-start") == "restore");
    assert!(!old_base[0].join("manifest").exists() && !is_found("-password", &server.data.join("hearth.db-wal")));
    let reply = server.stop().start().try_eval(read).expect(200);
    assert_eq!((reply.json(), reply.header("hearth-start")), (json!("second-password"), "restore"));
}

#[test]
fn a_secret_in_aws_is_read_only_under_the_orgs_role() {
    let mut server = unstarted();
    let moto = Helper::start(&server, &["moto_server", "-H", "127.0.0.1", "-p", "0"], "Running on http://");
    let address = moto.address.clone();
    let aws = |line, headers: &[(&str, &str)], body: &str| {
        Wire::connect(&address).exchange(line, &[headers, &[("Host", &address)]].concat(), body.as_bytes()).expect(200)
    };
    for (account, value) in [("123456789012", "the server's own"), ("222222222222", r#"{"token": "the org's"}"#)] {
        let headers = [
            ("X-Amz-Target", "secretsmanager.CreateSecret"),
            ("Content-Type", "application/x-amz-json-1.1"),
            ("Authorization", "AWS4-HMAC-SHA256 Credential=a/20300101/eu-west-1/secretsmanager/aws4_request"),
            ("X-Moto-Account-Id", account),
        ];
        aws("POST /", &headers, &json!({"Name": "team/key", "SecretString": value}).to_string());
    }
    let variables = "AWS_REGION=eu-west-1 AWS_ACCESS_KEY_ID=a AWS_SECRET_ACCESS_KEY=b AWS_EC2_METADATA_DISABLED=true";
    variables
        .split(' ')
        .filter_map(|pair| pair.split_once('='))
        .for_each(|(name, value)| _ = server.set_variable(name, value));
    let internet = Internet::new(&server, &["api", "other"]);
    internet.connect(server.set_variable("AWS_ENDPOINT_URL", format!("http://{address}")));

    let rules = ["host=api.mock.test,secret=aws-sm:team/key#token", "host=other.mock.test,secret=aws-sm:absent"];
    let sandbox = server.cli(&["sandbox", "create", "--credential", rules[0], "--credential", rules[1]]).success();
    let call = |name| curl(&server, &Sandbox(sandbox.trim().into()), &format!("https://{name}.mock.test"));
    assert!(call("api").contains("needs the org's `aws_role`") && internet["api"].connections() == 0);
    server.cli(&["org", "set", "default", "--aws-role", "arn:aws:iam::222222222222:role/reader"]).success();
    assert_eq!(call("api"), "from upstream");
    assert_eq!(internet["api"].last().headers["authorization"], "the org's");
    assert!(call("other").contains("ResourceNotFoundException"));
    assert_eq!(aws("GET /moto-api/data.json", &[], "").json()["sts"]["AssumedRole"][0]["external_id"], "default");
    server.cli(&["org", "set", "default", "--aws-role", "none"]).success();
    assert!(call("api").contains("needs the org's `aws_role`"));
}
