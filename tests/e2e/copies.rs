//! What a copy of a base snapshot shares with the others, and what it must not.

use std::collections::HashSet;
use std::process::Command;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hearth_harness::eventually;
use serde_json::{Value, json};

use crate::*;

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

fn distinct(copies: &[Value], field: usize) -> usize {
    copies.iter().map(|copy| copy[field].to_string()).collect::<HashSet<_>>().len()
}

#[test]
fn copies_of_one_process_have_the_hosts_time_and_their_own_randomness() {
    let server = with_probe(&format!("{UNUSED}after_restore = '/reseed'\nwarmup = ['/a', '/b?c']"));
    server.await_warm("probe", 2);
    // The first two copies age in the pool, and the others' snapshot ages on disk.
    std::thread::sleep(Duration::from_secs(4));
    let look = "[arrived, BIRTH, open('/dev/urandom', 'rb', 0).read(16).hex(), random.random(), calls, open('/run/hearth/sandbox-id').read()]";
    let copies: Vec<Value> = (0..20)
        .map(|_| {
            let before = now();
            let reply = server.try_eval(look).expect(200);
            let copy = reply.json();
            assert!((before - 1.0..now() + 1.0).contains(&copy[0].as_f64().unwrap()), "{copy} at {before}");
            assert_eq!(copy[4], json!(["GET /a", "GET /b?c", "POST /reseed", "POST /eval"]));
            assert_eq!(copy[5].as_str().unwrap().trim(), reply.header("hearth-sandbox"));
            copy
        })
        .collect();
    assert_eq!([1, 2, 3, 5].map(|field| distinct(&copies, field)), [1, 20, 20, 20]);
    assert_eq!(server.cli(&["logs", "probe"]).success().matches("the probe is up").count(), 1);
}

#[test]
fn the_python_starter_is_copied_as_it_runs_and_draws_its_own_numbers() {
    let server = started();
    server.cli(&["new", "python", "starter"]).success();
    let settings = server.root.path().join("starter/hearth.toml");
    std::fs::write(&settings, std::fs::read_to_string(&settings).unwrap() + UNUSED).unwrap();
    server.cli(&["deploy", "starter"]).success();
    assert_eq!(server.get("/v1/functions/starter").json()["snapshot"]["taken"], "after_start");
    let drawn: HashSet<_> =
        (0..4).map(|_| server.get("/fn/starter").expect(200).json()["lucky_number"].to_string()).collect();
    // Two of a million may be equal by chance.
    assert!(drawn.len() >= 3, "{drawn:?}");
}

#[test]
fn programs_and_files_from_before_the_snapshot_carry_on_in_each_copy() {
    let start = "echo early > /tmp/early; sleep 1000 & sleep 2000 & sleep 0.2; kill -STOP $!; exec python3 main.py";
    let server = with_probe(&format!("{UNUSED}command = '{start}'"));
    let states = server.shell("cat /tmp/early; grep -h '(sleep)' /proc/[0-9]*/stat | cut -d' ' -f3 | sort");
    assert_eq!(states, "early\nS\nT\n");
}

#[test]
fn a_templates_damaged_base_snapshot_is_taken_again() {
    let mut server = started();
    let start_of_new_sandbox = |server: &Server| {
        // Other limits than the default keep it from coming out of the warm pool.
        let sandbox = server.create(json!({"memory": "256MiB"}));
        server.show(&sandbox)["start"].take()
    };
    assert_eq!(start_of_new_sandbox(&server), "restore");
    let mut find = Command::new("find");
    find.arg(&server.data).args(["-name", "checkpoint.img", "-print", "-delete"]);
    assert_eq!(Output::of(&mut find).success().lines().count(), 1);

    server.allow_warning("so it is taken again");
    eventually(|| start_of_new_sandbox(&server), |start| start == "restore");
}
