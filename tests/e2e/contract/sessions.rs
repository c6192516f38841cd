//! A session keeps its state whenever it is put to sleep.

use std::fs;

use hearth_harness::Shared;
use serde_json::json;

use super::SETTINGS;
use crate::*;

/// The default memory of a sandbox.
const MEMORY: u64 = 512 << 20;
/// The size of `filled`, a buffer that is full of 0xAA in the base snapshot, and that the session fills with zeros.
const FILLED_BYTES: usize = 16 << 20;

/// The life of one session. The replies after `first_call` are those of [`step`], numbered from 0.
struct History {
    /// The first call to the function, which was not for a session.
    first_call: Reply,
    runtime: Value,
    while_running: Reply,
    after_first_suspend: Reply,
    after_second_suspend: Reply,
    /// Before this step the session was suspended, and the server was restarted without its cache.
    after_restart: Reply,
    after_pause: Reply,
    /// How many bytes each suspend added to the store.
    stored_bytes: Vec<u64>,
}

static HISTORY: Shared<History> = Shared::new(|| {
    let mut server = started();
    let main = format!("filled = bytearray(b'\\xaa' * {FILLED_BYTES})\n{PROBE}");
    server.deploy_folder(&server.folder("probe", &[("main.py", &main), ("hearth.toml", SETTINGS)])).success();
    server.await_warm("probe", 1);
    let first_call = server.try_eval("all(filled)").expect(200);

    server.in_session("a", &format!("filled.__setitem__(slice(None), bytes({FILLED_BYTES}))"));
    let session = server.session("a");
    let runtime = server.show(&session)["runtime"].take();
    let while_running = step(&server, 0);

    let mut stored_bytes = Vec::new();
    let mut suspend = |server: &Server| {
        stored_bytes.push(server.act(&session, "suspend")["last_snapshot"]["stored_bytes"].as_u64().unwrap());
    };
    suspend(&server);
    let after_first_suspend = step(&server, 1);
    suspend(&server);
    let after_second_suspend = step(&server, 2);

    suspend(&server);
    fs::remove_dir_all(server.stop().data.join("cache")).unwrap();
    let after_restart = step(server.start(), 3);

    server.act(&session, "pause");
    History {
        first_call,
        runtime,
        while_running,
        after_first_suspend,
        after_second_suspend,
        after_restart,
        after_pause: step(&server, 4),
        stored_bytes,
    }
});

/// Has the session append `number` to a file without syncing it, and report its counter, that file and its zeros.
fn step(server: &Server, number: usize) -> Reply {
    let report = "[next(counter), open('notes').read(), filled.count(0)]";
    server.try_in_session("a", &format!("open('notes', 'a').write('{number}') and {report}")).expect(200)
}

/// Asserts that the session had all of its state in the step `number`, and how its sandbox was started for that step.
#[track_caller]
fn assert_kept_state(reply: &Reply, number: usize, start: &str) {
    assert_eq!(reply.json(), json!([number, &"01234"[..=number], FILLED_BYTES]));
    assert_eq!(reply.header("hearth-start"), start);
}

#[test]
fn a_call_takes_a_warm_sandbox() {
    assert_eq!(HISTORY.get().first_call.header("hearth-start"), "warm");
}

#[test]
fn a_sandbox_names_its_runtime() {
    assert_eq!(HISTORY.get().runtime, hearth_harness::runtime());
}

#[test]
fn a_session_keeps_its_state_between_calls() {
    assert_kept_state(&HISTORY.get().while_running, 0, "reuse");
}

#[test]
fn a_session_keeps_its_state_across_suspends() {
    let history = HISTORY.get();
    assert_kept_state(&history.after_first_suspend, 1, "wake");
    assert_kept_state(&history.after_second_suspend, 2, "wake");
}

#[test]
fn a_session_wakes_from_the_store_alone() {
    assert_kept_state(&HISTORY.get().after_restart, 3, "wake");
}

#[test]
fn a_session_keeps_its_state_across_a_pause() {
    assert_kept_state(&HISTORY.get().after_pause, 4, "resume");
}

#[test]
fn a_suspend_stores_a_small_part_of_the_memory() {
    for stored in &HISTORY.get().stored_bytes {
        println!("a suspend stored {stored} bytes, with {MEMORY} of memory");
        assert!(*stored < MEMORY / 50, "{stored}");
    }
}
