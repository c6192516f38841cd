//! Which runsc a server gets, and what it makes of an earlier server's leftovers.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use hearth_harness::{Helper, Shared};
use serde_json::json;

use crate::*;

/// Gives the server a download cache of its own, with runsc and a link to the base template. Returns that folder.
pub fn link_own_cache(server: &mut Server) -> PathBuf {
    let base_template = server.use_own_cache();
    std::os::unix::fs::symlink(&server.installed()[1], &base_template).unwrap();
    base_template.parent().unwrap().into()
}

fn run_script(script: &str, arguments: &[&Path]) {
    Output::of(Command::new("sh").args(["-ec", script, "sh"]).args(arguments)).success();
}

/// Copies a real runsc and its helper programs into `folder`, with another date in their version.
fn copy_with_date(runsc: &Path, folder: &Path, date: &str) {
    let script = r#"
        old=$("$1" --version | grep -Eom1 '[0-9]{8}')
        mkdir -p "$2/gvisor-bin"
        cd "$(dirname "$1")"
        for file in runsc gvisor-bin/*; do
            [ -f "$file" ] || continue
            LC_ALL=C sed "s/$old/$3/g" "$file" > "$2/$file"
            chmod +x "$2/$file"
        done
        touch "$2/gvisor-bin/unused""#;
    run_script(script, &[runsc, folder, Path::new(date)]);
}

/// Packs `programs` as gVisor does, and returns the archive. Its grandparent folder stands for the release's URL.
fn pack_release(programs: &Path) -> PathBuf {
    let folder = programs.with_file_name("release").join(std::env::consts::ARCH);
    let script = r#"
        mkdir -p "$2"
        cd "$2"
        tar -I 'zstd -1' -cf gvisor.tar.zstd -C "$1" runsc gvisor-bin
        sha512sum gvisor.tar.zstd > gvisor.tar.zstd.sha512"#;
    run_script(script, &[programs, &folder]);
    folder.join("gvisor.tar.zstd")
}

/// Serves the release that `pack_release` has put into the server's folder. Returns the mock and the release's URL.
fn serve_release(server: &Server) -> (Helper, String) {
    let mock = Helper::start(server, &["python3", "-um", "http.server", "--bind", "127.0.0.1", "0"], "(http://");
    let url = format!("http://{}/release", mock.address.split('/').next().unwrap());
    (mock, url)
}

/// Makes a server whose cache holds a runsc of July 2024, and which finds no other on `PATH`.
fn with_old_runsc() -> Server {
    let mut server = unstarted();
    let cache = link_own_cache(&mut server);
    let _ = fs::remove_dir_all(cache.join("gvisor-bin"));
    copy_with_date(&server.default_runsc(), &cache, "20240729");
    server.set_variable("PATH", "/nonexistent");
    server
}

#[test]
fn doctor_warns_of_an_old_runsc() {
    let server = with_old_runsc();
    // Without a base template, the doctor starts no trial sandbox, which saves time.
    fs::remove_file(server.root.path().join("cache").join(server.installed()[1].file_name().unwrap())).unwrap();
    let report: Value = serde_json::from_str(&server.cli(&["doctor", "--json"]).stdout).unwrap();
    let finding = report["items"].as_array().unwrap().iter().find(|item| item["check"] == "runsc").unwrap();
    assert_eq!(finding["status"], "warning");
    assert!(finding["detail"].as_str().unwrap().contains("lacks security fixes"), "{finding}");
}

/// What was seen as a server started on an old runsc, and then again once it could fetch gVisor's release.
/// With `TEST_RUNSC`, the release holds that runsc, so two real builds meet.
struct Upgrade {
    log_without_release: String,
    log_with_release: String,
    birth_under_old_runsc: Value,
    /// The next count and the `BIRTH` of the session that was suspended under the old runsc.
    old_session: Value,
    birth_of_new_session: Value,
    toolkits: usize,
}

static UPGRADE: Shared<Upgrade> = Shared::new(|| {
    let mut server = with_old_runsc();
    server.start().deploy("pool.warm = 0").success();
    let birth_under_old_runsc = server.in_session("a", "[next(counter), BIRTH]")[1].take();
    let log_without_release = server.stop().log();

    let programs = server.root.path().join("programs");
    copy_with_date(&server.installed()[0], &programs, "20990105");
    pack_release(&programs);
    let (_mock, url) = serve_release(&server);
    server.set_variable("HEARTH_GVISOR__RELEASE_URL", url).allow_warning("another build of gvisor").start();
    Upgrade {
        log_with_release: server.log()[log_without_release.len()..].into(),
        log_without_release,
        birth_under_old_runsc,
        old_session: server.in_session("a", "[next(counter), BIRTH]"),
        birth_of_new_session: server.in_session("b", "BIRTH"),
        toolkits: server.stored("toolkit").len(),
    }
});

#[test]
fn a_server_that_cannot_fetch_the_release_warns_of_that() {
    let log = &UPGRADE.get().log_without_release;
    let is_warning = |line: &str| line.contains(" WARN ") && line.contains("current release could not be fetched");
    assert!(log.lines().any(is_warning), "{log}");
}

#[test]
fn a_server_leaves_an_old_runsc_once_it_can_fetch_the_release() {
    let upgrade = UPGRADE.get();
    assert!(!upgrade.log_with_release.contains("lacks security fixes"));
    assert_ne!(upgrade.birth_of_new_session, upgrade.birth_under_old_runsc);
}

#[test]
fn a_session_of_the_old_runsc_still_wakes() {
    let upgrade = UPGRADE.get();
    assert_eq!(upgrade.old_session, json!([1, upgrade.birth_under_old_runsc]));
    assert_eq!(upgrade.toolkits, 2);
}

/// Runs the container image's `install-runsc` on a release, after `tamper` has seen the release's archive.
/// Returns the exit code, and whether runsc and its helper program were installed.
fn install_release(tamper: impl Fn(&Path)) -> (i32, [bool; 2]) {
    let server = unstarted();
    tamper(&pack_release(&server.folder("../programs", &[("runsc", "a"), ("gvisor-bin/gvisor_sentry", "b")])));
    let (_mock, url) = serve_release(&server);
    let folder = server.root.path().join("installed");
    fs::create_dir(&folder).unwrap();

    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/install-runsc"));
    let code = Output::of(script.arg(&folder).arg(&url).env("no_proxy", "127.0.0.1")).code;
    (code, ["runsc", "gvisor-bin/gvisor_sentry"].map(|file| folder.join(file).exists()))
}

#[test]
fn the_image_gets_a_release_with_its_helper_programs() {
    assert_eq!(install_release(|_| {}), (0, [true, true]));
}

#[test]
fn the_image_gets_nothing_of_a_release_whose_checksum_differs() {
    let change_checksum = |archive: &Path| {
        fs::write(archive.with_extension("zstd.sha512"), format!("{}  gvisor.tar.zstd\n", "0".repeat(128))).unwrap();
    };
    assert_eq!(install_release(change_checksum), (1, [false, false]));
}

/// Runs `deploy/install-firecracker` on a release whose checksum is `sha256`, or else the right one. Returns the exit
/// code, and whether Firecracker and its jailer were installed.
fn install_firecracker(sha256: Option<&str>) -> (i32, [bool; 2]) {
    let server = unstarted();
    let names = ["firecracker-v1-x86_64", "firecracker-v1-x86_64.debug", "jailer-v1-x86_64"];
    let folder = server.folder("release-v1-x86_64", &names.map(|name| (name, name)));
    let pack = "tar -czf release -C functions release-v1-x86_64 && sha256sum release";
    let digest = Output::of(Command::new("sh").args(["-ec", pack]).current_dir(&server.root)).success();
    let (_mock, url) = serve_release(&server);

    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/install-firecracker"));
    script.arg(&folder).arg(url).arg(sha256.unwrap_or(&digest[..64])).env("no_proxy", "127.0.0.1");
    (Output::of(&mut script).code, ["firecracker", "jailer"].map(|file| folder.join(file).exists()))
}

#[test]
fn the_image_gets_firecracker_and_its_jailer() {
    assert_eq!(install_firecracker(None), (0, [true, true]));
}

#[test]
fn the_image_gets_no_firecracker_whose_checksum_differs() {
    assert_eq!(install_firecracker(Some(&"0".repeat(64))), (1, [false, false]));
}

/// Silo's image has the program `silo`, and no `minio`.
#[test]
fn the_compose_file_starts_silo_with_its_bucket() {
    let compose = include_str!("../../deploy/compose.yaml");
    assert_contains(compose, "image: ${MINIO_IMAGE:-pgsty/silo:");
    let entrypoint = compose.lines().find(|line| line.contains("entrypoint:")).unwrap().split('"').nth(1).unwrap();
    let script = entrypoint.replace("$$", "$").replace("/data", "data");
    let server = unstarted();
    std::os::unix::fs::symlink("/bin/echo", server.root.path().join("silo")).unwrap();

    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", &script]).current_dir(&server.root).env("PATH", ".:/bin");

    assert_eq!(Output::of(&mut shell).success(), "server data\n");
    assert!(server.data.join("hearth").is_dir());
}

#[test]
fn what_runsc_mounts_does_not_appear_on_the_host() {
    let mut server = unstarted();
    // Current releases make this mount. The script makes it for older ones too.
    let script = format!(
        "#!/bin/sh\ncase \"$*\" in *--detach*) touch null-netns && mount --bind /proc/self/ns/net null-netns;; esac\n\
         exec {} \"$@\"\n",
        server.installed()[0].display()
    );
    let runsc = server.folder("bin", &[("runsc", &script), ("gvisor-bin/unused", "")]).join("runsc");
    fs::set_permissions(&runsc, Permissions::from_mode(0o755)).unwrap();
    server.set_variable("HEARTH_GVISOR__BINARY", runsc).start().create(json!({"memory": "128MiB"}));
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    assert!(!mounts.contains(server.data.to_str().unwrap()), "{mounts}");
}

/// This can fail only on a newer runsc than the default, which `TEST_RUNSC` names.
#[test]
fn an_idle_process_survives_many_pauses_in_a_row() {
    let server = with_probe("pool.warm = 0");
    server.in_session("a", "next(counter)");
    let session = server.session("a");
    for _ in 0..10 {
        server.act(&session, "pause");
        server.act(&session, "resume");
    }
    assert_eq!(server.in_session("a", "[next(counter), sh('echo alive')]"), json!([1, "alive\n"]));
}

#[test]
fn a_live_session_whose_code_is_lost_does_not_keep_the_server_from_starting() {
    let mut server = with_probe("pool.warm = 0");
    server.in_session("a", "1");
    let session = server.session("a");
    let other = server.create(json!({"memory": "128MiB"}));

    server.crash();
    for code in server.stored("code") {
        fs::remove_dir_all(server.data.join("layers").join(code.file_name().unwrap())).unwrap();
        fs::remove_dir_all(code).unwrap();
    }
    server.allow_warning("missing from the store").start();

    assert_eq!(server.show(&session)["state"], "failed");
    assert_eq!(server.run(&other, "echo adopted"), "adopted\n");
}
