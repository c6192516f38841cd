//! Compares the rate of HTTPS requests that get a minted token with that of requests that get a fixed secret.

use hearth_harness::{Internet, Sandbox};
use serde_json::json;

use crate::egress::{MAX_CONNECTIONS, SECRET, install_client, measure_rate};
use crate::measure::Target::AtLeast;
use crate::measure::{Figure, check_ratio, medians_in_turns};
use crate::setup::unstarted_server;

const ROUNDS: usize = 15;

pub fn run() -> bool {
    let mut server = unstarted_server();
    let internet = Internet::new(&server, &["api", "auth"]);
    internet.connect(&mut server).api("PUT /secrets/key", json!({"value": SECRET})).expect(200);

    // The mock issues the token in its query, so the requests of both sandboxes arrive with the same header.
    let oauth2 = json!({"token_url": format!("https://auth.mock.test/token?{SECRET}"), "client_id": "app"});
    let [minted, fixed] = [oauth2, json!(null)].map(|oauth2| {
        let credential =
            json!({"host": "api.mock.test", "value": "Bearer {secret}", "secret": "key", "oauth2": oauth2});
        let sandbox = server.create(json!({"credentials": [credential]}));
        install_client(&server, &sandbox);
        sandbox
    });

    let mut is_met = true;
    for connections in [1, MAX_CONNECTIONS] {
        let rate_of = |sandbox: &Sandbox| {
            measure_rate(&internet, || drop(server.run(sandbox, &format!("/client {connections}"))))
        };
        let (with_token, with_secret) = medians_in_turns(ROUNDS, &minted, &fixed, rate_of);
        let title = format!("{connections} at a time");
        is_met &=
            check_ratio(&title, "a second", Figure("minted", with_token), Figure("fixed", with_secret), AtLeast(0.9));
    }
    assert_eq!(internet["auth"].seen().len(), 1, "the token was not reused");
    is_met
}
