//! Starting, stopping and crashing the server, and what its data dir keeps.

use std::fs;
use std::path::PathBuf;

use hearth_harness::{eventually, fresh_postgres_database};
use rustix::process::Signal;

use crate::*;

fn only_object(server: &Server, kind: &str) -> PathBuf {
    let mut objects = server.stored(kind);
    assert_eq!(objects.len(), 1, "{objects:?}");
    objects.remove(0)
}

fn survives_a_restart(mut server: Server) {
    let base = server.use_own_cache();
    let cached = &server.installed()[1];
    std::os::unix::fs::symlink(cached, &base).unwrap();
    server.start().deploy("").success();
    let birth = server.eval("print('before') or BIRTH");
    let key = server.key.clone();
    server.stop();
    // Neither cache holds anything that the data dir needs.
    fs::remove_dir_all(server.data.join("cache")).unwrap();
    fs::remove_dir_all(base.parent().unwrap()).unwrap();
    server.start();
    assert_eq!((server.eval("BIRTH"), &server.key), (birth, &key));
    assert!(server.cli(&["logs", "probe"]).success().contains("stdout before"));
    assert!(!base.parent().unwrap().exists());
}

#[test]
fn functions_snapshots_keys_and_logs_survive_a_restart_on_sqlite() {
    survives_a_restart(unstarted());
}

#[test]
fn functions_snapshots_keys_and_logs_survive_a_restart_on_postgres() {
    let mut server = unstarted();
    server.set_variable("HEARTH_DATABASE", fresh_postgres_database());
    survives_a_restart(server);
}

#[test]
fn a_missing_or_damaged_base_snapshot_means_a_boot_and_a_rebuild() {
    let mut server = with_probe(&format!("{UNUSED}pool.warm = 0"));
    server.allow_warning("the base snapshot");
    let damages: [&dyn Fn(&mut Server); 3] = [
        &|server| {
            fs::remove_dir_all(only_object(server.stop(), "snapshot")).unwrap();
            server.start();
        },
        &|server| {
            let pack = only_object(server.stop(), "snapshot").join("pack-0");
            let mut bytes = fs::read(&pack).unwrap();
            let middle = bytes.len() / 2;
            bytes[middle] ^= 1;
            fs::write(pack, bytes).unwrap();
            server.start();
        },
        &|server| {
            let unpacked = fs::read_dir(server.data.join("cache/scratch"))
                .unwrap()
                .map(|folder| folder.unwrap().path().join("checkpoint.img"));
            unpacked.filter(|image| image.exists()).for_each(|image| fs::write(image, "rubbish").unwrap());
        },
    ];
    for (round, damage) in damages.into_iter().enumerate() {
        damage(&mut server);
        assert_eq!(server.get("/fn/probe").expect(200).header("hearth-start"), "boot");
        eventually(
            || server.cli(&["logs", "probe"]).success(),
            |log| log.matches("has been rebuilt").count() == round + 1,
        );
        let rebuilt = server.try_eval("BIRTH").expect(200);
        assert_eq!(rebuilt.header("hearth-start"), "restore");
        assert_eq!(server.stop().start().eval("BIRTH"), rebuilt.json(), "the new snapshot was not kept");
    }
    fs::remove_dir_all(only_object(server.stop(), "code")).unwrap();
    server.allow_warning("deploy it again").start().get("/fn/probe").expect_error(
        503,
        "unavailable",
        "deploy it again",
    );
}

#[test]
fn sigterm_lets_a_request_finish_and_a_second_signal_cuts_off_the_rest() {
    let mut server = with_probe("");
    let mut finishing = server.script(
        "POST",
        &[("Transfer-Encoding", "chunked")],
        &format!(r"{STREAM}; read(5); write(b'2\r\nok\r\n0\r\n\r\n')"),
    );
    finishing.head().expect(200);
    let mut endless = server.occupy();
    server.allow_warning("cut off").signal(Signal::TERM);
    eventually(|| std::net::TcpStream::connect(&server.address).is_err(), |&refused| refused);
    assert_eq!(finishing.write(b"0\r\n\r\n").chunk().unwrap(), b"ok");
    assert_eq!(finishing.chunk().unwrap(), b"");
    server.stop();
    assert!(endless.chunk().is_err());
}

#[test]
fn sigterm_during_a_deploy_leaves_nothing_behind() {
    let mut server = started();
    let folder = server.folder("slow", &[("hearth.toml", "command = 'sleep 600'")]);
    let mut deploy =
        server.command(&["deploy", folder.to_str().unwrap()]).stderr(std::process::Stdio::null()).spawn().unwrap();
    eventually(|| server.sandboxes(), |sandboxes| !sandboxes.is_empty());
    deploy.kill().and_then(|()| deploy.wait()).unwrap();
    server.stop().start().get("/fn/slow").expect_error(404, "not_found", "no function");
}

#[test]
fn a_second_server_and_a_folder_that_is_not_hearths_are_refused() {
    let server = with_probe("");
    server.cli(&["serve"]).failure(1, "another server is already using the data dir");
    assert_eq!(server.cli(&["invoke", "probe", "/eval", "-d", "1 + 1"]).success(), "2");

    let foreign = server.folder("foreign", &[("cache/precious", "kept")]);
    server.cli(&["serve", "--data-dir", foreign.to_str().unwrap()]).failure(1, "its `cache` is not Hearth's");
    assert!(foreign.join("cache/precious").exists());
    server
        .cli(&["serve", "--data-dir", "other", "--listen", &server.address])
        .failure(1, "give another HOST:PORT with --listen");
}

fn clears_up_after_a_crash(mut server: Server) {
    server.start().deploy("pool.warm = 3").success();
    let _busy = server.occupy();
    eventually(|| server.pool("probe"), |pool| pool["warm"] == 3);
    let orphans = server.crash().sentries();
    assert_eq!(orphans.len(), 4);
    server.start().await_warm("probe", 3);
    assert!(orphans.iter().all(|orphan| !orphan.is_alive()));
    assert_eq!((server.sentries().len(), server.sandboxes().len()), (3, 3));

    // Now in the middle of the pool's first restores.
    server.stop().start();
    eventually(|| server.sandboxes(), |sandboxes| !sandboxes.is_empty());
    server.crash().start().await_warm("probe", 3);
    assert_eq!((server.sentries().len(), server.sandboxes().len()), (3, 3));
    assert_eq!(server.get("/fn/probe").expect(200).header("hearth-start"), "warm");
}

#[test]
fn the_next_start_clears_up_after_kill_9() {
    clears_up_after_a_crash(unstarted());
}

#[test]
fn the_next_start_clears_up_after_kill_9_for_an_ordinary_user() {
    let mut server = unstarted();
    server.drop_privileges();
    clears_up_after_a_crash(server);
}
