//! Every kind of change to files survives the death of the sandbox.

use serde_json::json;

use super::*;

const SHUFFLE_FILES: &str = include_str!("shuffle_files.py");

/// Runs `change`, kills the sandbox, and returns what `inspect` then prints.
fn after_a_death(change: &str, inspect: &str) -> String {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    server.run(&sandbox, "echo old > file; mkdir folder; echo inner > folder/inner");
    server.run(&sandbox, change);
    kill(&server, &sandbox);
    server.run(&sandbox, inspect)
}

#[test]
fn random_changes_survive_deaths_and_snapshots() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    let shuffle = |arguments: String| {
        let command = format!("mkdir -p work; cd work; python3 - {arguments}");
        let done = server.exec(&sandbox, json!({"command": command, "stdin": SHUFFLE_FILES}));
        assert_eq!(done["exit_code"], 0, "{done}");
        done["stdout"].as_str().unwrap().to_owned()
    };

    for seed in 1..=24 {
        shuffle(seed.to_string());
        if seed % 5 == 0 {
            server.act(&sandbox, "suspend");
        }
        if seed % 8 == 0 {
            let before = shuffle(String::new());
            kill(&server, &sandbox);
            assert_ne!(before, "");
            assert_eq!(shuffle(String::new()), before, "after the seed {seed}");
        }
    }
}

#[test]
fn a_file_that_was_removed_from_the_template_stays_removed() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    server.exec(&sandbox, json!({"command": "rm /etc/issue; rm -r /opt; mkdir /opt", "user": "root"}));
    kill(&server, &sandbox);
    assert_eq!(server.run(&sandbox, "ls /opt; test -e /etc/issue || echo gone"), "gone\n");
}

#[test]
fn a_change_too_large_for_the_database_survives() {
    let change = "head -c 9M /dev/urandom > large; md5sum large > sum";
    assert_eq!(after_a_death(change, "md5sum -c sum"), "large: OK\n");
}

#[test]
fn more_new_names_than_a_folder_reports_one_by_one_survive() {
    assert_eq!(after_a_death("cd folder; seq 1500 | xargs touch; rm inner", "ls folder | wc -l"), "1500\n");
}

#[test]
fn tmp_is_not_committed() {
    assert_eq!(after_a_death("echo scratch > /tmp/scratch", "ls /tmp"), "");
}

#[test]
fn a_snapshot_holds_tmp() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    server.run(&sandbox, "mkdir /tmp/a; echo scratch > /tmp/a/b");
    let child = server.fork_temporary(&sandbox, json!({"kind": "disk"}));
    assert_eq!(server.run(&child, "cat /tmp/a/b"), "scratch\n");
}

#[test]
fn an_upload_survives() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    server.send(&format!("PUT /v1/sandboxes/{}/files/home/sandbox/new/file", sandbox.0), &[], b"sent").expect(200);
    kill(&server, &sandbox);
    assert_eq!(server.run(&sandbox, "cat new/file"), "sent");
}

#[test]
fn a_removal_through_the_api_survives() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    server.run(&sandbox, "touch kept removed");
    server.api(&format!("DELETE /sandboxes/{}/files/home/sandbox/removed", sandbox.0), Value::Null).expect(204);
    kill(&server, &sandbox);
    assert_eq!(server.run(&sandbox, "ls"), "kept\n");
}

/// Evaluates each of `steps` in a request of its own, kills the session, and returns the start of its file `data`.
/// That file has the bytes `....` at first, and the steps can keep values in the list `calls`.
fn data_after_a_death(session: &str, steps: &[&str]) -> String {
    let server = SERVER.get();
    server.in_session(session, "sh('printf .... > data')");
    for step in steps {
        server.in_session(session, &format!("({step}, None)[1]"));
    }
    kill(&server, &server.session(session));
    server.in_session(session, "open('data').read()").as_str().unwrap().into()
}

