//! OAuth tokens that belong to a client, and the rules that hold for every token.

use hearth_harness::eventually;

use super::*;

#[test]
fn a_token_is_fetched_once_however_many_ask() {
    let Minting { server, providers, .. } = &*SHARED.get();
    let settings = with_oauth(json!({"client_id": "app", "scopes": ["read"]}));
    let sandboxes = [(); 2].map(|()| server.create_temporary(settings.clone()));

    let answers = hearth_harness::at_once(2, |index| {
        curl(server, &sandboxes[index], &format!("-Z --no-progress-meter '{API}/[1-8]'"))
    });

    assert_eq!(answers.concat().matches(r#"{"subject":"read"}"#).count(), 16, "{answers:?}");
    assert_eq!(providers.requests("read"), ["issued"]);
}

#[test]
fn a_token_is_renewed_without_a_failed_request() {
    let Minting { server, providers, .. } = &*SHARED.get();
    let sandbox = server.create_temporary(with_oauth(json!({"client_id": "brief", "scopes": ["write"]})));
    let call_and_count = || {
        assert_eq!(curl_json(server, &sandbox, API)["subject"], "write");
        providers.requests("write").len()
    };
    eventually(call_and_count, |&tokens| tokens >= 3);
}

#[test]
fn after_a_401_the_request_is_sent_again_with_a_new_token() {
    let Minting { server, providers, .. } = &*SHARED.get();
    providers.grant(server, "retried", "app");
    let sandbox = server.create_temporary(with_grant_of("retried", "app"));
    curl_json(server, &sandbox, API);

    providers.reject_tokens_of("retried");

    assert_eq!(curl_json(server, &sandbox, &format!("-d hello {API}")), json!({"subject": "retried", "body": "hello"}));
    assert_eq!(providers.requests("retried"), ["issued"; 2]);
}

#[test]
fn a_large_request_gets_its_401_and_the_next_one_a_new_token() {
    let Minting { server, providers, .. } = &*SHARED.get();
    providers.grant(server, "large", "app");
    let sandbox = server.create_temporary(with_grant_of("large", "app"));
    server.run(&sandbox, &format!("curl -s {API} && head -c 70000 /dev/zero | tr '\\0' a >/tmp/large"));

    providers.reject_tokens_of("large");

    let subjects = [(); 2].map(|()| curl_json(server, &sandbox, &format!("-d @/tmp/large {API}"))["subject"].take());
    assert_eq!(subjects, ["nobody", "large"]);
}

#[test]
fn neither_a_token_nor_the_one_before_it_is_shown_in_a_response() {
    let Minting { server, providers, .. } = &*SHARED.get();
    providers.grant(server, "echoed", "app");
    let sandbox = server.create_temporary(with_grant_of("echoed", "app"));
    curl_json(server, &sandbox, API);
    providers.reject_tokens_of("echoed");

    let tokens: [String; 2] = serde_json::from_value(curl_json(server, &sandbox, &format!("{API}/tokens"))).unwrap();

    assert!(tokens.iter().all(|token| token.starts_with("hearth-placeholder-")), "{tokens:?}");
}

#[test]
fn no_token_is_in_a_file_of_the_server() {
    let Minting { server, providers, .. } = &*SHARED.get();
    providers.grant(server, "unseen", "app");
    let sandbox = server.create_temporary(with_grant_of("unseen", "app"));
    server.run(&sandbox, &format!("curl -s {API}/tokens >~/kept"));
    // This also puts the sandbox's memory, unpacked, into the data dir's cache.
    server.act(&sandbox, "suspend");
    server.cli(&["logs", "--egress"]).success();

    let tokens: [String; 3] = serde_json::from_value(providers.ask("tokens?owner=unseen")).unwrap();
    let mut grep = std::process::Command::new("grep");
    grep.args(["-rlF", "-D", "skip", "--exclude-dir=layers", "--exclude-dir=reserve", "--exclude-dir=sandboxes"]);
    grep.args(tokens.iter().flat_map(|token| ["-e", token])).arg(&server.data);
    assert_eq!(Output::of(&mut grep).stdout, "");
}

#[test]
fn a_sandbox_cannot_call_the_token_service_with_a_credential() {
    let Minting { server, .. } = &*SHARED.get();
    let mut settings = with_oauth(json!({"client_id": "app"}));
    settings["credentials"][0]["host"] = "*.mock.test".into();
    let sandbox = server.create_temporary(settings);

    let answer = curl_json(server, &sandbox, "-d grant_type=client_credentials https://auth.mock.test//Token/");

    assert_eq!(answer["code"], "egress_denied");
}

#[test]
fn no_other_credential_may_send_the_clients_secret() {
    let Minting { server, .. } = &*SHARED.get();
    let mut settings = with_oauth(json!({"client_id": "app"}));
    let plain = json!({"host": "auth.mock.test", "basic_user": "app", "secret": "client"});
    settings["credentials"].as_array_mut().unwrap().push(plain);
    server.api("POST /sandboxes", settings).expect_error(400, "invalid", "would send as it is");
}

#[test]
fn the_clients_secret_cannot_also_enter_the_sandbox() {
    let Minting { server, .. } = &*SHARED.get();
    let settings =
        "secret_env.KEY = 'client'\ncredential = [{ host = 'api.mock.test', secret = 'client', oauth2 = {} }]";
    NamedProbe::new(server, "leaking").deploy(settings).failure(1, "cannot also enter the sandbox");
}

#[test]
fn a_secret_goes_to_a_token_service_only_if_that_is_among_its_hosts() {
    let Minting { server, .. } = &*SHARED.get();
    let mut settings = with_oauth(json!({"client_id": "app", "scopes": ["read", "write"]}));
    settings["credentials"][0]["secret"] = "bound".into();
    let sandbox = server.create_temporary(settings);
    let call_with_hosts = |host: &str| {
        server.api("PUT /secrets/bound", json!({"value": CLIENT_SECRET, "hosts": [host]})).expect(200);
        curl_json(server, &sandbox, API)
    };

    assert_eq!(call_with_hosts("auth.mock.test")["subject"], "read write");
    assert_unavailable(&call_with_hosts("api.mock.test"), "may not go to auth.mock.test");
}

#[test]
fn a_token_service_must_be_one_that_the_org_may_reach() {
    let Minting { server, internet, .. } = &*SHARED.get();
    let own_mock = format!("https://127.0.0.1:{}/token", internet["plain"].port);
    let sandbox = server.create_temporary(with_oauth(json!({"client_id": "app", "token_url": own_mock})));
    assert_unavailable(&curl_json(server, &sandbox, API), "no sandbox may reach");
}

#[test]
fn a_wrong_secret_gives_the_providers_reason() {
    let Minting { server, .. } = &*SHARED.get();
    let mut settings = with_oauth(json!({"client_id": "app"}));
    settings["credentials"][0]["secret"] = "key".into();
    assert_unavailable(&curl_json(server, &server.create_temporary(settings), API), "401: invalid_client");
}

#[test]
fn a_provider_that_departs_from_the_standard_works() {
    let Minting { server, .. } = &*SHARED.get();
    let oauth2 = json!({"client_id": "app", "token_url": "https://auth.mock.test/odd", "params": {"audience": "crm"}});
    let sandbox = server.create_temporary(with_oauth(oauth2));
    assert_eq!(curl_json(server, &sandbox, API), json!({"subject": "odd", "audience": "crm"}));
}

#[test]
fn a_google_service_account_signs_for_its_token() {
    let Minting { server, providers, .. } = &*SHARED.get();
    let key = json!({"type": "service_account", "client_email": "bot@mock.test", "private_key": providers.ask("key?type=pkcs8")});
    set_secret(server, "account", &format!("{key:#}"));
    let rule = "host=api.mock.test,secret=account,oauth2.token_url=https://auth.mock.test/google,oauth2.scopes=a b,\
                oauth2.params.sub=ann";
    let sandbox = Sandbox(server.cli(&["sandbox", "create", "--credential", rule]).success().trim().into());

    assert_eq!(curl_json(server, &sandbox, API), json!({"subject": "bot@mock.test", "scope": "a b", "for": "ann"}));
    server.delete(&sandbox);
}
