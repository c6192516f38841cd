//! This build opens what earlier builds have stored.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::*;

/// Returns a server whose data dir is a copy of a fixture.
pub fn unstarted_on(fixture: &Path) -> Server {
    let server = unstarted();
    fs::create_dir(&server.data).unwrap();
    Output::of(Command::new("tar").arg("-xf").arg(fixture).current_dir(&server.data)).success();
    // The server deletes an invocation 7 days after it has succeeded, and the fixtures are older.
    server.sql("UPDATE invocations SET ended_at = 1000 * strftime('%s') WHERE state = 'succeeded'");
    server
}

/// The data dirs in `tests/fixtures`. Each test checks all of them.
mod old_data_dirs {
    use hearth_harness::Shared;

    use super::*;

    /// A running server on an old data dir, and what `hearth doctor` said before it started.
    struct Opened {
        server: Server,
        doctor: String,
    }

    static ALL: Shared<Vec<Opened>> = Shared::new(|| {
        let entries = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures")).unwrap();
        let paths = entries.map(|entry| entry.unwrap().path());
        let all: Vec<_> =
            paths.filter(|path| path.extension() == Some("gz".as_ref())).map(|path| open(&path)).collect();
        assert!(!all.is_empty());
        all
    });

    fn open(fixture: &Path) -> Opened {
        let mut server = unstarted_on(fixture);
        // A fixture leaves out its large Debian root, so the one that a first start stores stands in for it.
        server.allow_warning("missing from the store").start().stop();
        let base = "SELECT object FROM releases r JOIN template_tags t ON t.release_id = r.id WHERE template = 'base'";
        server.sql(&format!("UPDATE releases SET object = ({base}) WHERE parent IS NULL"));

        let doctor = server.cli(&["doctor"]).success();
        server.start();
        Opened { server, doctor }
    }

    /// Sends a request with the key that the fixture has in the file `key_file`.
    fn send_with_key(server: &Server, key_file: &str, line: &str, body: &[u8]) -> Reply {
        let key = fs::read_to_string(server.data.join(key_file)).unwrap();
        server.wire().exchange(line, &[("X-API-Key", key.trim())], body).expect(200)
    }

    #[test]
    fn doctor_reports_the_session_whose_memory_cannot_be_woken() {
        for Opened { doctor, .. } in ALL.get().iter() {
            assert_contains(doctor, "0 of 1 can be woken");
            assert_contains(doctor, "cannot be woken here");
        }
    }

    #[test]
    fn every_version_of_a_function_still_runs() {
        for Opened { server, .. } in ALL.get().iter() {
            let answer = send_with_key(server, "limited-key", "POST /fn/app/a", b"today");
            assert_eq!(answer.text(), "from the template, the-secret, today\n");
            let settings = server.get("/v1/functions/app").json()["settings"].take();
            assert_eq!(settings["webhooks"][0]["scheme"], "github");
            assert_eq!(settings["schedules"][0]["cron"], "0 0 29 2 *");

            server.cli(&["function", "rollback", "app"]).success();
            assert_eq!(server.get("/fn/app").text(), "first\n");
        }
    }

    #[test]
    fn an_org_keeps_its_settings() {
        for Opened { server, .. } in ALL.get().iter() {
            let org = send_with_key(server, "acme-key", "GET /v1/orgs/acme", b"").json();
            assert_eq!(org["egress"]["deny"], json!(["example.com"]));
            assert_eq!(org["quotas"]["sandboxes"], 3);
        }
    }

    #[test]
    fn invocations_keep_their_bodies() {
        for Opened { server, .. } in ALL.get().iter() {
            let newest = |state| server.get(&format!("/v1/invocations?state={state}")).json()["items"][0].take();
            assert_eq!(newest("succeeded")["response"]["body"], "from the template, the-secret, done\n");
            assert_eq!(server.invocation(newest("failed")["id"].as_str().unwrap())["request"]["body"], "fail");
        }
    }

    #[test]
    fn a_session_is_still_suspended() {
        for Opened { server, .. } in ALL.get().iter() {
            assert_eq!(server.get("/v1/sandboxes?function=app&session=ann").json()["items"][0]["state"], "suspended");
        }
    }

    #[test]
    fn a_named_snapshot_keeps_its_files() {
        for Opened { server, .. } in ALL.get().iter() {
            let sandbox = server.create_temporary(json!({"snapshot": "notes"}));
            assert_eq!(server.run(&sandbox, "cat ~/notes"), "her notes\n");
        }
    }
}

/// Sessions that were suspended with an earlier guest in their memory. Each test checks every earlier version.
mod old_guests {
    use hearth_engine::setup::GUEST;
    use hearth_harness::Shared;
    use hearth_link::handshake::GUEST_VERSION;

