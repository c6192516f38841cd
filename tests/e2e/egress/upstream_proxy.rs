//! A gateway that reaches the internet through another proxy.

use hearth_harness::{Internet, Shared};
use serde_json::json;

use crate::outside::{SECRET, bearer, curl, set_secret};
use crate::*;

/// The proxy's user and password, `me:p@ss`, as basic authentication encodes them.
const PROXY_ACCOUNT: &str = "bWU6cEBzcw==";

/// The upstreams after a sandbox has made four calls, and a function has called itself. The upstream `proxy` also
/// answers for every host behind it.
static CALLED: Shared<Internet> = Shared::new(|| {
    let mut server = unstarted();
    let mut internet = Internet::new(&server, &["proxy", "routed"]);
    let proxy_url = format!("http://me:p%40ss@127.0.0.1:{}", internet["proxy"].port);
    internet.settings = format!("upstream_proxy = '{proxy_url}'\nupstream_proxy_resolves = true");
    set_secret(internet.connect(&mut server), "key", SECRET);

    let sandbox = server.create_temporary(json!({"credentials": [bearer("api")]}));
    for url in ["https://api", "https://far", "http://far", "https://routed"] {
        assert_eq!(curl(&server, &sandbox, &format!("{url}.mock.test/a")), "from upstream");
    }

    // The test of what the proxy saw also shows that this call did not go there.
    server.deploy("pool.warm = 0\npermissions.invoke = ['self']").success();
    assert_eq!(server.eval(&crate::workflows::inside("GET /fn/probe", &[], ""))["status"], 200);
    internet
});

#[test]
fn a_proxy_that_resolves_is_given_each_name_without_a_route() {
    let expected = ["CONNECT api.mock.test:443", "CONNECT far.mock.test:443", "GET http://far.mock.test/a"];
    assert_eq!(CALLED.get()["proxy"].saw(PROXY_ACCOUNT), expected);
}

#[test]
fn a_secret_passes_the_proxy_only_inside_a_tunnel() {
    assert_eq!(CALLED.get()["proxy"].saw(SECRET), ["GET /a"]);
}
