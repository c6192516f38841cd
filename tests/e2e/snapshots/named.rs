//! Snapshots that a user takes, names, restores and removes.

use hearth_harness::Shared;

use super::*;

/// Makes every kind of file, and removes and changes some of the template's.
const MAKE_FILES: &str = r#"mkdir -p /d/e && cd /d && echo a > "$(printf 'n\377\nl')" &&
    echo b > one && ln one e/two && ln -s ../nowhere link && mkfifo pipe &&
    truncate -s 200M sparse && echo end >> sparse && : > empty &&
    chown 7:8 one && chmod 4710 one && chmod 1500 e && touch -d @1000000 one e &&
    rm /usr/bin/curl && rm -r /etc/ssl && mkdir /etc/ssl && echo new > /etc/ssl/only &&
    echo changed >> /etc/debian_version"#;

/// Describes those files. It exits with 2, because curl is gone.
const SURVEY: &str = r"find /d /etc/ssl /etc/debian_version ! -type d -printf '%p %y %m %U %G %n %s %l\n' \
    -o -printf '%p %m\n' | sort; stat -c %Y /d/one /d/e; cksum /d/sparse /d/one; ls /usr/bin/curl";

fn run_as_root(server: &Server, sandbox: &Sandbox, line: &str) -> Value {
    server.exec(sandbox, json!({"command": line, "user": "root", "encoding": "base64"}))
}

/// What was seen of a sandbox that was made from a snapshot, once the snapshot had been removed.
struct Restored {
    snapshot_lookup: Reply,
    shown: Value,
    survey: Value,
}

impl Restored {
    fn from(server: &Server, snapshot: &str) -> Self {
        let copy = server.create_temporary(json!({"snapshot": snapshot}));
        server.cli(&["snapshot", "rm", snapshot]).success();
        Self {
            snapshot_lookup: server.get(&format!("/v1/snapshots/{snapshot}")),
            shown: server.show(&copy),
            survey: run_as_root(server, &copy, SURVEY),
        }
    }
}

/// What was seen, in this order, as one sandbox got a snapshot of each kind, which is named after its kind.
struct Snapshots {
    original_survey: Value,
    with_a_vast_file: Reply,
    with_a_taken_name: Reply,
    while_suspended: Reply,
    state_afterwards: Value,
    restore_with_another_disk: Reply,
    disk: Restored,
    full: Restored,
}

static SNAPSHOTS: Shared<Snapshots> = Shared::new(|| {
    let server = started();
    let source = server.create(json!({"disk": "64MiB"}));
    assert_eq!(run_as_root(&server, &source, MAKE_FILES)["exit_code"], 0);
    let original_survey = run_as_root(&server, &source, SURVEY);
    assert_eq!(original_survey["exit_code"], 2);
    let take = |kind: &str| server.try_act(&source, "snapshots", json!({"kind": kind, "name": kind}));

    server.run(&source, "truncate -s 900G /tmp/vast");
    let with_a_vast_file = take("disk");
    server.run(&source, "rm /tmp/vast");
    take("disk").expect(201);
    let with_a_taken_name = take("disk");

    server.act(&source, "suspend");
    let while_suspended = take("full").expect(201);
    let state_afterwards = server.show(&source)["state"].take();
    server.delete(&source);

    let snapshots = Snapshots {
        original_survey,
        with_a_vast_file,
        with_a_taken_name,
        while_suspended,
        state_afterwards,
        restore_with_another_disk: server.api("POST /sandboxes", json!({"snapshot": "full", "disk": "1GiB"})),
        disk: Restored::from(&server, "disk"),
        full: Restored::from(&server, "full"),
    };
    // The snapshots' data goes with the last sandbox that needed it.
    eventually(|| server.stored("snap"), Vec::is_empty);
    snapshots
});

#[test]
fn a_disk_snapshot_boots_with_exactly_the_same_files() {
    let snapshots = SNAPSHOTS.get();
    assert_eq!(snapshots.disk.shown["start"], "boot");
    assert_eq!(snapshots.disk.survey, snapshots.original_survey);
}

#[test]
fn a_full_snapshot_restores_with_exactly_the_same_files() {
    let snapshots = SNAPSHOTS.get();
    assert_eq!(snapshots.full.shown["start"], "restore");
    assert_eq!(snapshots.full.survey, snapshots.original_survey);
}

#[test]
fn a_vast_sparse_file_is_refused_by_name() {
    SNAPSHOTS.get().with_a_vast_file.expect_error(503, "unavailable", "cannot save /tmp/vast: sparse files");
}

#[test]
fn a_name_is_taken_only_once() {
    SNAPSHOTS.get().with_a_taken_name.expect_error(409, "conflict", "named \"disk\" already");
}

#[test]
fn a_snapshot_of_a_suspended_sandbox_reuses_what_is_stored() {
    let snapshots = SNAPSHOTS.get();
    assert!(snapshots.while_suspended.json()["stored_bytes"].as_u64() < Some(100_000));
    assert_eq!(snapshots.state_afterwards, "suspended");
}

#[test]
fn a_full_snapshot_fixes_the_size_of_the_disk() {
    SNAPSHOTS.get().restore_with_another_disk.expect_error(400, "invalid", "fixes `disk`");
}

#[test]
fn a_removed_snapshot_loses_its_name_though_a_sandbox_uses_it() {
    let snapshots = SNAPSHOTS.get();
    for restored in [&snapshots.disk, &snapshots.full] {
        restored.snapshot_lookup.expect_error(404, "not_found", "no snapshot");
        assert_eq!(restored.shown["last_snapshot"]["name"], Value::Null);
    }
}
