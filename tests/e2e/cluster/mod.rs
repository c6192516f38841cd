//! Several hosts on loopback, with one PostgreSQL database and one S3 store.

mod chart;
mod migration;
pub mod network;
mod trial;

use std::fs;
use std::process::Command;

use aws_lc_rs::hmac;
use hearth_harness::{Cluster, Internet, S3Server, at_once, eventually};
use serde_json::json;

use crate::outside::{SECRET, bearer, curl, set_secret};
use crate::queue::accepted;
use crate::websockets::{UPGRADE, take};
use crate::*;

const WEBHOOK: &str = "[[webhook]]\nscheme = 'github'\nsecret = 'hook'\npath = '/eval'\nsession = 'header:x-thread'\n";

fn cluster<const N: usize>() -> Cluster<N> {
    Cluster::unstarted(unstarted(), S3Server::started())
}

/// Returns once every host serves the new version.
fn deploy_everywhere(hosts: &[Server], settings: &str) {
    hosts[0].deploy(settings).success();
    let version = hosts[0].get("/v1/functions/probe").json()["version"].take();
    for host in hosts {
        eventually(|| host.get("/v1/functions/probe").json(), |shown| shown["version"] == version);
    }
}

/// The probe evaluates it, in the session `thread` unless that is empty.
fn delivery(id: &str, thread: &str, expression: &str) -> Vec<(&'static str, String)> {
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes()), expression.as_bytes());
    let signature = format!("sha256={}", hex::encode(signature));
    let headers = [("X-GitHub-Delivery", id.into()), ("X-Hub-Signature-256", signature), ("X-Thread", thread.into())];
    headers.into_iter().filter(|(_, value)| !value.is_empty()).collect()
}

fn deliver(address: &str, id: &str, thread: &str, expression: &str) -> Reply {
    let headers = delivery(id, thread, expression);
    let headers: Vec<_> = headers.iter().map(|(name, value)| (*name, &**value)).collect();
    Wire::connect(address).exchange("POST /hooks/probe", &headers, expression.as_bytes())
}

