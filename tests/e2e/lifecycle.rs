//! Starting, stopping and crashing the server, and what its data dir keeps.

use std::fs;
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Stdio;

use hearth_harness::{eventually, fresh_postgres_database};
use rustix::process::Signal;

use crate::observability::{await_log, function_log};
use crate::runtime::link_own_cache;
use crate::*;

/// Restarts the server with both of its caches deleted. Its function, base snapshot, key and logs must remain.
fn assert_state_survives_a_restart(mut server: Server) {
    let download_cache = link_own_cache(&mut server);
    server.start().deploy("").success();
    let birth = server.eval("print('before') or BIRTH");
    let key = server.key.clone();

    server.stop();
    fs::remove_dir_all(server.data.join("cache")).unwrap();
    fs::remove_dir_all(&download_cache).unwrap();
    server.start();

    assert_eq!(server.eval("BIRTH"), birth);
    assert_eq!(server.key, key);
    assert_contains(&function_log(&server, "probe"), "stdout before");
    assert!(!download_cache.exists());
}

#[test]
fn on_sqlite_a_restart_needs_no_cache() {
    assert_state_survives_a_restart(unstarted());
}

#[test]
fn on_postgres_a_restart_needs_no_cache() {
    let mut server = unstarted();
    server.set_variable("HEARTH_DATABASE", fresh_postgres_database());
    assert_state_survives_a_restart(server);
}

/// Returns the folder of the store's one object of this kind.
fn only_object(server: &Server, kind: &str) -> PathBuf {
    let mut objects = server.stored(kind);
    assert_eq!(objects.len(), 1, "{objects:?}");
    objects.remove(0)
}

/// Starts a server whose probe needs its base snapshot for every request.
fn with_cold_probe() -> Server {
    let mut server = with_probe(&format!("{UNUSED}pool.warm = 0"));
    server.allow_warning("the base snapshot");
    server
}

/// Asserts that the next request is served by a boot, and that a new base snapshot is then built and kept.
fn assert_rebuilds_base_snapshot(server: &mut Server) {
    assert_eq!(server.get("/fn/probe").expect(200).header("hearth-start"), "boot");
    await_log(server, "probe", "has been rebuilt");
    let rebuilt = server.try_eval("BIRTH").expect(200);
    assert_eq!(rebuilt.header("hearth-start"), "restore");
    assert_eq!(server.stop().start().eval("BIRTH"), rebuilt.json(), "the new snapshot was not kept");
    assert_eq!(function_log(server, "probe").matches("has been rebuilt").count(), 1);
    only_object(server.stop(), "snapshot");
}

#[test]
fn a_missing_base_snapshot_is_rebuilt() {
    let mut server = with_cold_probe();
    fs::remove_dir_all(only_object(server.stop(), "snapshot")).unwrap();
    assert_rebuilds_base_snapshot(server.start());
}

#[test]
fn a_base_snapshot_that_is_damaged_in_the_store_is_rebuilt() {
    let mut server = with_cold_probe();
    let pack = only_object(server.stop(), "snapshot").join("pack-0");
    let mut bytes = fs::read(&pack).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(pack, bytes).unwrap();
    assert_rebuilds_base_snapshot(server.start());
}

#[test]
fn a_base_snapshot_that_is_damaged_in_the_cache_is_rebuilt() {
    let mut server = with_cold_probe();
    // After a restart and a request, the cache holds the snapshot as it was unpacked from the store.
    server.stop().start().eval("1");
    for folder in fs::read_dir(server.data.join("cache/scratch")).unwrap() {
        let image = folder.unwrap().path().join("checkpoint.img");
        if image.exists() {
            fs::write(image, "rubbish").unwrap();
        }
    }
    assert_rebuilds_base_snapshot(&mut server);
}

#[test]
fn a_function_whose_code_is_lost_asks_for_a_new_deploy() {
    let mut server = with_cold_probe();
    let code = only_object(server.stop(), "code");
    fs::remove_dir_all(code).unwrap();
    server.allow_warning("deploy it again").start();
    server.get("/fn/probe").expect_error(503, "unavailable", "deploy it again");
}

