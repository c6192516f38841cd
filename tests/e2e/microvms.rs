//! The way to a microVM, as far as it can be tested without Firecracker, and then what only Firecracker does.
//!
//! `tests/firecracker` picks the tests whose names begin with `on_firecracker`.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use hearth_harness::processes::Process;
use hearth_harness::{Shared, eventually};
use hearth_runtime::firecracker::Machine;
use hearth_runtime::{LAYER_IMAGE, Limits};
use hearth_templates::archive::{Bounds, Content};
use hearth_templates::{kernel, layer};
use rustix::process::Signal;
use serde_json::json;

use crate::*;

/// Makes a server whose Firecracker prints its version, and can do nothing else.
fn with_fake_firecracker(version: &str) -> Server {
    let mut server = unstarted();
    // Another process writes the files, because a child that this one forks meanwhile would keep them open for writing.
    let script = format!(
        r#"for name in firecracker jailer; do printf '#!/bin/sh\necho Dud {version}\n' > $name; chmod +x $name; done"#
    );
    Output::of(Command::new("sh").args(["-c", &script]).current_dir(&server.root)).success();
    let binary = server.root.path().join("firecracker");
    server.set_variable("HEARTH_FIRECRACKER__BINARY", binary);
    server
}

/// Writes a microVM's kernel, initramfs, root image and disk into the server's folder.
fn write_boot_files(server: &Server, machine: &Machine) {
    let report = server.cli(&["setup", "--minimal", "--runtime", "firecracker"]).success();
    let paths: Vec<_> = report.lines().map(|line| Path::new(line.split_once(": ").unwrap().1)).collect();
    let kernel_image = paths[1];
    let base_template = paths[2];
    let at = |name| server.root.path().join(name);

    let modules = kernel::modules_archive(Some(&kernel_image.with_file_name(kernel::MODULES_FOLDER))).unwrap();
    fs::write(at("initramfs"), kernel::initramfs(modules, hearth_engine::setup::GUEST)).unwrap();
    fs::write(at("vmlinux"), kernel::elf_image(kernel_image).unwrap()).unwrap();
    let bounds = Bounds { bytes: 1 << 30, entries: 100_000 };
    layer::make(base_template, &at("root"), Content::Root, bounds, Some(LAYER_IMAGE)).unwrap();
    machine.format_disk(&at("disk")).unwrap();
}

/// Boots the files in `folder` until the guest prints its first line, and returns the console's text.
fn boot_under_qemu(folder: &Path, machine: &Machine) -> String {
    let mut command = Command::new("timeout");
    command.current_dir(folder).stdin(Stdio::null()).args(["180", "qemu-system-x86_64"]);
    command.args("-M microvm -accel tcg -cpu Nehalem,-cx16,check=off -nodefaults -display none".split(' '));
    command.args("-no-reboot -serial file:console -kernel vmlinux -initrd initramfs".split(' '));
    command.args(["-m", &(machine.ram_bytes >> 20).to_string()]);
    command.args(["-append", &format!("tsc_early_khz=2000000 {}", machine.command_line())]);
    for (id, file) in [("disk", "disk".into()), ("layer", format!("root/{LAYER_IMAGE},readonly=on"))] {
        command.args(["-drive", &format!("id={id},file={file},format=raw,if=none")]);
        command.args(["-device", &format!("virtio-blk-device,drive={id}")]);
    }

    let _ = fs::remove_file(folder.join("console"));
    let console = || fs::read_to_string(folder.join("console")).unwrap_or_default();
    let is_from_guest = |line: &str| line.contains("hearth-guest:") && line.ends_with('\n');
    let mut qemu = command.spawn().unwrap();
    while !console().split_inclusive('\n').any(is_from_guest) && qemu.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(100));
    }
    // `timeout` passes SIGTERM on to QEMU, which it could not do with SIGKILL.
    if let Some(process) = Process::find(qemu.id() as i32) {
        process.signal(Signal::TERM);
    }
    qemu.wait().unwrap();
    console()
}

#[test]
fn the_real_boot_files_get_as_far_as_the_guest_under_qemu() {
    let server = with_fake_firecracker("v1.16.1");
    let machine = Machine::new(&Limits { memory_bytes: 64 << 20, cpus: 1.0, disk_bytes: 1 << 20 }, 1);
    write_boot_files(&server, &machine);

    // Under QEMU 7.2's emulation, the same kernel now and then crashes in its own initcalls, before any guest runs.
    let mut console = String::new();
    for _ in 0..5 {
        console = boot_under_qemu(server.root.path(), &machine);
        if console.contains("hearth-guest: ready on PRETTY_NAME=\"Debian") {
            return;
        }
    }
    panic!("the guest did not start:\n{console}");
}

