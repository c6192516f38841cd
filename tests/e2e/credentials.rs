//! Secrets that go out with a sandbox's requests, and never come in.

use serde_json::json;

use crate::outside::*;
use crate::*;

#[test]
fn a_secret_goes_only_where_its_rule_says_and_every_name_agrees() {
    let (server, internet) = connected(&["api", "other", "untrusted"]);
    let mut rule = bearer("api");
    (rule["path_prefix"], rule["methods"]) = (json!("/v1"), json!(["get", "PROPFIND"]));
    let mut wider = json!({"host": "api.mock.test", "path_prefix": "/redirect", "secret": "key"});
    let sandbox = server.create(json!({"credentials": [rule, wider, bearer("untrusted")]}));
    let call = |arguments: &str| curl(&server, &sandbox, arguments);
    for path in ["/admin", "/v1x", "/v1/../admin", "/v1/%2e%2e/admin", "/v1/..%2fadmin", "/v1/posted -d x"] {
        assert_eq!(call(&format!("--path-as-is https://api.mock.test{path}")), "from upstream");
    }
    call("http://api.mock.test/v1/plain; curl -s http://api.mock.test:443/v1/plain");
    call("-L 'https://api.mock.test/redirect?https://other.mock.test/landed'");
    call("--path-as-is -X PROPFIND 'https://api.mock.test/x/../v1/%61?b=/../c'");
    let hosts = ["api.mock.test", "other.mock.test"];
    for mix in 0..8 {
        let [tunnel, sni, host] = [0, 1, 2].map(|bit| hosts[mix >> bit & 1]);
        for way in ["--http1.1", "--http2", DIRECT] {
            call(&format!("-k {way} --connect-to ::{tunnel}:443 -H 'Host: {host}' https://{sni}/v1/mix-{mix}"));
        }
    }
    let expected = ["GET /redirect?https://other.mock.test/landed", "PROPFIND /v1/a?b=/../c"];
    assert_eq!(internet["api"].saw(SECRET), [&expected[..], &["GET /v1/mix-0"; 3]].concat());
    assert!(internet["other"].saw(SECRET).is_empty() && !internet["other"].saw("/landed").is_empty());
    assert!(call("https://untrusted.mock.test").contains("upstream_failed") && internet["untrusted"].seen().is_empty());

    let forged = "Authorization: a,Authorization: b,X-Forwarded-Host: x,X_HTTP_Method_Override: PUT,X-Original-URL: /admin,\
                  Proxy-Authorization: x,Connection: authorization,Connection: x-hop,X-Hop: 1,X-Kept: 1";
    call(&format!(
        "--http1.1 {} https://api.mock.test/v1",
        forged.split(',').map(|line| format!("-H '{line}' ")).collect::<String>()
    ));
    let headers = internet["api"].last().headers;
    let mut names: Vec<_> = headers.iter().map(|(name, _)| name.as_str()).collect();
    names.sort();
    assert_eq!(names, ["accept", "accept-encoding", "authorization", "host", "user-agent", "x-kept"]);
    assert_eq!(headers["authorization"], format!("Bearer {SECRET}"));

    wider["host"] = "*.mock.test".into();
    let patch = |body| server.api(&format!("PATCH /sandboxes/{}", sandbox.0), body);
    patch(json!({"egress": {"no_intercept": ["*.mock.test"]}})).expect_error(400, "invalid", "could never be injected");
    let issuers = || hosts.map(|host| call(&format!("-v https://{host}")).contains("Hearth gateway authority"));
    assert_eq!(issuers(), [true, false]);
    patch(json!({"credentials": [wider], "egress": {"no_intercept": ["api.mock.test"]}})).expect(200);
    assert_eq!(issuers(), [false, true]);
}