#[test]
fn any_host_takes_any_request_for_a_session_and_a_drain_moves_it() {
    let cluster = cluster::<2>().start();
    let [near, far] = &cluster.hosts;
    assert_eq!(near.key, far.key);
    deploy_everywhere(&cluster.hosts, "pool.warm = 0");

    // Both hosts make it at once, and one gives way.
    let mut counts = at_once(6, |number| cluster.hosts[number % 2].in_session("both", "next(counter)").as_u64());
    counts.sort();
    assert_eq!(counts, [0, 1, 2, 3, 4, 5].map(Some));

    let birth = far.in_session("a", "BIRTH");
    let forged = r#"{"address": "203.0.113.9", "is_admitted": true}"#;
    let session = ("Hearth-Session", "a");
    let reply = near.send("PUT /fn/probe/a%2Fb/../c?d", &[session, ("Hearth-Origin", forged)], b"body").expect(200);
    let seen = reply.json();
    let own = ["hearth-node", "hearth-start"].map(|name| reply.all(name));
    assert_eq!(json!(own), json!([[far.node()], ["reuse"]]));
    assert_eq!([&seen["target"], &seen["body"]], ["/a%2Fb/../c?d", "body"]);
    let told =
        ["x-forwarded-for", "x-forwarded-proto", "hearth-origin", "x-api-key"].map(|name| &seen["headers"][name]);
    assert_eq!(json!(told), json!([["127.0.0.1"], ["http"], null, null]));
    let keyless = near.wire().exchange("GET /fn/probe", &[session, ("Hearth-Origin", forged)], b"");
    keyless.expect_error(401, "unauthorized", "needs a key");
    let large = Vec::from_iter((0..5 << 20).map(|at: u32| (at % 251) as u8));
    assert!(near.send("POST /fn/probe/mirror", &[session], &large).expect(200).body == large);
    assert_eq!(near.send("HEAD /fn/probe", &[session], b"").expect(200).header("hearth-node"), far.node());

    let echo = format!(r"{STREAM}; write(b'4\r\n%s\r\n' % read(6)[3:].ljust(4)); time.sleep(600)");
    let mut stream = near.script("POST", &[session, ("Transfer-Encoding", "chunked")], &echo);
    stream.write(b"3\r\nabc\r\n").head().expect(200);
    assert_eq!(stream.chunk().unwrap(), b"abc ");
    drop(stream);
    let accept =
        r"write(b'HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n'); write(read(1 << 20))";
    let mut socket = near.script("GET", &[UPGRADE[0], UPGRADE[1], session], accept);
    socket.head().expect(101);
    assert!(take(socket.write(&large[..1 << 20]), 1 << 20) == large[..1 << 20]);
    drop(socket);

    // The command line comes in by the control socket, with no key.
    let sandbox = near.session("a");
    let child = far.create(json!({}));
    assert_eq!(near.cli(&["sandbox", "exec", "probe/a", "--", "echo", "hi"]).success(), "hi\n");
    near.fork(&sandbox, json!({"session": "b"}));
    near.try_act(&near.session("both"), "fork", json!({"session": "b"})).expect_error(409, "conflict", "exists");
    assert_eq!([near.in_session("b", "BIRTH"), near.show(&child)["node"].take()], [birth.clone(), far.node().into()]);
    let stranger = near.cli(&["org", "create", "acme"]).success();
    let peek = near.wire().exchange(&format!("GET /v1/sandboxes/{}", child.0), &[("X-API-Key", stranger.trim())], b"");
    peek.expect_error(404, "not_found", "no sandbox");
    far.in_session("a", "print('from afar', flush=True)");
    eventually(|| near.cli(&["logs", "probe"]).success(), |lines| lines.contains("from afar"));

    // The listener for hosts wants a certificate.
    let listed = near.get(&format!("/v1/nodes/{}", far.node())).expect(200).json();
    let target = format!("https://{}/healthz", listed["address"].as_str().unwrap());
    let refused = Output::of(Command::new("curl").args(["-vk", "--noproxy", "*", &target]));
    assert!(refused.code != 0 && refused.stdout.is_empty() && refused.stderr.contains("Request CERT"), "{refused:?}");

    // A request in flight ends where it is, and a background command goes on at the new host.
    near.exec(
        &child,
        json!({"command": "while [ ! -e /tmp/go ]; do sleep 0.1; done; echo on >/tmp/went", "background": true}),
    );
    let mut slow = far.script("GET", &[session], &format!(r"{STREAM}; time.sleep(3); write(b'2\r\nok\r\n0\r\n\r\n')"));
    slow.head().expect(200);
    assert!(near.cli(&["node", "drain", &far.node()]).success().ends_with("is drained\n"));
    assert_eq!(slow.chunk().unwrap(), b"ok");
    near.await_state(&child, "running");
    assert_eq!(far.run(&child, "touch /tmp/go; while [ ! -s /tmp/went ]; do sleep 0.1; done; cat /tmp/went"), "on\n");
    let woken = far.try_in_session("a", "BIRTH").expect(200);
    assert_eq!(
        ["hearth-node", "hearth-start", "hearth-recovered"].map(|it| woken.header(it)),
        [&near.node(), "wake", ""]
    );
    assert_eq!(woken.json(), birth);
    for new_work in [far.try_eval("1"), far.try_in_session("new", "1"), far.api("POST /sandboxes", json!({}))] {
        assert_eq!((new_work.status / 100, new_work.header("hearth-node")), (2, &*near.node()));
    }
    far.get("/readyz").expect_error(503, "unavailable", "draining");
    far.cli(&["node", "drain", &near.node()]).failure(1, "no other host takes work");
    far.cli(&["node", "undrain", &far.node()]).success();
    eventually(|| far.get("/readyz").status, |&status| status == 200);

    far.cli(&["function", "rm", "probe"]).failure(1, "has 4 sessions");
    far.cli(&["function", "rm", "probe", "--force"]).success();
    far.delete(&child);
    eventually(|| near.metric("hearth_sandboxes"), |&count| count == 1.0);
    eventually(|| cluster.sql("SELECT COUNT(*) FROM objects WHERE id LIKE 'snap%'"), |count| count == "0");
}