#[test]
fn setup_refuses_a_firecracker_with_a_known_fault() {
    let setup = with_fake_firecracker("v1.16.0").cli(&["setup", "--minimal", "--runtime", "firecracker"]);
    setup.failure(1, "in v1.16.0, vsock can be dead");
}

/// Makes a server that chooses its runtime, and has a Firecracker that boots nothing.
fn with_automatic_runtime() -> Server {
    let mut server = with_fake_firecracker("v1.16.1");
    server.set_variable("HEARTH_RUNTIME", "auto").allow_warning("`firecracker.binary` is set, but is not used");
    server
}

#[test]
fn auto_passes_over_a_firecracker_that_boots_nothing() {
    let mut server = with_automatic_runtime();
    server.start();
    assert_eq!(server.show(&server.create_temporary(json!({})))["runtime"], "gvisor");
    assert_contains(&server.cli(&["doctor"]).success(), "gvisor: Firecracker was passed over: ");
}

#[test]
fn a_data_dir_keeps_the_runtime_that_auto_chose() {
    let mut server = with_automatic_runtime();
    let sandbox = server.start().create(json!({}));
    // The message is not checked, because a machine without KVM gives that as the reason.
    let assert_refuses_firecracker =
        |server: &Server| assert_eq!(server.cli(&["serve", "--runtime", "firecracker"]).code, 1);

    assert_refuses_firecracker(server.crash());
    assert_eq!(server.start().log().matches("Firecracker was passed over").count(), 1);
    assert_eq!(server.show(&sandbox)["state"], "running");

    assert_refuses_firecracker(server.stop());
    assert_contains(&server.start().log(), "the runtime is gvisor, which the data dir used last");
}

fn folder_of(server: &Server, sandbox: &Sandbox) -> PathBuf {
    server.data.join("sandboxes").join(&sandbox.0)
}

/// Returns the folder in `/proc` of a sandbox's Firecracker.
fn process_of(server: &Server, sandbox: &Sandbox) -> PathBuf {
    let pid = fs::read(folder_of(server, sandbox).join("pid")).unwrap();
    format!("/proc/{}", i32::from_le_bytes(pid.try_into().unwrap())).into()
}

fn memory_file(server: &Server, sandbox: &Sandbox) -> fs::Metadata {
    folder_of(server, sandbox).join("memory").metadata().unwrap()
}

/// What the host shows of one sandbox's Firecracker.
struct Monitor {
    command_line: String,
    status: String,
    cgroup: String,
    maps: String,
    uid: u32,
    sees_the_hosts_files: bool,
    memory_inode: u64,
}

impl Monitor {
    fn of(server: &Server, sandbox: &Sandbox) -> Self {
        let process = process_of(server, sandbox);
        let read = |file| fs::read_to_string(process.join(file)).unwrap();
        Self {
            command_line: read("cmdline"),
            status: read("status"),
            cgroup: read("cgroup"),
            maps: read("maps"),
            uid: process.metadata().unwrap().uid(),
            sees_the_hosts_files: process.join("root/usr").exists(),
            memory_inode: memory_file(server, sandbox).ino(),
        }
    }
}

/// What was seen as two sessions started, and the first was suspended three times and then adopted after a crash.
struct Copies {
    spares: Vec<String>,
    first: Monitor,
    second: Monitor,
    counts_after_wakes: Vec<Value>,
    /// The inode and creation time of the first session's memory file, after each wake.
    memory_files_after_wakes: HashSet<(u64, std::time::SystemTime)>,
    count_after_adoption: Value,
    debug_log: String,
}

