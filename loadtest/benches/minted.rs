//! Compares the rate of HTTPS requests that get a minted token with that of requests that get a fixed secret.

use hearth_harness::Internet;
use serde_json::{Value, json};

use crate::egress::{MAX_CONNECTIONS, SECRET, install_client, measure_rate};
use crate::measure::Target::AtLeast;
use crate::measure::{Figure, check_ratio, median_round};
use crate::setup::unstarted_server;

const ROUNDS: usize = 15;

pub fn run() -> bool {
    let mut server = unstarted_server();
    let internet = Internet::new(&server, &["api", "auth"]);
    internet.connect(&mut server).api("PUT /secrets/key", json!({"value": SECRET})).expect(200);

    // The mock issues the token in its query, so the requests under both rules arrive with the same header.
    let oauth2 = json!({"token_url": format!("https://auth.mock.test/token?{SECRET}"), "client_id": "app"});
    let [minted, fixed] = [oauth2, json!(null)].map(|oauth2| {
        let credential =
            json!({"host": "api.mock.test", "value": "Bearer {secret}", "secret": "key", "oauth2": oauth2});
        json!({"credentials": [credential]})
    });
    // One sandbox takes each rule in turn, because two sandboxes can differ by more than the rules do.
    let sandbox = server.create(fixed.clone());
    install_client(&server, &sandbox);

    let mut is_met = true;
    for connections in [1, MAX_CONNECTIONS] {
        let rate_of = |rules: &Value| {
            server.api(&format!("PATCH /sandboxes/{}", sandbox.0), rules.clone()).expect(200);
            measure_rate(&internet, || drop(server.run(&sandbox, &format!("/client {connections}"))))
        };
        let (with_token, with_secret) = median_round(ROUNDS, &minted, &fixed, rate_of);
        let title = format!("{connections} at a time");
        is_met &=
            check_ratio(&title, "a second", Figure("minted", with_token), Figure("fixed", with_secret), AtLeast(0.9));
    }
    assert_eq!(internet["auth"].seen().len(), 1, "the token was not reused");
    is_met
}
