//! Refresh tokens: one for each end user, each used only once, whatever fails.

use std::fs;

use super::*;

#[test]
fn each_session_uses_its_own_users_grant() {
    let Minting { server, providers, .. } = &*SHARED.get();
    let settings = "pool.warm = 0\n[[credential]]\nhost = 'api.mock.test'\nsecret = 'client'
        oauth2 = { token_url = 'https://auth.mock.test/token', client_id = 'app', refresh_token = 'drive-{session}' }";
    let probe = NamedProbe::deployed(server, "drive", settings);
    for user in ["ann", "bob"] {
        providers.grant(server, user, "app");
        assert_eq!(curl_in_session(&probe, user, API)["subject"], user);
    }
    assert_unavailable(&curl_in_session(&probe, "eve", API), "there is no secret \"drive-eve\"");
}

#[test]
fn a_revoked_grant_gives_the_providers_reason_until_a_new_one_is_set() {
    let Minting { server, providers, .. } = &*SHARED.get();
    providers.grant(server, "revoked", "app");
    let sandbox = server.create_temporary(with_grant_of("revoked", "app"));
    providers.ask("revoke?owner=revoked");
    assert_unavailable(&curl_json(server, &sandbox, API), "invalid_grant: grant request is invalid");

    providers.grant(server, "revoked", "app");

    assert_eq!(curl_json(server, &sandbox, API)["subject"], "revoked");
}

#[test]
fn rules_with_different_scopes_share_one_chain_of_refresh_tokens() {
    let Minting { server, providers, .. } = &*SHARED.get();
    providers.grant(server, "shared", "app");
    let sandboxes = [json!([]), json!(["read"]), json!(["read", "offline_access"])].map(|scopes| {
        server.create_temporary(with_oauth(
            json!({"client_id": "app", "refresh_token": "drive-shared", "scopes": scopes}),
        ))
    });

    hearth_harness::at_once(sandboxes.len(), |index| curl_json(server, &sandboxes[index], API));

    assert_eq!(providers.requests("shared"), ["issued"; 3]);
}

#[test]
fn a_refresh_token_whose_answer_was_lost_is_not_sent_again() {
    let Minting { server, providers, .. } = &*SHARED.get();
    providers.grant(server, "lost", "app");
    providers.ask("lose-answer?owner=lost");
    let first = server.create_temporary(with_grant_of("lost", "app"));
    // With other scopes, this sandbox is not held back by the pause that follows the first one's failure.
    let oauth2 = json!({"client_id": "app", "refresh_token": "drive-lost", "scopes": ["read"]});
    let second = server.create_temporary(with_oauth(oauth2));

    assert_eq!(curl_json(server, &first, API)["code"], "credential_unavailable");

    assert_unavailable(&curl_json(server, &second, API), "may be used up");
    assert_eq!(providers.requests("lost"), ["issued"]);
}

#[test]
fn a_refresh_token_that_never_reached_its_provider_is_sent_again() {
    let Minting { server, providers, .. } = &*SHARED.get();
    providers.grant(server, "unsent", "app");
    let oauth2 =
        json!({"token_url": "https://untrusted.mock.test/", "client_id": "app", "refresh_token": "drive-unsent"});
    let misdirected = server.create_temporary(with_oauth(oauth2));
    assert_unavailable(&curl_json(server, &misdirected, API), "could not be reached");

    let sandbox = server.create_temporary(with_grant_of("unsent", "app"));

    assert_eq!(curl_json(server, &sandbox, API)["subject"], "unsent");
}

#[test]
fn a_changed_client_secret_drops_the_stored_access_token() {
    let Minting { server, providers, .. } = &*SHARED.get();
    providers.grant(server, "changed", "app");
    set_secret(server, "changing", CLIENT_SECRET);
    let mut settings = with_grant_of("changed", "app");
    settings["credentials"][0]["secret"] = "changing".into();
    let sandbox = server.create_temporary(settings);
    assert_eq!(curl_json(server, &sandbox, API)["subject"], "changed");

    set_secret(server, "changing", "a wrong secret");

    assert_unavailable(&curl_json(server, &sandbox, API), "invalid_client");
}

