//! What a copy of a base snapshot shares with the other copies, and what it must not share.

use std::collections::HashSet;
use std::fs;
use std::ops::Range;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use hearth_harness::{Shared, eventually};
use serde_json::json;

use crate::*;

const COPY_COUNT: usize = 20;

/// The expression with which a copy describes itself.
const DESCRIBE: &str = "dict(time=arrived, birth=BIRTH, urandom=open('/dev/urandom', 'rb', 0).read(16).hex(), \
                        random=random.random(), calls=calls, id=open('/run/hearth/sandbox-id').read().strip())";

/// One call, which a new copy of the probe answered.
struct Call {
    /// The value of [`DESCRIBE`].
    copy: Value,
    /// The sandbox that the server says it used.
    sandbox: String,
    /// The host's time during the call, with a second's margin on each side.
    host_time: Range<f64>,
}

/// A server, and the calls that were made to its probe.
static SERVER: Shared<(Server, Vec<Call>)> = Shared::new(|| {
    let server = with_probe(&format!("{UNUSED}after_restore = '/reseed'\nwarmup = ['/a', '/b?c']"));
    server.await_warm("probe", 2);
    // The first two copies age in the pool, and the snapshot of the others ages on disk.
    std::thread::sleep(Duration::from_secs(4));

    let calls = (0..COPY_COUNT).map(|_| call_new_copy(&server)).collect();
    (server, calls)
});

fn call_new_copy(server: &Server) -> Call {
    let now = || UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let before = now();
    let reply = server.try_eval(DESCRIBE).expect(200);
    Call { copy: reply.json(), sandbox: reply.header("hearth-sandbox").into(), host_time: before - 1.0..now() + 1.0 }
}

/// Returns how many different values the copies have for a field of [`DESCRIBE`].
fn distinct(field: &str) -> usize {
    let (_, calls) = &*SERVER.get();
    calls.iter().map(|call| call.copy[field].to_string()).collect::<HashSet<_>>().len()
}

#[test]
fn all_copies_come_from_one_start_of_the_program() {
    let (server, _) = &*SERVER.get();
    assert_eq!(distinct("birth"), 1);
    assert_eq!(server.cli(&["logs", "probe"]).success().matches("the probe is up").count(), 1);
}

#[test]
fn each_copy_has_the_hosts_time() {
    let (_, calls) = &*SERVER.get();
    for Call { copy, host_time, .. } in calls {
        assert!(host_time.contains(&copy["time"].as_f64().unwrap()), "{copy} at {host_time:?}");
    }
}

#[test]
fn each_copy_has_its_own_randomness() {
    assert_eq!(distinct("urandom"), COPY_COUNT);
    assert_eq!(distinct("random"), COPY_COUNT);
}

#[test]
fn each_copy_knows_its_own_id() {
    let (_, calls) = &*SERVER.get();
    for call in calls {
        assert_eq!(call.copy["id"], call.sandbox);
    }
    assert_eq!(distinct("id"), COPY_COUNT);
}

#[test]
fn each_copy_gets_after_restore_between_the_warmup_and_its_first_request() {
    let (_, calls) = &*SERVER.get();
    for call in calls {
        assert_eq!(call.copy["calls"], json!(["GET /a", "GET /b?c", "POST /reseed", "POST /eval"]));
    }
}

#[test]
fn running_copies_of_the_python_starter_draw_their_own_numbers() {
    let (server, _) = &*SERVER.get();
    server.cli(&["new", "python", "starter"]).success();
    let settings = server.root.path().join("starter/hearth.toml");
    fs::write(&settings, fs::read_to_string(&settings).unwrap() + UNUSED).unwrap();
    server.cli(&["deploy", "starter"]).success();
    assert_eq!(server.get("/v1/functions/starter").json()["snapshot"]["taken"], "after_start");

    let draw = || server.get("/fn/starter").expect(200).json()["lucky_number"].to_string();
    let numbers: HashSet<_> = (0..4).map(|_| draw()).collect();

    // Two numbers out of a million may be equal by chance.
    assert!(numbers.len() >= 3, "{numbers:?}");
}

#[test]
fn what_ran_before_the_snapshot_carries_on_in_a_copy() {
    let (server, _) = &*SERVER.get();
    let start = "echo early > /tmp/early; sleep 1000 & sleep 2000 & sleep 0.2; kill -STOP $!; exec python3 main.py";
    let function = NamedProbe::deployed(server, "early", &format!("{UNUSED}pool.warm = 0\ncommand = '{start}'"));

    let found = function.shell("cat /tmp/early; grep -h '(sleep)' /proc/[0-9]*/stat | cut -d' ' -f3 | sort");

    // One `sleep` still sleeps (S), and the other is still stopped (T).
    assert_eq!(found, "early\nS\nT\n");
}

#[test]
fn a_templates_damaged_base_snapshot_is_taken_again() {
    let mut server = started();
    server.allow_warning("until it is rebuilt");
    let start_of_new_sandbox = || {
        // A sandbox with other limits than the default does not come from the warm pool.
        let sandbox = server.create_temporary(json!({"memory": "256MiB"}));
        server.show(&sandbox)["start"].take()
    };
    assert_eq!(start_of_new_sandbox(), "restore");

    let mut delete_image = Command::new("find");
    delete_image.arg(&server.data).args(["-name", "checkpoint.img", "-print", "-delete"]);
    assert_eq!(Output::of(&mut delete_image).success().lines().count(), 1);

    eventually(start_of_new_sandbox, |start| start == "restore");
}
