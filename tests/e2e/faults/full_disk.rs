//! The data dir's disk fills up.

use std::fs::{self, File};
use std::io;
use std::process::Command;

use hearth_harness::{Shared, eventually};
use serde_json::json;
use tempfile::TempDir;

use super::*;

const DISK_IS_FULL: &str = "the server's disk is full";

/// A filesystem of 800 MiB, which is unmounted when this is dropped.
struct SmallDisk(TempDir);

impl SmallDisk {
    fn mount() -> Self {
        let folder = TempDir::with_prefix("hearth-disk-").unwrap();
        Output::of(Command::new("mount").args(["-t", "tmpfs", "-o", "size=800m", "tmpfs"]).arg(folder.path()))
            .success();
        Self(folder)
    }

    /// Takes all of the free space.
    fn fill(&self) {
        let mut ballast = File::options().append(true).create(true).open(self.0.path().join("ballast")).unwrap();
        io::copy(&mut io::repeat(0), &mut ballast).unwrap_err();
    }

    fn empty(&self) {
        fs::remove_file(self.0.path().join("ballast")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        Output::of(Command::new("umount").arg("--lazy").arg(self.0.path()));
    }
}

/// What was seen, in this order, while the disk was full, and then once it had room again.
struct FullDisk {
    wake: Reply,
    readiness: Reply,
    /// Before this, the server was stopped and started again.
    deletion: Reply,
    count_with_room: Count,
}

static FULL_DISK: Shared<FullDisk> = Shared::new(|| {
    let disk = SmallDisk::mount();
    let mut server = unstarted();
    server.data = disk.0.path().join("data");
    server.allow_warning(" WARN ").set_variable("HEARTH_STORE__CACHE", "0B").start().deploy("pool.warm = 0").success();
    server.act(&start_counting(&server), "suspend");
    let unwanted = server.create(json!({}));
    server.act(&unwanted, "suspend");

    disk.fill();
    let wake = server.try_in_session("a", "next(counter)");
    let readiness = server.get("/readyz");

    server.stop();
    disk.fill();
    server.start();
    disk.fill();
    let deletion = server.api(&format!("DELETE /sandboxes/{}", unwanted.0), Value::Null);

    disk.empty();
    eventually(|| server.get("/readyz").status, |&status| status == 200);
    FullDisk { wake, readiness, deletion, count_with_room: next_count(&server) }
});

#[test]
fn a_wake_on_a_full_disk_names_the_disk() {
    skip_unless_root!();
    FULL_DISK.get().wake.expect_error(503, "unavailable", DISK_IS_FULL);
}

#[test]
fn a_server_with_a_full_disk_is_not_ready() {
    skip_unless_root!();
    FULL_DISK.get().readiness.expect_error(503, "unavailable", DISK_IS_FULL);
}

#[test]
fn a_server_starts_and_deletes_on_a_full_disk() {
    skip_unless_root!();
    assert_eq!(FULL_DISK.get().deletion.status, 204);
}

#[test]
fn a_full_disk_costs_a_suspended_session_nothing() {
    skip_unless_root!();
    assert_eq!(FULL_DISK.get().count_with_room, Count::unbroken(1));
}