const OPEN: &str = "calls.insert(0, os.open('data', os.O_RDWR))";
const MAP: &str = "calls.insert(0, __import__('mmap').mmap(calls[0], 0))";

#[test]
fn a_store_through_a_lasting_mapping_survives() {
    let steps = [OPEN, MAP, "os.close(calls[1])", "calls[0].write(b'ab')", "calls[0].write(b'c')"];
    assert_eq!(data_after_a_death("lasting", &steps), "abc.");
}

#[test]
fn a_store_through_a_mapping_that_is_gone_by_the_answer_survives() {
    let map_store_and_unmap = format!("({MAP}, calls[0].write(b'ab'), calls[0].close())");
    assert_eq!(data_after_a_death("passing", &[OPEN, "1", &map_store_and_unmap]), "ab..");
}

#[test]
fn a_mapping_is_noticed_although_the_file_was_also_opened_and_closed() {
    let open_twice = format!("({OPEN}, os.close(os.open('data', os.O_RDONLY)), {MAP})");
    assert_eq!(data_after_a_death("twice", &[&open_twice, "calls[0].write(b'ab')"]), "ab..");
}

#[test]
fn a_write_through_a_name_that_is_gone_survives() {
    let open_by_other_name =
        "(os.link('data', 'other'), calls.insert(0, os.open('other', os.O_WRONLY)), os.remove('other'))";
    assert_eq!(data_after_a_death("gone", &[open_by_other_name, "os.write(calls[0], b'ab')"]), "ab..");
}

/// Moves money between two accounts without end, in two databases with different kinds of journal.
const TRANSFERS: &str = r#"
import itertools, sqlite3
databases = [sqlite3.connect(mode + ".db") for mode in ("wal", "delete")]
for mode, database in zip(("wal", "delete"), databases):
    database.executescript(f"""PRAGMA journal_mode = {mode}; PRAGMA wal_autocheckpoint = 20;
        CREATE TABLE accounts (balance, padding);
        WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n LIMIT 400)
        INSERT INTO accounts SELECT 0, randomblob(3000) FROM n""")
open("ready", "w")
for number, database in enumerate(itertools.cycle(databases)):
    with database:
        database.execute("UPDATE accounts SET balance = balance + 1 WHERE rowid = ?", (number % 200 + 1,))
        database.execute("UPDATE accounts SET balance = balance - 1 WHERE rowid = ?", (400 - number % 200,))
"#;
const AUDIT: &str = r#"
import sqlite3
for database in map(sqlite3.connect, ("wal.db", "delete.db")):
    print(*database.execute("PRAGMA integrity_check").fetchone(), end=" ")
    print(*database.execute("SELECT SUM(balance), MAX(balance) > 0 FROM accounts").fetchone())
"#;

#[test]
fn the_files_of_a_database_that_is_being_written_agree() {
    let server = SERVER.get();
    for commits in [3, 4, 5] {
        let sandbox = server.create_temporary(json!({}));
        server.exec(&sandbox, json!({"command": "python3", "stdin": TRANSFERS, "background": true}));
        server.run(&sandbox, "until test -e ready; do sleep 0.1; done; sleep 0.2");
        for _ in 0..commits {
            server.run(&sandbox, "true");
        }
        kill(&server, &sandbox);
        assert_eq!(server.exec(&sandbox, json!({"command": "python3", "stdin": AUDIT}))["stdout"], "ok 0 1\nok 0 1\n");
    }
}

#[test]
fn a_file_that_cannot_be_saved_is_named_and_can_be_removed() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    let refused = server.try_act(&sandbox, "exec", json!({"command": "touch kept; truncate -s 1T sparse"}));
    refused.expect_error(503, "unavailable", "/home/sandbox/sparse");

    server.run(&sandbox, "rm sparse");
    kill(&server, &sandbox);
    assert_eq!(server.run(&sandbox, "ls"), "kept\n");
}
