//! A credential's `limit`.

use super::*;

const THREE_CALLS: &str = r#"sh('curl -s -o /dev/null -w "%{http_code} " https://plain.mock.test/[1-3]')"#;

fn limited_to(limit: &str) -> Value {
    json!({"credentials": [{"host": "limited.mock.test", "path_prefix": "/paid", "secret": "key", "limit": limit}]})
}

#[test]
fn a_request_over_the_limit_gets_429_and_is_not_sent() {
    let Minting { server, internet, .. } = &*SHARED.get();
    let sandbox = server.create_temporary(limited_to("2/h"));
    curl(server, &sandbox, "'https://limited.mock.test/paid/over/[1-2]'");

    let refusal = curl(server, &sandbox, "--http1.1 -i https://limited.mock.test/paid/over/3");

    for words in ["HTTP/1.1 429", "Hearth-Error: overloaded", "Retry-After: 3", "`limit`"] {
        assert_contains(&refusal, words);
    }
    assert_eq!(internet["limited"].saw("/paid/over/").len(), 2);
}

#[test]
fn a_request_that_gets_no_credential_does_not_count() {
    let Minting { server, .. } = &*SHARED.get();
    let sandbox = server.create_temporary(limited_to("1/h"));
    assert_eq!(curl(server, &sandbox, "'https://limited.mock.test/{free,paid,free}'"), "from upstream".repeat(3));
}

#[test]
fn a_suspend_does_not_reset_the_count() {
    let Minting { server, .. } = &*SHARED.get();
    let sandbox = server.create_temporary(limited_to("1/h"));
    curl(server, &sandbox, "https://limited.mock.test/paid");
    server.act(&sandbox, "suspend");
    assert_eq!(curl_json(server, &sandbox, "https://limited.mock.test/paid")["code"], "overloaded");
}

#[test]
fn the_pool_has_one_count_and_each_session_its_own() {
    let Minting { server, .. } = &*SHARED.get();
    let settings = "isolation = 'request'\npool.warm = 0\ncredential = [{ host = 'plain.mock.test', secret = 'key', limit = '4/h' }]";
    let probe = NamedProbe::deployed(server, "limited", settings);

    assert_eq!([(); 2].map(|()| probe.eval(THREE_CALLS)), ["200 200 200 ", "200 429 429 "]);
    assert_eq!(["a", "b"].map(|session| probe.in_session(session, THREE_CALLS)), ["200 200 200 "; 2]);
}