#[test]
fn a_commit_that_fails_is_repeated() {
    let Minting { server, providers, .. } = &Minting::start();
    providers.grant(server, "ann", "app");
    let sandbox = server.create_temporary(with_grant_of("ann", "app"));
    let point = server.arm("refresh-answered", "fail");

    assert_eq!(curl_json(server, &sandbox, API)["subject"], "ann");
    assert!(!point.exists());
    assert_eq!(providers.requests("ann"), ["issued"]);
}

/// What became of a grant whose second refresh was cut short by killing the server.
struct Crash {
    /// The answer to the first call after the restart.
    answer: Value,
    /// The answer after the secret was then set to its first value again, if the first answer was an error.
    answer_after_setting_again: Option<Value>,
    /// How each request to the provider ended, up to the first answer.
    requests: Vec<String>,
}

/// The outcomes at each step of a refresh, and last that of a provider that does not rotate its refresh tokens.
static CRASHES: Shared<[Crash; 5]> = Shared::new(|| {
    let mut minting = Minting::start();
    let steps = [("read", "app"), ("begun", "app"), ("answered", "app"), ("committed", "app"), ("answered", "steady")];
    steps.map(|(step, client)| crash_at(&mut minting, step, client))
});

fn crash_at(Minting { server, providers, .. }: &mut Minting, step: &str, client: &str) -> Crash {
    let user = format!("{step}-{client}");
    let first_token = providers.grant(server, &user, client);
    let sandbox = server.create(with_grant_of(&user, client));
    curl_json(server, &sandbox, API);

    providers.reject_tokens_of(&user);
    let point = server.arm(&format!("refresh-{step}"), "wait");
    server.exec(&sandbox, json!({"command": ["curl", API], "background": true}));
    await_arrival(&point);
    server.crash();
    fs::remove_file(point).unwrap();
    server.start();

    let answer = curl_json(server, &sandbox, API);
    let requests = providers.requests(&user);
    let answer_after_setting_again = answer["code"].is_string().then(|| {
        set_secret(server, &format!("drive-{user}"), &first_token);
        curl_json(server, &sandbox, API)
    });
    server.delete(&sandbox);
    Crash { answer, answer_after_setting_again, requests }
}

#[test]
fn no_crash_uses_a_refresh_token_twice() {
    for Crash { requests, .. } in CRASHES.get().iter() {
        assert!(requests.iter().all(|outcome| outcome == "issued"), "{requests:?}");
    }
}

#[test]
fn a_crash_before_a_refresh_has_begun_loses_nothing() {
    let [before, ..] = &*CRASHES.get();
    assert_eq!(before.answer["subject"], "read-app");
}

#[test]
fn a_crash_after_the_commit_keeps_both_new_tokens() {
    let [_, _, _, committed, _] = &*CRASHES.get();
    assert_eq!(committed.answer["subject"], "committed-app");
    assert_eq!(committed.requests.len(), 2);
}

#[test]
fn a_refresh_token_that_may_have_been_used_is_not_sent_again() {
    let [_, begun, answered, ..] = &*CRASHES.get();
    assert_unavailable(&begun.answer, "may be used up");
    assert_unavailable(&answered.answer, "may be used up");
}

#[test]
fn setting_the_secret_again_tries_the_newest_refresh_token() {
    let [_, begun, ..] = &*CRASHES.get();
    assert_eq!(begun.answer_after_setting_again.as_ref().unwrap()["subject"], "begun-app");
}

#[test]
fn a_refresh_token_that_does_not_rotate_outlasts_a_crash() {
    let [.., steady] = &*CRASHES.get();
    assert_eq!(steady.answer["subject"], "answered-steady");
}
