//! Credentials whose tokens the server gets by itself, and a credential's `limit`.

mod aws;
mod github;
mod limits;
mod oauth;
mod refresh;

use hearth_harness::{Helper, Internet, Shared};
use serde_json::json;

use crate::outside::{SECRET, curl, set_secret};
use crate::*;

/// The value of the secret `client`.
pub const CLIENT_SECRET: &str = "the client's secret: +/%";
/// Answers with what the request's token allows.
const API: &str = "https://api.mock.test/api";

/// The token services of `providers.mjs`. Sandboxes reach them as both `auth.mock.test` and `api.mock.test`.
pub struct Providers(Helper);

impl Providers {
    /// Starts the services, and adds their routes to `internet`. `api` is the first label of the API's host.
    pub fn start(beside: &Server, internet: &mut Internet, api: &str) -> Self {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/e2e/minting/providers.mjs");
        let helper = Helper::start(beside, &["node", script], "listening on ");
        for name in ["auth", api] {
            internet.add_tls_in_front_of(name, &helper.address);
        }
        Self(helper)
    }

    /// Calls one of the script's `/test` routes.
    fn ask(&self, route: &str) -> Value {
        Wire::connect(&self.0.address).exchange(&format!("GET /test/{route}"), &[], b"").expect(200).json()["value"]
            .take()
    }

    /// Has a user grant access to a client, and stores the refresh token as the secret `drive-USER`. Returns that token.
    pub fn grant(&self, server: &Server, user: &str, client: &str) -> String {
        let token = self.ask(&format!("grant?owner={user}&client={client}"));
        set_secret(server, &format!("drive-{user}"), token.as_str().unwrap());
        token.as_str().unwrap().into()
    }

    /// Returns how each request for a token has ended. `owner` is a user, or else the scope of a client's own token.
    pub fn requests(&self, owner: &str) -> Vec<String> {
        serde_json::from_value(self.ask(&format!("requests?owner={}", owner.replace(' ', "+")))).unwrap()
    }

    /// Has the API answer 401 to each token of this owner that it has seen.
    pub fn reject_tokens_of(&self, owner: &str) {
        self.ask(&format!("reject?owner={owner}"));
    }
}

/// A server with the secrets `client` and `key`, and the services that it reaches.
struct Minting {
    server: Server,
    internet: Internet,
    providers: Providers,
}

impl Minting {
    fn start() -> Self {
        let mut server = unstarted();
        let mut internet = Internet::new(&server, &["plain", "limited", "untrusted"]);
        let providers = Providers::start(&server, &mut internet, "api");
        internet.connect(server.allow_warning("has failed for good"));
        set_secret(&server, "client", CLIENT_SECRET);
        set_secret(&server, "key", SECRET);
        Self { server, internet, providers }
    }
}

static SHARED: Shared<Minting> = Shared::new(Minting::start);

/// Returns a sandbox's settings with one credential for `api.mock.test`. `oauth2` has all but the token's URL.
pub fn with_oauth(mut oauth2: Value) -> Value {
    if oauth2["token_url"].is_null() {
        oauth2["token_url"] = "https://auth.mock.test/token".into();
    }
    json!({"credentials": [{"host": "api.mock.test", "secret": "client", "oauth2": oauth2}]})
}

/// Returns a sandbox's settings with a credential for the grant that [`Providers::grant`] has made for a user.
pub fn with_grant_of(user: &str, client: &str) -> Value {
    with_oauth(json!({"client_id": client, "refresh_token": format!("drive-{user}")}))
}

/// Runs curl in a sandbox, and parses what it prints. The gateway's own errors are JSON too.
#[track_caller]
fn curl_json(server: &Server, sandbox: &Sandbox, arguments: &str) -> Value {
    let output = curl(server, sandbox, arguments);
    serde_json::from_str(&output).unwrap_or_else(|_| panic!("{output}"))
}

/// Runs curl in one of a function's sessions, and parses what it prints.
#[track_caller]
fn curl_in_session(probe: &NamedProbe, session: &str, arguments: &str) -> Value {
    probe.in_session(session, &format!("json.loads(sh('curl -sS {arguments}'))"))
}

#[track_caller]
fn assert_unavailable(answer: &Value, words: &str) {
    assert_eq!(answer["code"], "credential_unavailable", "{answer}");
    assert_contains(answer["detail"].as_str().unwrap(), words);
}
