//! `hearth backup` and `hearth restore`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use hearth_harness::eventually;
use serde_json::json;

use crate::outside::{SECRET, set_secret};
use crate::*;

#[test]
fn a_running_servers_backup_becomes_a_whole_server_and_a_damaged_one_nothing() {
    let server = started();
    set_secret(&server, "key", SECRET);
    server.deploy("pool.warm = 0\nsecret_env.TOKEN = 'key'").success();
    let birth = server.in_session("saved", "[next(counter), BIRTH]")[1].take();
    server.act(&server.session("saved"), "suspend");
    server.in_session("live", "1");
    let file = server.root.path().join("backup.tar");
    let name = file.to_str().unwrap();
    server.cli(&["backup", name]).success();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    server.cli(&["backup", name]).failure(1, "exists");
    fs::write(server.root.path().join("other-key"), "77".repeat(32)).unwrap();
    for (variable, value, words) in
        [("HEARTH_MASTER_KEY_FILE", "other-key", "not this server's"), ("HEARTH_URL", "http://a.test", "cannot use")]
    {
        Output::of(server.command(&["backup", "new.tar"]).env(variable, value)).failure(1, words);
    }
    server.cli(&["backup", "-"]).failure(2, "not a pipe");
    server.cli(&["restore", name]).failure(1, "is not empty");

    // While a backup holds this lock, what it has listed stays.
    let lock = fs::File::open(server.data.join("store")).unwrap();
    lock.lock().unwrap();
    server.cli(&["function", "rm", "probe", "--force"]).success();
    assert_eq!(server.stored("snap").len(), 1);
    drop(lock);
    server.delete(&server.create(json!({})));
    eventually(|| server.stored("snap"), Vec::is_empty);

    let mut copy = unstarted();
    let mut bytes = fs::read(&file).unwrap();
    let restore = |bytes: &[u8]| fs::write(&file, bytes).map(|()| copy.cli(&["restore", name])).unwrap();
    let middle = bytes.len() / 2;
    restore(b"hello").failure(1, "not a file that `hearth backup` wrote");
    restore(&bytes[..middle]).failure(1, "cut short");
    let flip = |bytes: &mut [u8]| bytes[middle..][..64].iter_mut().for_each(|byte| *byte = !*byte);
    flip(&mut bytes);
    restore(&bytes).failure(1, "damaged");
    flip(&mut bytes);
    restore(&bytes).success();
    assert_eq!(copy.allow_warning("it was gone when the server started").start().key, server.key);
    assert_eq!(copy.in_session("saved", "[next(counter), BIRTH]"), json!([1, birth]));
    assert_eq!(copy.try_in_session("live", "1").expect(200).header("hearth-recovered"), "none");
    assert_eq!(copy.eval("os.environ['TOKEN']"), SECRET);
}
