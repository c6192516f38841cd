//! What the children of a sandbox take from it, and what they have of their own.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use hearth_harness::Shared;
use serde_json::json;

use super::SERVER;
use crate::kept::Streamed;
use crate::*;

/// A parent with an uploaded file and a running command, and its children.
struct Family {
    server: Arc<Server>,
    parent: Sandbox,
    /// The parent's command, which has printed `before`, and copies its stdin.
    command: Mutex<Streamed>,
    /// Two forks, and a sandbox that was created from a snapshot some seconds old.
    full_children: Vec<Sandbox>,
    /// A fork of the disk alone.
    disk_child: Sandbox,
}

static FAMILY: Shared<Family> = Shared::new(|| {
    let server = SERVER.get();
    let parent = server.create(json!({}));
    assert!(server.send(&format!("PUT {}", uploaded_file(&parent)), &[], &uploaded_bytes()).status < 300);
    assert_eq!(server.run(&parent, "wc -c < data"), "1048576\n");
    let command = stream(&server, &parent, json!({"command": "echo before; cat", "keep_stdin": true}));

    server.try_act(&parent, "snapshots", json!({"name": "old"})).expect(201);
    let mut full_children = server.fork(&parent, json!({"count": 2}));
    // A clock that went on from the time of the snapshot would be this far behind.
    std::thread::sleep(Duration::from_secs(3));
    full_children.push(server.create(json!({"snapshot": "old"})));
    let disk_child = server.fork(&parent, json!({"kind": "disk"})).remove(0);
    Family { server, parent, command: Mutex::new(command), full_children, disk_child }
});

impl Family {
    fn children(&self) -> impl Iterator<Item = &Sandbox> {
        self.full_children.iter().chain([&self.disk_child])
    }

    fn runs_the_parents_command(&self, child: &Sandbox) -> bool {
        // Other tests' processes come and go, so `cat` may miss a file.
        self.server.run(child, "cat /proc/[0-9]*/cmdline || true").contains("echo before")
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            for sandbox in self.children().chain([&self.parent]) {
                self.server.delete(sandbox);
            }
        }
    }
}

fn uploaded_file(sandbox: &Sandbox) -> String {
    format!("/v1/sandboxes/{}/files/home/sandbox/data", sandbox.0)
}

fn uploaded_bytes() -> Vec<u8> {
    (0..=255).cycle().take(1 << 20).collect()
}

#[test]
fn each_child_has_the_hosts_time() {
    let family = FAMILY.get();
    let now = || UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    for child in family.children() {
        let before = now();
        let time: f64 = family.server.run(child, "date +%s.%N").trim().parse().unwrap();
        assert!((before - 1.0..now() + 1.0).contains(&time), "{time} is not about {before}");
    }
}

#[test]
fn each_child_has_its_own_randomness() {
    let family = FAMILY.get();
    let mut drawn = HashSet::new();
    for child in family.children() {
        assert!(drawn.insert(family.server.run(child, "od -An -N16 -tx1 /dev/urandom")));
    }
}

#[test]
fn a_full_child_has_the_parents_processes() {
    let family = FAMILY.get();
    for child in &family.full_children {
        assert!(family.runs_the_parents_command(child));
    }
}

#[test]
fn a_child_of_the_disk_alone_has_none_of_the_parents_processes() {
    let family = FAMILY.get();
    assert!(!family.runs_the_parents_command(&family.disk_child));
}

#[test]
fn each_child_has_the_parents_files() {
    let family = FAMILY.get();
    for child in family.children() {
        assert!(family.server.get(&uploaded_file(child)).body == uploaded_bytes());
    }
}

#[test]
fn each_child_writes_to_its_own_disk() {
    let family = FAMILY.get();
    for child in family.children() {
        family.server.run(child, "cat /run/hearth/sandbox-id > who; sync");
    }

    for child in family.children() {
        // `dd` drops the file from the guest's cache, so that `cat` really reads the disk.
        let on_disk = family.server.run(child, "dd if=who iflag=nocache count=0 status=none; cat who");
        assert_eq!(on_disk.trim(), child.0);
    }
    assert_eq!(family.server.run(&family.parent, "ls"), "data\n");
}

#[test]
fn the_parents_stream_goes_on_after_its_forks() {
    let family = FAMILY.get();
    let mut command = family.command.lock().unwrap();

    let stdin = format!("POST /v1/sandboxes/{}/processes/{}/stdin?close=true", family.parent.0, command.pid);
    family.server.send(&stdin, &[], b"after").expect(204);

    let (stdout, _, _) = command.rest();
    assert_eq!(stdout, "before\nafter");
}
