//! A server starts only with its master key, and that key can be rotated.

use hearth_harness::Internet;

use super::*;
use crate::outside::{SECRET, bearer, connected, curl};

/// A stopped server that has stored something of each kind that depends on the master key.
struct Stored {
    server: Server,
    internet: Internet,
    with_secret: Sandbox,
    /// This sandbox has a secret of its own, as E2B's API stores it.
    with_own_secret: Sandbox,
    invocation: String,
    callback_secret: String,
}

impl Stored {
    fn new() -> Self {
        let (mut server, internet) = connected(&["api"]);
        server.deploy("pool.warm = 0").success();
        server.in_session("a", "next(counter)");
        let with_secret = server.create(json!({"credentials": [bearer("api")]}));
        let rules = json!({"api.mock.test": [{"transform": {"headers": {"Authorization": "the sandbox's own"}}}]});
        crate::e2b::use_small_default(&server);
        let body = json!({"templateID": "base", "timeout": 600, "network": {"rules": rules}}).to_string();
        let created = server.send("POST /sandboxes", &[], body.as_bytes()).expect(201).json();
        let with_own_secret = Sandbox(created["sandboxID"].as_str().unwrap().into());
        let invocation = queue::accepted(server.send("POST /fn/probe/eval", &[queue::ASYNC], b"6 * 7"));
        server.answer(&invocation);
        let callback_secret = server.cli(&["callback-secret"]).success();
        server.stop();
        Self { server, internet, with_secret, with_own_secret, invocation, callback_secret }
    }

    /// Starts the server, and asserts that it reads all that was stored.
    fn assert_whole(&mut self) {
        let server = self.server.start();
        assert_eq!(server.in_session("a", "next(counter)"), 1);
        assert_eq!(server.answer(&self.invocation), 42);
        assert_eq!(server.cli(&["callback-secret"]).success(), self.callback_secret);
        for (sandbox, header) in
            [(&self.with_secret, &*format!("Bearer {SECRET}")), (&self.with_own_secret, "the sandbox's own")]
        {
            curl(server, sandbox, "https://api.mock.test");
            assert_eq!(self.internet["api"].last().headers["authorization"], header);
        }
    }

    fn key_file(&self) -> PathBuf {
        self.server.data.join("master-key")
    }
}

fn store_contents(server: &Server) -> Vec<blake3::Hash> {
    blobs(server).iter().map(|blob| blake3::hash(&fs::read(blob).unwrap())).collect()
}

#[test]
fn a_missing_or_wrong_key_is_refused_with_nothing_deleted() {
    let mut stored = Stored::new();
    let right_key = fs::read(stored.key_file()).unwrap();
    let contents = store_contents(&stored.server);

    fs::remove_file(stored.key_file()).unwrap();
    stored.server.cli(&["serve"]).failure(1, "restore the file");
    assert!(!stored.key_file().exists());
    fs::write(stored.key_file(), "ab".repeat(32)).unwrap();
    stored.server.cli(&["serve"]).failure(1, "is not the master key of this database");

    assert_eq!(store_contents(&stored.server), contents);
    fs::write(stored.key_file(), right_key).unwrap();
    stored.assert_whole();
}

#[test]
fn after_a_rotation_the_new_key_opens_everything_and_no_blob_has_changed() {
    let mut stored = Stored::new();
    let contents = store_contents(&stored.server);
    stored.server.cli(&["rotate-master-key"]).success();
    assert_eq!(store_contents(&stored.server), contents);
    stored.assert_whole();
}

#[test]
fn a_rotation_keeps_the_old_key_for_earlier_copies_of_the_database() {
    let mut server = started();
    let old_key = fs::read(server.stop().data.join("master-key")).unwrap();

    server.cli(&["rotate-master-key"]).success();

    let mut paths = fs::read_dir(&server.data).unwrap().map(|entry| entry.unwrap().path());
    let kept = paths.find(|path| path.to_str().unwrap().contains("master-key.old-")).unwrap();
    assert_eq!(fs::read(kept).unwrap(), old_key);
}

#[test]
fn after_a_rotation_to_a_given_key_only_that_one_is_accepted() {
    let mut server = started();
    fs::write(server.stop().root.path().join("new-key"), "ab".repeat(32)).unwrap();

    server.cli(&["rotate-master-key", "--to", "new-key"]).success();

    server.cli(&["serve"]).failure(1, "is not the master key");
    server.set_variable("HEARTH_MASTER_KEY_FILE", "new-key").start();
}

#[test]
fn a_rotation_to_a_given_key_can_be_repeated() {
    let mut server = started();
    fs::write(server.stop().root.path().join("new-key"), "ab".repeat(32)).unwrap();
    server.cli(&["rotate-master-key", "--to", "new-key"]).success();
    assert_contains(&server.cli(&["rotate-master-key", "--to", "new-key"]).success(), "is now new-key");
}

#[test]
fn a_rotation_that_is_killed_at_any_step_can_be_finished() {
    let mut stored = Stored::new();
    for point in ["rotation-staged", "rotation-committed"] {
        let file = stored.server.arm(point, "crash");
        stored.server.cli(&["rotate-master-key"]);
        assert!(!file.exists(), "{point}");
    }
    stored.server.cli(&["serve"]).failure(1, "run `hearth rotate-master-key` again");
    stored.server.cli(&["rotate-master-key"]).success();
    stored.assert_whole();
}

#[test]
fn a_running_servers_key_is_not_rotated() {
    SERVER.get().cli(&["rotate-master-key"]).failure(1, "stop the server");
}