#[test]
fn a_reflected_secret_comes_back_as_the_placeholder() {
    let (server, internet) = connected(&["api", "h2", "git"]);
    let basic = json!({"host": "git.mock.test", "basic_user": "me", "secret": "key"});
    let sandbox = server.create(json!({"credentials": [bearer("api"), bearer("h2"), basic]}));
    let expected = server.run(&sandbox, "printf 'Bearer %s' $KEY");
    for name in ["api", "h2"] {
        let call = |way: &str| curl(&server, &sandbox, &format!("--compressed https://{name}.mock.test/reflect/{way}"));
        let head = call("header -i");
        assert!(head.contains(&expected) && !head.contains(SECRET) && !head.contains("forged"), "{head}");
        assert_eq!([call("body"), call("gzip")], [&*expected; 2]);
        assert!(call("body --http1.1 -i").to_lowercase().contains(&format!("content-length: {}", expected.len())));
        assert!(call("odd").contains("upstream_failed"));
        let mut pieces =
            stream(&server, &sandbox, json!({"command": format!("curl -sN https://{name}.mock.test/reflect/pieces")}));
        assert_eq!(pieces.line()["stdout"], "Bearer ");
        internet[name].gate.add_permits(1);
        assert_eq!(pieces.rest().0, expected[7..]);
        assert_eq!(internet[name].saw(SECRET).len(), 6);
    }
    let decoded =
        server.run(&sandbox, "curl -s https://git.mock.test/reflect/body | cut -c7- | tr -d = | base64 -d || true");
    assert_eq!(decoded, expected.replace("Bearer ", "me:"));
    set_secret(&server, "key", r#"a "quoted\one""#);
    assert_eq!(curl(&server, &sandbox, "https://api.mock.test/reflect/json"), format!("{expected:?}"));
    curl(&server, &sandbox, "https://api.mock.test/corrupt");
    assert!(server.cli(&["logs", "--egress"]).success().contains("upstream_failed api.mock.test:443 GET /corrupt"));
}

#[test]
fn each_session_has_its_own_secret_which_its_forks_keep_and_a_missing_one_connects_nowhere() {
    let (server, internet) = connected(&["api", "optional"]);
    let rules = "[[credential]]\nhost = 'api.mock.test'\nsecret = 'drive-{session}'\n\
                 [[credential]]\nhost = 'optional.mock.test'\nsecret = 'absent'\nenv = 'KEY'\nrequired = false";
    let deployed = server.deploy(&format!("pool.warm = 0\negress.allow = []\n{rules}"));
    assert!(
        deployed.stderr.contains("warning: the credential for optional.mock.test:443: there is no secret"),
        "{deployed:?}"
    );
    let call = "sh('curl -sS https://api.mock.test')";
    let refusals = [server.eval(call), server.in_session("ann@home", call)].map(|said| said.to_string());
    assert!(
        refusals[0].contains("this sandbox is no session") && refusals[1].contains("drive-ann@home"),
        "{refusals:?}"
    );
    assert!(refusals.iter().all(|said| said.contains("credential_unavailable")) && internet["api"].connections() == 0);
    assert_eq!(server.shell("curl -sS -H \"Authorization: $KEY\" https://optional.mock.test"), "from upstream");
    assert!(!internet["optional"].last().headers.contains_key("authorization"));

    set_secret(&server, "drive-bob", "bob's");
    server.fork(&server.session("ann@home"), json!({"session": "bob"}));
    for value in ["ann's", "ann's next"] {
        set_secret(&server, "drive-ann%40home", value);
        for session in ["ann@home", "bob"] {
            server.in_session(session, call);
            assert_eq!(internet["api"].last().headers["authorization"], value);
        }
    }
    server.api("PUT /secrets/drive-ann%40home", json!({"value": "bound", "hosts": ["elsewhere.test"]})).expect(200);
    set_secret(&server, "drive-ann%40home", "rotated, and still bound");
    assert!(server.in_session("bob", call).to_string().contains("may not go to api.mock.test:443"));
    assert!(internet["api"].saw("bound").is_empty());
    assert!(server.cli(&["logs", "probe", "--egress"]).success().contains("no credential, as there is no secret"));
    assert_eq!(server.cli(&["logs", "--egress", "--sandbox", "probe/bob"]).success().matches(" injected ").count(), 2);
}

#[test]
fn certificates_pass_strict_validation_on_a_slow_clock_and_outlast_the_server() {
    let (mut server, _internet) = connected(&["api"]);
    let sandbox = server.create(json!({"credentials": [bearer("api")]}));
    let verify = "openssl s_client -connect api.mock.test:443 </dev/null 2>&- | openssl x509 > leaf.pem && \
                  openssl verify -x509_strict -purpose sslserver -verify_hostname api.mock.test \
                  -attime $(($(date +%s) - 600)) -CAfile /tmp/first.pem leaf.pem";
    assert_eq!(server.run(&sandbox, "cp $SSL_CERT_FILE /tmp/first.pem; grep -rl PRIVATE /run/hearth; echo $?"), "1\n");
    assert_eq!(server.run(&sandbox, verify), "leaf.pem: OK\n");
    assert_eq!(server.stop().start().run(&sandbox, verify), "leaf.pem: OK\n");
}

#[test]
fn the_agent_starter_keeps_a_conversation_and_never_holds_its_key() {
    let (server, internet) = connected(&["model"]);
    server.cli(&["new", "agent", "agent"]).success();
    let settings = server.root.path().join("agent/hearth.toml");
    std::fs::write(
        &settings,
        std::fs::read_to_string(&settings).unwrap().replace("api.anthropic.com", "model.mock.test"),
    )
    .unwrap();
    server.cli(&["deploy", "agent"]).success();
    let say = || server.cli(&["invoke", "agent", "--session", "ann", "-d", "Hello"]);
    assert!(say().stdout.contains("hearth secret set"));
    set_secret(&server, "model-key", SECRET);
    assert_eq!(say().success(), "{\"reply\": \"I have 1\"}\n");
    server.cli(&["sandbox", "suspend", "agent/ann"]).success();
    assert_eq!(say().success(), "{\"reply\": \"I have 3\"}\n");
    assert_eq!(internet["model"].last().headers["x-api-key"], SECRET);
}