#[test]
fn a_stopping_server_serves_open_requests_until_a_second_signal() {
    let mut server = with_probe("");
    let answer_after_body = format!(r"{STREAM}; read(5); write(b'2\r\nok\r\n0\r\n\r\n')");
    let mut finishing = server.script("POST", &[("Transfer-Encoding", "chunked")], &answer_after_body);
    finishing.head().expect(200);
    let mut endless = server.occupy();

    server.allow_warning("cut off").signal(Signal::TERM);
    eventually(|| TcpStream::connect(&server.address).is_err(), |&is_refused| is_refused);
    assert_eq!(finishing.write(b"0\r\n\r\n").chunk().unwrap(), b"ok");
    assert_eq!(finishing.chunk().unwrap(), b"");

    // This sends the second signal.
    server.stop();
    assert!(endless.chunk().is_err());
}

#[test]
fn sigterm_during_a_deploy_leaves_nothing_behind() {
    let mut server = started();
    let folder = server.folder("slow", &[("hearth.toml", "command = 'sleep 600'")]);
    let mut deploy = server.command(&["deploy", folder.to_str().unwrap()]).stderr(Stdio::null()).spawn().unwrap();
    eventually(|| server.sandboxes(), |sandboxes| !sandboxes.is_empty());
    deploy.kill().unwrap();
    deploy.wait().unwrap();

    server.stop().start();
    server.get("/fn/slow").expect_error(404, "not_found", "no function");
}

#[test]
fn a_second_server_is_refused_without_harm_to_the_first() {
    let server = with_probe("");
    server.cli(&["serve"]).failure(1, "another server is already using the data dir");
    assert_eq!(server.cli(&["invoke", "probe", "/eval", "-d", "1 + 1"]).success(), "2");
}

#[test]
fn a_folder_that_is_not_hearths_is_refused_as_a_data_dir() {
    let server = unstarted();
    let foreign = server.folder("foreign", &[("cache/precious", "kept")]);
    server.cli(&["serve", "--data-dir", foreign.to_str().unwrap()]).failure(1, "its `cache` is not Hearth's");
    assert!(foreign.join("cache/precious").exists());
}

#[test]
fn an_address_that_is_in_use_is_refused() {
    let server = started();
    let second = server.cli(&["serve", "--data-dir", "other", "--listen", &server.address]);
    second.failure(1, "give another HOST:PORT with --listen");
}

fn assert_clears_up_after_a_crash(mut server: Server) {
    const WARM: usize = 3;
    let assert_has_only_its_pool = |server: &Server| {
        server.await_warm("probe", WARM);
        assert_eq!(server.sentries().len(), WARM);
        assert_eq!(server.sandboxes().len(), WARM);
    };
    server.start().deploy(&format!("pool.warm = {WARM}")).success();
    let _busy = server.occupy();
    eventually(|| server.pool("probe"), |pool| pool["warm"] == WARM);

    let orphans = server.crash().sentries();
    assert_eq!(orphans.len(), WARM + 1);
    assert_has_only_its_pool(server.start());
    assert!(orphans.iter().all(|orphan| !orphan.is_alive()));

    // The second crash comes in the middle of the pool's first restores.
    server.stop().start();
    eventually(|| server.sandboxes(), |sandboxes| !sandboxes.is_empty());
    assert_has_only_its_pool(server.crash().start());
    assert_eq!(server.get("/fn/probe").expect(200).header("hearth-start"), "warm");
}

#[test]
fn the_next_start_clears_up_after_kill_9() {
    assert_clears_up_after_a_crash(unstarted());
}

#[test]
fn the_next_start_clears_up_after_kill_9_for_an_ordinary_user() {
    let mut server = unstarted();
    server.drop_privileges();
    assert_clears_up_after_a_crash(server);
}
