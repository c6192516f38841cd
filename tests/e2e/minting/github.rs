//! Installation tokens of a GitHub App.

use super::*;
use crate::queue::accepted;
use crate::webhooks::github_signature;

/// A function whose sessions get tokens by their deliveries. Anyone can change the header that names the session.
const BOT: &str = "pool.warm = 0
    [[webhook]]
    name = 'queued'\nscheme = 'github'\nsecret = 'hook'\npath = '/event'\nsession = 'header:x-thread'
    [[webhook]]
    name = 'direct'\nscheme = 'github'\nsecret = 'hook'\npath = '/event'\nsession = 'header:x-thread'\nreply = 'function'
    [[credential]]
    host = 'api.mock.test'\nsecret = 'app-key'
    github_app = { app_id = 5, installation = 'webhook', api = 'https://api.mock.test', permissions.issues = 'write' }";

static WITH_BOT: Shared<std::sync::Arc<Minting>> = Shared::new(|| {
    let minting = SHARED.get();
    set_secret(&minting.server, "app-key", minting.providers.ask("key?type=pkcs1").as_str().unwrap());
    set_secret(&minting.server, "hook", SECRET);
    NamedProbe::deployed(&minting.server, "bot", BOT);
    minting
});

fn rule(app_id: u32, installation: u32) -> Value {
    let app = json!({"app_id": app_id, "installation": installation, "api": "https://api.mock.test"});
    json!({"host": "api.mock.test", "secret": "app-key", "github_app": app})
}

/// Delivers a signed event about a repository, whose installation has the next number.
fn deliver(server: &Server, webhook: &str, session: &str, repository: u32) -> Reply {
    let body =
        json!({"repository": {"id": repository}, "installation": {"id": repository + 1}, "for": session}).to_string();
    let signature = github_signature(SECRET, body.as_bytes());
    let unsigned_claim = ("X-GitHub-Hook-Installation-Target-ID", "999");
    let headers = [("X-Hub-Signature-256", &*signature), ("X-Thread", session), unsigned_claim];
    server.wire().exchange(&format!("POST /hooks/bot/{webhook}"), &headers, body.as_bytes())
}

fn token_of(server: &Server, session: &str) -> Value {
    curl_in_session(&NamedProbe::new(server, "bot"), session, API)
}

#[test]
fn a_token_is_narrowed_to_the_rules_repositories_and_permissions() {
    let server = &WITH_BOT.get().server;
    let mut rule = rule(1, 77);
    rule["github_app"]["repositories"] = json!(["site"]);
    rule["github_app"]["permissions"] = json!({"issues": "write"});
    let sandbox = server.create_temporary(json!({"credentials": [rule]}));

    let expected =
        json!({"subject": "app 1", "installation": "77", "repositories": ["site"], "permissions": {"issues": "write"}});
    assert_eq!(curl_json(server, &sandbox, API), expected);
}

#[test]
fn the_api_and_git_share_one_token() {
    let minting = WITH_BOT.get();
    let mut for_git = rule(2, 77);
    for_git["host"] = "auth.mock.test".into();
    for_git["basic_user"] = "x-access-token".into();
    let sandbox = minting.server.create_temporary(json!({"credentials": [rule(2, 77), for_git]}));

    for url in [API, "https://auth.mock.test/api/site.git/info/refs"] {
        assert_eq!(curl_json(&minting.server, &sandbox, url)["subject"], "app 2");
    }
    assert_eq!(minting.providers.requests("app 2"), ["issued"]);
}

#[test]
fn a_sandbox_cannot_ask_github_for_a_token() {
    let server = &WITH_BOT.get().server;
    let sandbox = server.create_temporary(json!({"credentials": [rule(3, 77)]}));
    let answer = curl_json(server, &sandbox, "-d {} https://api.mock.test/app/installations/78/access_tokens");
    assert_eq!(answer["code"], "egress_denied");
}

#[test]
fn a_refusal_gives_githubs_reason() {
    let server = &WITH_BOT.get().server;
    let sandbox = server.create_temporary(json!({"credentials": [rule(4, 404)]}));
    assert_unavailable(&curl_json(server, &sandbox, API), "404: Not Found");
}

#[test]
fn a_sessions_token_covers_only_the_repository_whose_event_made_it() {
    let server = &WITH_BOT.get().server;
    server.answer(&accepted(deliver(server, "queued", "first", 10)));
    deliver(server, "direct", "second", 20).expect(200);

    for (session, repository) in [("first", 10), ("second", 20)] {
        let installation = (repository + 1).to_string();
        let expected = json!({
            "subject": "app 5", "installation": installation, "repository_ids": [repository], "permissions": {"issues": "write"},
        });
        assert_eq!(token_of(server, session), expected);
    }
}

#[test]
fn another_repositorys_event_does_not_reach_the_session() {
    let server = &WITH_BOT.get().server;
    deliver(server, "direct", "taken", 30).expect(200);

    deliver(server, "direct", "taken", 40).expect_error(403, "forbidden", "belongs to the repository 30");
    let queued = accepted(deliver(server, "queued", "taken", 40));
    hearth_harness::eventually(|| server.invocation(&queued)["state"].take(), |state| state == "failed");

    assert_eq!(NamedProbe::new(server, "bot").in_session("taken", "calls.count('POST /event')"), 1);
}

#[test]
fn a_session_that_no_event_has_made_never_gets_a_token() {
    let server = &WITH_BOT.get().server;
    token_of(server, "early");
    deliver(server, "direct", "early", 50).expect(200);
    assert_unavailable(&token_of(server, "early"), "only a session that a delivery");
}

#[test]
fn a_session_keeps_its_repository_through_a_suspend_and_an_upgrade() {
    let server = &WITH_BOT.get().server;
    deliver(server, "direct", "lasting", 60).expect(200);
    let bot = NamedProbe::deployed(server, "bot", BOT);
    for action in ["suspend", "upgrade"] {
        server.act(&bot.session("lasting"), action);
        assert_eq!(token_of(server, "lasting")["repository_ids"], json!([60]));
    }
}

#[test]
fn a_function_without_sessions_from_github_cannot_take_its_installation_from_them() {
    let server = &WITH_BOT.get().server;
    NamedProbe::new(server, "unhooked").deploy(&BOT.replace("'github'", "'stripe'")).failure(1, "needs a [[webhook]]");
}
