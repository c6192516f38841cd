//! The end-to-end tests of `tests/run --quick`: one short test for each main feature.
//!
//! They need no program but `hearth` and runsc. Keep this module small, and put other tests in their feature's module.

use hearth_harness::{Internet, Shared};
use serde_json::json;

use crate::outside::{SECRET, bearer, connected, curl};
use crate::*;

/// A server with the probe, and the upstream `api.mock.test`.
static SERVER: Shared<(Server, Internet)> = Shared::new(|| {
    let (server, internet) = connected(&["api"]);
    server.deploy("pool.warm = 0").success();
    (server, internet)
});

#[test]
fn a_deploy_replaces_the_version_that_serves() {
    let (server, _) = &*SERVER.get();
    let deploy = |settings| server.deploy_files(settings, &[("main.py", PROBE)]).success();
    deploy("pool.warm = 0\nenv.COLOUR = 'red'");
    deploy("pool.warm = 0\nenv.COLOUR = 'blue'");

    let reply = server.send("POST /fn/app/eval", &[], b"os.environ['COLOUR']").expect(200);

    assert_eq!(reply.header("hearth-version"), "2");
    assert_eq!(reply.json(), "blue");
}

#[test]
fn a_function_gets_the_request_as_it_was_sent() {
    let (server, _) = &*SERVER.get();

    let received = server.send("PUT /fn/probe/a?b=c", &[("X-Colour", "red")], b"hello").expect(200).json();

    assert_eq!(received["method"], "PUT");
    assert_eq!(received["target"], "/a?b=c");
    assert_eq!(received["headers"]["x-colour"], json!(["red"]));
    assert_eq!(received["body"], "hello");
}

#[test]
fn a_call_is_served_by_a_warm_sandbox_from_the_pool() {
    let (server, _) = &*SERVER.get();
    let folder = server.folder("pooled", &[("main.py", PROBE), ("hearth.toml", "pool.warm = 1")]);
    server.deploy_folder(&folder).success();
    server.await_warm("pooled", 1);

    assert_eq!(server.get("/fn/pooled").expect(200).header("hearth-start"), "warm");
}

#[test]
fn a_session_keeps_its_memory_across_a_suspend() {
    let (server, _) = &*SERVER.get();
    assert_eq!(server.in_session("ann", "next(counter)"), 0);
    server.act(&server.session("ann"), "suspend");

    let reply = server.try_in_session("ann", "next(counter)").expect(200);

    assert_eq!(reply.header("hearth-start"), "wake");
    assert_eq!(reply.json(), 1);
}

#[test]
fn the_gateway_injects_a_secret_that_the_sandbox_never_sees() {
    let (server, internet) = &*SERVER.get();
    let sandbox = server.create(json!({"credentials": [bearer("api")]}));

    // The upstream answers with the `Authorization` header that it received.
    let reflected = curl(server, &sandbox, "https://api.mock.test/reflect/body");

    assert_eq!(internet["api"].last().headers["authorization"], format!("Bearer {SECRET}"));
    assert!(reflected.starts_with("Bearer hearth-"), "{reflected}");
}

#[test]
fn a_queued_call_stores_its_response() {
    let (server, _) = &*SERVER.get();

    let invocation = server.enqueue("6 * 7", &[]);

    assert_eq!(server.answer(&invocation), 42);
}
