//! What keeps one org from starving another, and keys that may only invoke.

use std::ops::Deref;

use hearth_harness::{Shared, eventually};
use serde_json::json;

use crate::*;

/// Makes the server's helpers use this key from here on, and returns the key that they used before.
pub fn act_as(server: &mut Server, key: &str) -> String {
    let url = format!("http://{}", server.address);
    server.set_variable("HEARTH_URL", url).set_variable("HEARTH_API_KEY", key.trim());
    std::mem::replace(&mut server.key, key.trim().into())
}

/// Returns a [`Server`] that is never started, and whose requests and commands go to `server` with another key.
fn client_of(server: &Server, key: &str) -> Server {
    let mut client = server.sibling();
    client.address.clone_from(&server.address);
    act_as(&mut client, key);
    client
}

/// A new org on a running server. It has all the helpers of a [`Server`], and they use the org's key.
pub struct Org<'a> {
    name: &'a str,
    operator: &'a Server,
    client: Server,
}

impl<'a> Org<'a> {
    pub fn create(server: &'a Server, name: &'a str) -> Self {
        let key = server.cli(&["org", "create", name]).success();
        Self { name, operator: server, client: client_of(server, &key) }
    }

    /// Sends a request with a JSON body. `line` is the method and the whole target.
    pub fn call(&self, line: &str, body: Value) -> Reply {
        self.send(line, &[], body.to_string().as_bytes())
    }

    /// Has the operator run `hearth org set` with flags that are separated by spaces.
    pub fn set(&self, flags: &str) {
        let mut words = vec!["org", "set", self.name];
        words.extend(flags.split(' '));
        self.operator.cli(&words).success();
    }

    /// Returns the org's quotas and usage, as the org itself reads them.
    pub fn describe(&self) -> Value {
        self.get(&format!("/v1/orgs/{}", self.name)).expect(200).json()
    }
}

impl Deref for Org<'_> {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.client
    }
}

impl Drop for Org<'_> {
    /// Removes the org's probe, if it has one, so that a shared server need not keep its sandboxes.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.api("DELETE /functions/probe?force=true", Value::Null);
        }
    }
}

/// A server whose default org has no quotas, and has a probe with a webhook.
static SERVER: Shared<Server> =
    Shared::new(|| with_probe("pool.warm = 0\n[[webhook]]\nscheme = 'github'\nsecret = 'hook'\npath = '/events'"));

const SMALL: &str = "memory = '128MiB'\npool.warm = 0";

/// Starts a request that keeps a session busy until the connection is dropped.
fn keep_busy(org: &Org, session: &str) -> Wire {
    let mut wire = org.script("GET", &[("Hearth-Session", session)], &format!("{STREAM}; time.sleep(600)"));
    wire.head().expect(200);
    wire
}

#[test]
fn an_org_cannot_set_its_own_quotas() {
    let server = SERVER.get();
    let reply = Org::create(&server, "greedy").api("PATCH /orgs/greedy", json!({"quotas": {"sandboxes": 9}}));
    reply.expect_error(401, "unauthorized", "operator");
}

#[test]
fn a_function_that_is_larger_than_the_memory_quota_is_refused() {
    let server = SERVER.get();
    let org = Org::create(&server, "large");
    org.set("--memory 1GiB");
    org.deploy("memory = '1025MiB'").failure(1, "1025MiB can never fit");
}

#[test]
fn idle_sandboxes_take_turns_within_the_sandbox_quota() {
    let server = SERVER.get();
    let org = Org::create(&server, "idle");
    org.set("--sandboxes 2 --memory 1GiB");
    org.deploy("memory = '128MiB'\npool.warm = 4").success();
    eventually(
        || org.describe()["usage"].take(),
        |usage| usage["sandboxes"] == 2 && usage["memory_bytes"] == 256 << 20,
    );

    // Warm sandboxes are ended and idle sessions are suspended to make room. No session loses its count.
    for (session, count) in [("a", 0), ("b", 0), ("c", 0), ("a", 1), ("b", 1), ("c", 1)] {
        assert_eq!(org.in_session(session, "next(counter)"), count);
        assert!(org.pool("probe")["warm"].as_u64() <= Some(1));
    }
    assert!(!org.get("/v1/sandboxes?state=suspended").json()["items"][0].is_null());
}

#[test]
fn a_full_sandbox_quota_returns_429_to_its_org_alone() {
    let server = SERVER.get();
    let org = Org::create(&server, "busy");
    org.set("--sandboxes 2");
    org.deploy(SMALL).success();
    let _busy = ["a", "b"].map(|session| keep_busy(&org, session));

    org.try_in_session("c", "1").expect_error(429, "overloaded", "the org's quota of 2 live sandboxes");
    server.in_session("neighbour", "1");
}

#[test]
fn a_session_wakes_only_if_it_fits_the_memory_quota() {
    let server = SERVER.get();
    let org = Org::create(&server, "memory");
    org.set("--sandboxes 2");
    org.deploy(SMALL).success();
    org.in_session("c", "next(counter)");
    let _busy = ["a", "b"].map(|session| keep_busy(&org, session));

    // Three sandboxes need 384 MiB.
    org.set("--sandboxes none --memory 383MiB");
    org.try_in_session("c", "1").expect_error(429, "overloaded", "quota of 383MiB");
    org.set("--memory 384MiB");
    assert_eq!(org.in_session("c", "next(counter)"), 1);
}

