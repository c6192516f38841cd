//! The way to a microVM, as far as it can be tested without Firecracker, and then what only Firecracker does.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use hearth_harness::eventually;
use hearth_runtime::firecracker::Machine;
use hearth_runtime::{LAYER_IMAGE, Limits};
use hearth_templates::archive::{Bounds, Content};
use hearth_templates::{kernel, layer};
use serde_json::json;

use crate::*;

/// Gives the server a Firecracker that tells its version, and can do nothing else.
fn use_dud(server: &mut Server, version: &str) {
    // By another process: one that this process forks meanwhile would keep the file open for writing.
    let script = format!(
        r#"for name in firecracker jailer; do printf '#!/bin/sh\necho Dud {version}\n' > $name; chmod +x $name; done"#
    );
    Output::of(Command::new("sh").args(["-c", &script]).current_dir(&server.root)).success();
    server.set_variable("HEARTH_FIRECRACKER__BINARY", server.root.path().join("firecracker"));
}

#[test]
fn the_real_kernel_initramfs_and_root_image_boot_as_far_as_the_guest_under_qemu() {
    let mut server = unstarted();
    use_dud(&mut server, "v1.16.1");
    let report = server.cli(&["setup", "--runtime", "firecracker"]).success();
    let paths: Vec<_> = report.lines().map(|line| Path::new(line.split_once(": ").unwrap().1)).collect();
    let image = paths[1];
    let base = paths[2];
    let at = |name| server.root.path().join(name);
    let modules = kernel::modules_archive(Some(&image.with_file_name(kernel::MODULES_FOLDER))).unwrap();
    fs::write(at("initramfs"), kernel::initramfs(modules, hearth_engine::setup::GUEST)).unwrap();
    fs::write(at("vmlinux"), kernel::elf_image(image).unwrap()).unwrap();
    layer::make(base, &at("root"), Content::Root, Bounds { bytes: 1 << 30, entries: 100_000 }, Some(LAYER_IMAGE))
        .unwrap();
    let machine = Machine::new(&Limits { memory_bytes: 64 << 20, cpus: 1.0, disk_bytes: 1 << 20 }, 1);
    machine.format_disk(&at("disk")).unwrap();

    let mut qemu = Command::new("timeout");
    qemu.current_dir(&server.root).args(
        "180 qemu-system-x86_64 -M microvm -accel tcg -cpu Nehalem,-cx16,check=off -nodefaults -display none"
            .split(' '),
    );
    qemu.args("-no-reboot -serial file:console -kernel vmlinux -initrd initramfs".split(' '));
    qemu.args([
        "-m",
        &(machine.ram_bytes >> 20).to_string(),
        "-append",
        &format!("tsc_early_khz=2000000 {}", machine.command_line()),
    ]);
    for (id, file) in [("disk", "disk".into()), ("layer", format!("root/{LAYER_IMAGE},readonly=on"))] {
        qemu.args([
            "-drive",
            &format!("id={id},file={file},format=raw,if=none"),
            "-device",
            &format!("virtio-blk-device,drive={id}"),
        ]);
    }
    let console = || fs::read_to_string(at("console")).unwrap_or_default();
    let boot = |_| {
        let _ = fs::remove_file(at("console"));
        let mut qemu = qemu.stdin(Stdio::null()).spawn().unwrap();
        let is_last = |line: &str| line.contains("hearth-guest:") && line.ends_with('\n');
        while !console().split_inclusive('\n').any(is_last) && qemu.try_wait().unwrap().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        hearth_harness::processes::Process::find(qemu.id() as i32)
            .inspect(|qemu| qemu.signal(rustix::process::Signal::TERM));
        qemu.wait().unwrap();
        console().contains("hearth-guest: ready on PRETTY_NAME=\"Debian")
    };
    // Under QEMU 7.2's emulation, the same kernel now and then crashes in its own initcalls, before any guest runs.
    assert!((0..5).any(boot), "{}", console());
}

#[test]
fn auto_passes_over_a_firecracker_that_boots_nothing_and_the_data_dir_keeps_that() {
    let mut server = unstarted();
    use_dud(&mut server, "v1.16.0");
    server.cli(&["setup", "--runtime", "firecracker"]).failure(1, "in v1.16.0, vsock can be dead");
    use_dud(&mut server, "v1.16.1");
    server.allow_warning("`firecracker.binary` is set, but is not used");
    let sandbox = server.set_variable("HEARTH_RUNTIME", "auto").start().create(json!({}));
    assert_eq!(server.show(&sandbox)["runtime"], "gvisor");
    assert!(server.cli(&["doctor"]).success().contains("gvisor: Firecracker was passed over: "));
    // Where there is no KVM, that is the refusal.
    assert_eq!(server.crash().cli(&["serve", "--runtime", "firecracker"]).code, 1);
    assert_eq!(server.start().log().matches("Firecracker was passed over").count(), 1);
    assert_eq!(server.show(&sandbox)["state"], "running");
    server.stop();
    assert_eq!(server.cli(&["serve", "--runtime", "firecracker"]).code, 1);
    assert!(server.start().log().contains("the runtime is gvisor, which the data dir used last"));
}