static COPIES: Shared<Copies> = Shared::new(|| {
    let mut server = unstarted();
    server.set_variable("HEARTH_LOG", "debug").start().deploy("timeout = '5m'\npool.warm = 0").success();
    let spares = eventually(|| spare_folders(&server), |names| names.len() == 2);
    server.in_session("a", "next(counter)");
    server.in_session("b", "next(counter)");
    let session = server.session("a");
    let first = Monitor::of(&server, &session);
    let second = Monitor::of(&server, &server.session("b"));

    let mut counts_after_wakes = Vec::new();
    let mut memory_files_after_wakes = HashSet::new();
    for _ in 0..3 {
        server.act(&session, "suspend");
        counts_after_wakes.push(server.in_session("a", "next(counter)"));
        let file = memory_file(&server, &session);
        memory_files_after_wakes.insert((file.ino(), file.created().unwrap()));
    }

    // A crash at the start of a capture leaves the microVM paused like this.
    let mut pause = Command::new("curl");
    pause.arg("--unix-socket").arg(process_of(server.crash(), &session).join("cwd/api"));
    Output::of(pause.args(["-fsX", "PATCH", "-d", r#"{"state": "Paused"}"#, "http://localhost/vm"])).success();
    let count_after_adoption = server.start().in_session("a", "next(counter)");

    let debug_log = server.log();
    Copies { spares, first, second, counts_after_wakes, memory_files_after_wakes, count_after_adoption, debug_log }
});

fn spare_folders(server: &Server) -> Vec<String> {
    let entries = fs::read_dir(server.data.join("sandboxes")).unwrap().flatten();
    let names = entries.map(|entry| entry.file_name().into_string().unwrap());
    names.filter(|name| name.starts_with("vm-")).collect()
}

#[test]
#[ignore = "needs real Firecracker; see tests/firecracker"]
fn on_firecracker_a_copy_uses_a_process_that_was_started_ahead() {
    let copies = COPIES.get();
    assert!(copies.spares.iter().any(|name| copies.first.command_line.contains(name)));
}

#[test]
#[ignore = "needs real Firecracker; see tests/firecracker"]
fn on_firecracker_each_copy_has_a_jail_of_its_own() {
    // Only root can use the jailer.
    skip_unless_root!();
    let Copies { first, second, .. } = &*COPIES.get();
    assert_ne!(first.uid, 0);
    assert_ne!(first.uid, second.uid);
    assert_contains(&first.status, "CapEff:\t0000000000000000");
    assert_contains(&first.cgroup, "/hearth-vm-");
    assert!(!first.sees_the_hosts_files);
}

#[test]
#[ignore = "needs real Firecracker; see tests/firecracker"]
fn on_firecracker_copies_map_one_memory_file_privately() {
    let Copies { first, second, .. } = &*COPIES.get();
    assert_eq!(first.memory_inode, second.memory_inode);
    let inode = format!(" {} ", first.memory_inode);
    assert!(first.maps.lines().any(|line| line.contains(" rw-p ") && line.contains(&inode)), "{}", first.maps);
}

#[test]
#[ignore = "needs real Firecracker; see tests/firecracker"]
fn on_firecracker_every_wake_reuses_the_sessions_own_memory_file() {
    let copies = COPIES.get();
    let files = &copies.memory_files_after_wakes;
    assert_eq!(copies.counts_after_wakes, [1, 2, 3]);
    assert_eq!(files.len(), 1, "{files:?}");
    assert!(files.iter().all(|(inode, _)| *inode != copies.second.memory_inode));
}

#[test]
#[ignore = "needs real Firecracker; see tests/firecracker"]
fn on_firecracker_a_microvm_that_a_crash_left_paused_is_adopted() {
    assert_eq!(COPIES.get().count_after_adoption, 4);
}

/// Returns each distinct exchange with Firecracker's API in a debug log, one on a line, without the parts that vary.
fn distinct_exchanges(log: &str) -> String {
    let mut seen = HashSet::new();
    let mut lines = String::new();
    for line in log.lines() {
        let Some((_, text)) = line.split_once("firecracker exchange ") else { continue };
        let Ok(mut exchange) = text.parse::<Value>() else { continue };
        if exchange["answer"]["state"] == "Running" {
            continue;
        }
        if let Some(answer) = exchange["answer"].as_object_mut() {
            answer.retain(|name, _| name == "state");
        }
        if seen.insert(exchange.to_string()) {
            lines += &format!("{exchange}\n");
        }
    }
    lines
}

/// The runtime's unit tests replay this recording.
#[test]
#[ignore = "needs real Firecracker; see tests/firecracker"]
fn on_firecracker_the_recorded_exchanges_are_current() {
    let exchanges = distinct_exchanges(&COPIES.get().debug_log);
    let recorded = include_str!("../../pool/runtime/src/firecracker/exchanges.jsonl");
    assert!(exchanges == recorded, "exchanges.jsonl should now be:\n{exchanges}");
}

#[test]
#[ignore = "needs real Firecracker; see tests/firecracker"]
fn on_firecracker_a_pooled_function_that_passes_its_memory_is_told_so() {
    let mut server = with_probe("timeout = '5m'\npool.warm = 0\nmemory = '64MiB'");
    server.allow_warning("out of memory");
    for hog in ["len(b'x' * (200 << 20))", "sh('head -c 200M /dev/zero | tail') and time.sleep(600)"] {
        server.try_eval(hog).expect_error(502, "function_failed", "out of memory at 64MiB");
    }
    assert_eq!(server.eval("len(b'x' * (40 << 20))"), 40 << 20);
}