    use super::*;

    /// What this build saw, in this order, of a session that an earlier guest had left.
    struct OldSession {
        birth: Value,
        doctor: String,
        /// The count, the `BIRTH` and the notes, after each of two wakes.
        after_wakes: [Value; 2],
        /// The notes of a fork that wrote to them, and then died.
        after_death: String,
        /// The count and the notes, after each of two upgrades.
        after_upgrades: [Value; 2],
    }

    static ALL: Shared<Vec<OldSession>> = Shared::new(|| {
        let folder = std::env::var("TEST_OLDER_GUESTS").expect("run it through tests/run");
        let observe_version = |version| match fs::read(format!("{folder}/{version}")) {
            Ok(guest) => observe(&guest, version),
            // A clone without its history has no older version, so another build of this one has to do.
            Err(_) => observe(&[GUEST, b"\0"].concat(), GUEST_VERSION),
        };
        (1..GUEST_VERSION).map(observe_version).collect()
    });

    /// Leaves the server stopped, with the session `a` suspended under `guest`. Returns the session's `BIRTH`.
    fn suspend_a_session_under(server: &mut Server, guest: &[u8], version: u16) -> Value {
        server.in_session("first", "1");
        let stand_in = server.root.path().join("guest");
        fs::write(&stand_in, guest).unwrap();
        // An old guest came with an old runsc.
        let runsc = server.installed()[0].clone();
        let old_runsc = server.default_runsc();
        server.stop().set_variable("HEARTH_GVISOR__BINARY", old_runsc).start();

        // A boot on saved files is the one way of starting a session that asks nothing new of the guest.
        server.fork(&server.session("first"), json!({"kind": "disk", "session": "a"}));
        server.delete(&server.session("first"));
        let birth = server.in_session("a", "[next(counter), sh('echo kept > ~/notes'), BIRTH]")[2].take();

        let snapshots = encryption::manifests(server.stop()).into_iter().filter(|(id, _)| id.starts_with("snap-"));
        let versions = Vec::from_iter(snapshots.map(|(_, mut manifest)| manifest["about"]["guest_version"].take()));
        assert!(versions.contains(&version.into()), "{versions:?}");
        fs::remove_file(stand_in).unwrap();
        server.set_variable("HEARTH_GVISOR__BINARY", runsc);
        birth
    }

    fn observe(guest: &[u8], version: u16) -> OldSession {
        let mut server = with_probe("pool.warm = 0");
        server.allow_warning("another build of gvisor or of the guest").allow_warning("could not be rebuilt");
        server.allow_warning("of an older Hearth").allow_warnings(kept::RECOVERY_WARNINGS).without_idle_saves();
        let birth = suspend_a_session_under(&mut server, guest, version);
        let doctor = server.cli(&["doctor"]).success();
        let session = server.start().session("a");

        let after_wakes = [(); 2].map(|()| {
            let memory = server.in_session("a", "[next(counter), BIRTH]");
            let notes = server.run(&session, "cat ~/notes");
            server.act(&session, "suspend");
            json!([memory[0], memory[1], notes])
        });
        let fork = server.fork_temporary(&session, json!({}));
        server.run(&fork, "echo answered >> ~/notes");
        kept::kill(&server, &fork);
        let after_death = server.run(&fork, "cat ~/notes");

        // The function's pool works too.
        assert_eq!(server.eval("1"), 1);
        let after_upgrades = [(); 2].map(|()| {
            server.act(&session, "upgrade");
            server.in_session("a", "[next(counter), sh('cat ~/notes')]")
        });
        OldSession { birth, doctor, after_wakes, after_death, after_upgrades }
    }

    #[test]
    fn doctor_says_that_such_a_session_can_wake() {
        for session in ALL.get().iter() {
            assert_contains(&session.doctor, "this build can wake all 1");
        }
    }

    #[test]
    fn such_a_session_wakes_with_its_memory() {
        for OldSession { birth, after_wakes, .. } in ALL.get().iter() {
            assert_eq!(*after_wakes, [json!([1, birth, "kept\n"]), json!([2, birth, "kept\n"])]);
        }
    }

    #[test]
    fn such_a_session_keeps_what_it_has_answered_for() {
        for session in ALL.get().iter() {
            assert_eq!(session.after_death, "kept\nanswered\n");
        }
    }

    /// The function has no new version, so only the first upgrade restarts the count.
    #[test]
    fn an_upgrade_boots_such_a_session_under_the_current_guest() {
        for session in ALL.get().iter() {
            assert_eq!(session.after_upgrades, [json!([0, "kept\n"]), json!([1, "kept\n"])]);
        }
    }
}