#[test]
fn changes_reach_every_host_which_share_the_queue_and_each_others_room() {
    let mut cluster = cluster::<2>();
    let internet = Internet::new(&cluster.hosts[0], &["api"]);
    let config = internet.connect(&mut cluster.hosts[0]).root.path().join("server.toml");
    cluster.hosts[1].set_variable("HEARTH_CONFIG", config).start();
    cluster.await_all_up();
    let [one, other] = &cluster.hosts;

    ["key", "hook", "env"].into_iter().for_each(|name| set_secret(one, name, SECRET));
    let sandbox = other.create(json!({"credentials": [bearer("api")]}));
    let sent =
        || (curl(other, &sandbox, "https://api.mock.test"), internet["api"].last().headers["authorization"].clone());
    assert_eq!(sent().1, format!("Bearer {SECRET}"));
    set_secret(one, "key", "rotated-value");
    eventually(sent, |(_, header)| header == "Bearer rotated-value");
    one.cli(&["org", "set", "default", "--deny", "api.mock.test"]).success();
    eventually(sent, |(answer, _)| answer.contains("403"));

    let key = one.api("POST /keys", json!({})).expect(201).json();
    let status = |key: &str| other.wire().exchange("GET /v1/functions", &[("X-API-Key", key)], b"").status;
    assert_eq!(status(key["api_key"].as_str().unwrap()), 200);
    // Polling finds a change whose notice was never sent.
    cluster.sql(&format!(
        "SET session_replication_role = replica; DELETE FROM api_keys WHERE id = '{}';
         UPDATE revisions SET revision = revision + 1 WHERE topic = 'keys'",
        key["id"].as_str().unwrap()
    ));
    eventually(|| status(key["api_key"].as_str().unwrap()), |&status| status == 401);

    let settings = format!("pool = {{ warm = 0, max = 1, queue = 0 }}\nsecret_env.TOKEN = 'env'\n{WEBHOOK}");
    deploy_everywhere(&cluster.hosts, &settings);
    assert_eq!(other.try_eval("1").expect(200).header("hearth-start"), "restore");
    set_secret(one, "env", "new-value");
    eventually(|| other.eval("os.environ['TOKEN']"), |token| token == "new-value");

    let is_full = |host: &Server| {
        cluster.sql(&format!("SELECT report FROM nodes WHERE id = '{}'", host.node())).contains("probe")
    };
    eventually(
        || [one, other].map(|host| host.pool("probe")["busy"] == 0 && !is_full(host)),
        |free| *free == [true; 2],
    );
    let held = one.occupy();
    eventually(|| one.try_eval("1"), |reply| reply.status == 200 && reply.header("hearth-node") == other.node());
    let held = [held, other.occupy()];
    one.try_eval("1").expect_error(429, "overloaded", "queue is full");
    drop(held);

    other.in_session("thread", "1");
    let ids = [0, 1, 2, 3].map(|at| {
        accepted(deliver(&cluster.hosts[at % 2].address, &at.to_string(), "thread", &format!("next(counter) #{at}")))
    });
    assert_eq!(accepted(deliver(&other.address, "0", "thread", "next(counter) #0")), ids[0]);
    assert_eq!(ids.map(|id| one.answer(&id)), [0, 1, 2, 3]);

    deploy_everywhere(&cluster.hosts, "pool.warm = 0\n[[schedule]]\ncron = '* * * * * *'");
    let ticks = "FROM invocations WHERE trigger_kind = 'schedule' AND state = 'succeeded'";
    eventually(|| cluster.sql(&format!("SELECT COUNT(*) > 4 {ticks}")), |enough| enough == "t");
    let times = cluster.sql(&format!("SELECT convert_from(body, 'UTF8')::json #> '{{headers,hearth-scheduled-at}}' FROM messages WHERE invocation IN (SELECT id {ticks})"));
    assert_eq!(std::collections::HashSet::<&str>::from_iter(times.lines()).len(), times.lines().count(), "{times}");
    other.cli(&["function", "rollback", "probe"]).success();
    eventually(|| one.get("/v1/functions/probe").json(), |shown| shown["version"] == 1);

    let operator = cluster.sql("SELECT id FROM api_keys WHERE role = 'operator'");
    one.cli(&["key", "revoke", &operator]).success();
    let renewed = eventually(|| fs::read_to_string(other.data.join("api-key")).unwrap(), |key| key.trim() != other.key);
    assert_eq!([status(&other.key), status(renewed.trim())], [401, 200]);

    let mut outsider = other.sibling();
    let copy = outsider.set_variable("HEARTH_CLUSTER__LEASE", "3s").folder("copy", &[("node-id", &one.node())]);
    outsider.cli(&["serve", "--data-dir", copy.to_str().unwrap()]).failure(1, "this data dir is a copy");
    fs::write(outsider.root.path().join("other-key"), "77".repeat(32)).unwrap();
    outsider.set_variable("HEARTH_MASTER_KEY_FILE", "other-key").cli(&["serve"]).failure(1, "is not the cluster's");
    let astray = outsider.set_variable("HEARTH_STORE__URL", "s3://bucket/other").cli(&["serve", "--data-dir", "fresh"]);
    astray.failure(1, "keep their snapshots in s3://bucket/a prefix");
    fs::remove_file(outsider.data.join("control.sock")).unwrap();
}

#[test]
fn a_session_wakes_on_a_host_that_has_the_cpu_for_it() {
    let cluster = cluster::<3>();
    cluster.hosts[2].arm("feeble-cpu", "");
    let cluster = cluster.start();
    let [first, able, feeble] = &cluster.hosts;
    first.deploy("pool.warm = 0").success();
    let births = ["a", "b", "c"].map(|name| first.in_session(name, "BIRTH"));
    first.act(&first.session("a"), "suspend");
    assert_eq!(able.try_in_session("a", "1").expect(200).header("hearth-node"), first.node());
    first.cli(&["node", "drain", &first.node()]).success();
    assert_eq!(cluster.sql("SELECT DISTINCT owner FROM sandboxes"), able.node());

    // A host that has come by it, and cannot wake it, passes it on.
    let snapshot = able.show(&able.session("a"))["last_snapshot"]["id"].take();
    let child = Sandbox::of(&feeble.api("POST /sandboxes", json!({"snapshot": snapshot})).expect(201).json());
    assert_eq!(
        (feeble.run(&child, "echo up"), feeble.show(&child)["node"].take()),
        ("up\n".into(), able.node().into())
    );
    assert_eq!(["a", "b", "c"].map(|name| feeble.in_session(name, "BIRTH")), births);
}