fn folder(server: &Server, sandbox: &Sandbox) -> PathBuf {
    server.data.join("sandboxes").join(&sandbox.0)
}

fn about_process(folder: &Path, file: &str) -> PathBuf {
    format!("/proc/{}/{file}", i32::from_le_bytes(fs::read(folder.join("pid")).unwrap().try_into().unwrap())).into()
}

#[test]
#[ignore = "needs real Firecracker; see tests/firecracker"]
fn on_firecracker_copies_are_jailed_and_share_memory_and_no_wake_copies_it() {
    let mut server = unstarted();
    server.set_variable("HEARTH_LOG", "debug").start().deploy("timeout = '5m'\npool.warm = 0").success();
    let spares = || {
        fs::read_dir(server.data.join("sandboxes"))
            .unwrap()
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok())
    };
    let spares: Vec<_> =
        eventually(|| spares().filter(|name| name.starts_with("vm-")).collect(), |names: &Vec<_>| names.len() == 2);
    let [a, b] = ["a", "b"].map(|name| (server.in_session(name, "next(counter)"), server.session(name)).1);
    let read = |sandbox, file| fs::read_to_string(about_process(&folder(&server, sandbox), file)).unwrap();
    assert!(spares.iter().any(|name| read(&a, "cmdline").contains(name)), "it was not started ahead");
    if rustix::process::geteuid().is_root() {
        let [of_a, of_b] =
            [&a, &b].map(|sandbox| about_process(&folder(&server, sandbox), "").metadata().unwrap().uid());
        assert!(of_a != 0 && of_a != of_b && read(&a, "status").contains("CapEff:\t0000000000000000"));
        assert!(
            !about_process(&folder(&server, &a), "root/usr").exists() && read(&a, "cgroup").contains("/hearth-vm-")
        );
    }
    let memory = |sandbox| folder(&server, sandbox).join("memory").metadata().unwrap();
    let is_mapped = |line: &str| line.contains(" rw-p ") && line.contains(&format!(" {} ", memory(&a).ino()));
    assert!(memory(&a).ino() == memory(&b).ino() && read(&a, "maps").lines().any(is_mapped));
    let mut files = HashSet::new();
    for count in 1..=3 {
        server.act(&a, "suspend");
        assert_eq!(server.in_session("a", "next(counter)"), count);
        files.insert((memory(&a).ino(), memory(&a).created().unwrap()));
    }
    assert!(files.len() == 1 && memory(&a).ino() != memory(&b).ino(), "{files:?}");

    // As a crash at the start of a capture leaves it.
    let mut pause = Command::new("curl");
    pause.arg("--unix-socket").arg(about_process(&folder(server.crash(), &a), "cwd/api"));
    Output::of(pause.args(["-fsX", "PATCH", "-d", r#"{"state": "Paused"}"#, "http://localhost/vm"])).success();
    assert_eq!(server.start().in_session("a", "next(counter)"), 4);

    let log = server.log();
    let mut seen = HashSet::new();
    let exchanges = log.lines().filter_map(|line| line.split_once("firecracker exchange ")?.1.parse::<Value>().ok());
    let mut exchanges: Vec<_> = exchanges.filter(|exchange| exchange["answer"]["state"] != "Running").collect();
    exchanges
        .iter_mut()
        .filter_map(|exchange| exchange["answer"].as_object_mut())
        .for_each(|answer| answer.retain(|name, _| name == "state"));
    let lines: String =
        exchanges.iter().map(|exchange| format!("{exchange}\n")).filter(|line| seen.insert(line.clone())).collect();
    let recorded = include_str!("../../pool/runtime/src/firecracker/exchanges.jsonl");
    assert!(lines == recorded, "exchanges.jsonl should now be:\n{lines}");
}

#[test]
#[ignore = "needs real Firecracker; see tests/firecracker"]
fn on_firecracker_a_pooled_function_that_passes_its_memory_is_told_so() {
    let mut server = with_probe("timeout = '5m'\npool.warm = 0\nmemory = '64MiB'");
    server.allow_warning("out of memory");
    for greed in ["len(b'x' * (200 << 20))", "sh('head -c 200M /dev/zero | tail') and time.sleep(600)"] {
        server.try_eval(greed).expect_error(502, "function_failed", "out of memory at 64MiB");
    }
    assert_eq!(server.eval("len(b'x' * (40 << 20))"), 40 << 20);
}
