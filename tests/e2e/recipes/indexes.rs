//! The default org's builds use the package indexes of the server's machine, and never hold their tokens.

use hearth_harness::{Internet, Seen};

use super::*;
use crate::outside::SECRET;

const NPMRC: &str = "@team:registry=https://npm.mock.test/team/\n//npm.mock.test/team/:_authToken=${TOKEN}\n";

/// A step that prints its variables and npm's settings, and fetches each index that they name.
const FETCH: &str = "env; cat $npm_config_userconfig; \
    for url in $PIP_INDEX_URL $(cut -sd= -f2 $npm_config_userconfig | grep mock); do curl -fsS $url; done";

/// What was seen as the default org, and then another, built a recipe with the step `FETCH`.
struct Fetches {
    build: Output,
    request_to_pip: Seen,
    requests_to_npm: Vec<Seen>,
    /// The variables and temporary files of a sandbox of the template.
    leftovers: String,
    other_orgs_build: Output,
}

static FETCHES: Shared<Fetches> = Shared::new(|| {
    let mut server = unstarted();
    let internet = Internet::new(&server, &["pip", "npm"]);
    let npmrc = server.root.path().join("npmrc");
    fs::write(&npmrc, NPMRC).unwrap();
    server.set_variable("PIP_INDEX_URL", "https://me:p%40ssword@pip.mock.test/simple");
    server.set_variable("npm_config_userconfig", npmrc).set_variable("TOKEN", SECRET);
    internet.connect(&mut server);

    let build = server.build("fetcher", &format!("from = 'base'\nsteps = [{FETCH:?}]"));
    assert_eq!(build.code, 0, "{build:?}");
    let request_to_pip = internet["pip"].last();
    let leftovers = run_in_template(&server, "fetcher", "env; ls -A /tmp");

    let key = server.cli(&["org", "create", "acme"]).success();
    let other_orgs_build = cli_with_key(&server, &key, &["template", "build", "fetcher.toml"]);
    Fetches { build, request_to_pip, requests_to_npm: internet["npm"].seen(), leftovers, other_orgs_build }
});

#[test]
fn a_build_learns_the_indexes_without_their_tokens() {
    let printed = &FETCHES.get().build.stderr;
    assert_contains(printed, "PIP_INDEX_URL=https://pip.mock.test/simple");
    assert!(!printed.contains(SECRET) && !printed.contains("ssword"), "{printed}");
}

#[test]
fn the_gateway_adds_each_indexs_token() {
    let fetches = FETCHES.get();
    assert_eq!(fetches.request_to_pip.headers["authorization"], "Basic bWU6cEBzc3dvcmQ=");
    assert_eq!(fetches.requests_to_npm[0].headers["authorization"], format!("Bearer {SECRET}"));
}

#[test]
fn a_template_keeps_no_trace_of_the_indexes() {
    let leftovers = &FETCHES.get().leftovers;
    assert!(!leftovers.contains("mock.test"), "{leftovers}");
}

#[test]
fn another_orgs_build_does_not_get_the_indexes() {
    let fetches = FETCHES.get();
    let build = &fetches.other_orgs_build;
    assert!(build.code == 0 && !build.stderr.contains("https://pip.mock"), "{build:?}");
    assert_eq!(fetches.requests_to_npm.len(), 1, "only the default org's build should have reached npm");
}