#[test]
fn a_rate_limit_returns_429_to_its_org_alone() {
    let server = SERVER.get();
    let org = Org::create(&server, "fast");
    org.deploy(SMALL).success();
    org.set("--request-rate 1");
    assert_eq!(org.describe()["quotas"]["request_rate"], 1);

    let refusal = eventually(|| org.try_in_session("a", "1"), |reply| reply.status != 200);
    refusal.expect_error(429, "overloaded", "1 requests a second");
    for _ in 0..5 {
        server.eval("1");
    }
    eventually(|| org.try_in_session("a", "1").status, |&status| status == 200);
}

mod storage {
    use super::*;

    /// What was seen, in this order, as a session stored 8 MB and its org got a quota with room for 5 MB of that.
    struct Overdraft {
        growth: u64,
        /// The replies to a new session, a fork and a snapshot.
        new_objects: [Reply; 3],
        deploy: Output,
        count_of_existing_session: Value,
        suspend_of_existing_session: Reply,
    }

    static OVERDRAFT: Shared<Overdraft> = Shared::new(|| {
        let server = SERVER.get();
        let org = Org::create(&server, "hoarder");
        let stored_bytes = || org.describe()["usage"]["stored_bytes"].as_u64().unwrap();
        org.deploy(SMALL).success();
        org.in_session("a", "next(counter)");
        let session = org.session("a");
        let before = stored_bytes();

        // The first snapshot stores the noise. It is deleted once there is a second, which shares its packs.
        org.run(&session, "head -c 8000000 /dev/urandom > noise");
        for _ in 0..2 {
            org.in_session("a", "1");
            org.act(&session, "suspend");
        }
        let snapshots = || org.get(&format!("/v1/snapshots?sandbox={}", session.0)).json();
        eventually(snapshots, |list| list["items"][1].is_null());
        let growth = stored_bytes() - before;

        org.set(&format!("--storage {}KiB", (before + 5_000_000) >> 10));
        let overdraft = Overdraft {
            growth,
            new_objects: [
                org.try_in_session("new", "1"),
                org.try_act(&session, "fork", json!({})),
                org.try_act(&session, "snapshots", json!({})),
            ],
            deploy: org.deploy(""),
            count_of_existing_session: org.in_session("a", "next(counter)"),
            suspend_of_existing_session: org.try_act(&session, "suspend", Value::Null),
        };

        // Deleting the session gives the room back.
        org.delete(&session);
        eventually(|| org.try_in_session("new", "1").status, |&status| status == 200);
        overdraft
    });

    #[test]
    fn what_a_deleted_snapshots_child_still_needs_goes_on_counting() {
        let growth = OVERDRAFT.get().growth;
        assert!(growth > 7_000_000, "{growth}");
    }

    #[test]
    fn a_full_storage_quota_refuses_anything_new() {
        let overdraft = OVERDRAFT.get();
        for reply in &overdraft.new_objects {
            reply.expect_error(413, "too_large", "`storage` quota");
        }
        overdraft.deploy.failure(1, "`storage` quota");
    }

    #[test]
    fn a_full_storage_quota_spares_existing_sessions() {
        let overdraft = OVERDRAFT.get();
        assert_eq!(overdraft.count_of_existing_session, 1);
        overdraft.suspend_of_existing_session.clone().expect(200);
    }
}

/// Keys that may only invoke the functions that they name.
mod limited_keys {
    use super::*;

    fn with_key_for(server: &Server, functions: &str) -> Server {
        client_of(server, &server.cli(&["key", "create", "--function", functions]).success())
    }

    #[test]
    fn the_list_of_keys_shows_their_functions() {
        let server = SERVER.get();
        with_key_for(&server, "probe,listed");
        assert_contains(&server.cli(&["key", "list"]).success(), r#"["probe","listed"]"#);
    }

    #[test]
    fn such_a_key_can_invoke_its_function_in_every_way() {
        let server = SERVER.get();
        let limited = with_key_for(&server, "probe,later");
        assert_eq!(limited.eval("1"), 1);
        assert_eq!(limited.in_session("limited", "2"), 2);
        assert_eq!(limited.answer(&limited.enqueue("3", &[])), 3);
    }

    #[test]
    fn such_a_key_cannot_call_a_webhooks_path() {
        let server = SERVER.get();
        let reply = with_key_for(&server, "probe").send("POST /fn/probe/events", &[], b"");
        reply.expect_error(401, "unauthorized", "a webhook has this path");
    }

    #[test]
    fn such_a_key_can_do_nothing_else() {
        let server = SERVER.get();
        let limited = with_key_for(&server, "probe,later");
        for line in [
            "GET /fn/other",
            "GET /v1/functions",
            "POST /v1/keys",
            "POST /v1/sandboxes",
            "GET /v1/invocations",
            "GET /v1/stats",
        ] {
            limited.send(line, &[], b"").expect_error(401, "unauthorized", "may only invoke probe, later");
        }
        let as_e2b_key = limited.key.replace("hth_", "e2b_");
        server.wire().exchange("GET /sandboxes", &[("X-API-Key", &as_e2b_key)], b"").expect(401);
    }

    #[test]
    fn such_a_key_cannot_read_another_functions_invocation() {
        let server = SERVER.get();
        let id = with_key_for(&server, "probe").enqueue("1", &[]);
        let reply = with_key_for(&server, "later").get(&format!("/v1/invocations/{id}"));
        reply.expect_error(401, "unauthorized", "may only invoke later");
    }
}
