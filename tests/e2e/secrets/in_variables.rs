//! `[secret_env]`, which puts a secret into a function's variables, and so into its base snapshot.

use hearth_harness::eventually;

use super::*;

const SETTINGS: &str = "isolation = 'request'\npool.warm = 0\nsecret_env.PASSWORD = 'db'";
const READ: &str = "os.environ['PASSWORD']";

fn bind_to_a_host(server: &Server) -> Reply {
    server.api("PUT /secrets/db", json!({"value": "x", "hosts": ["db.test"]}))
}

#[test]
fn a_secret_that_does_not_exist_fails_the_deploy() {
    started().deploy(SETTINGS).failure(1, "`secret_env.PASSWORD`: there is no secret \"db\"");
}

#[test]
fn a_secret_that_is_bound_to_hosts_fails_the_deploy() {
    let server = started();
    bind_to_a_host(&server).expect(200);
    server.deploy(SETTINGS).failure(1, "cannot enter a sandbox");
}

/// What was seen, in this order, as a function's secret went from `first-password` to `second-password`.
struct Rotation {
    in_request: Value,
    in_session: Value,
    in_command: String,
    binding: Reply,
    removal: Output,
    in_later_request: Value,
    in_old_session: Value,
    old_base_snapshot_remains: bool,
    database_has_plain_text: bool,
    after_restart: Reply,
}

static ROTATION: Shared<Rotation> = Shared::new(|| {
    let mut server = started();
    // An empty list of hosts undoes a binding.
    bind_to_a_host(&server).expect(200);
    server.api("PUT /secrets/db", json!({"value": "first-password", "hosts": []})).expect(200);
    server.deploy(SETTINGS).success();
    let in_request = server.eval(READ);
    let in_session = server.in_session("a", READ);
    let in_command = server.run(&server.session("a"), "echo $PASSWORD");
    let binding = bind_to_a_host(&server);
    let removal = server.cli(&["secret", "rm", "db"]);

    let old_base_snapshot = server.stored("snapshot").remove(0);
    set_secret(&server, "db", "second-password");
    let in_later_request = server.eval(READ);
    let in_old_session = server.in_session("a", READ);
    eventually(|| server.try_eval(READ), |reply| reply.header("hearth-start") == "restore");
    Rotation {
        in_request,
        in_session,
        in_command,
        binding,
        removal,
        in_later_request,
        in_old_session,
        old_base_snapshot_remains: old_base_snapshot.join("manifest").exists(),
        database_has_plain_text: is_found("-password", &server.data.join("hearth.db-wal")),
        after_restart: server.stop().start().try_eval(READ),
    }
});

#[test]
fn every_process_of_the_function_gets_the_variable() {
    let rotation = ROTATION.get();
    assert_eq!(rotation.in_request, "first-password");
    assert_eq!(rotation.in_session, "first-password");
    assert_eq!(rotation.in_command, "first-password\n");
}

#[test]
fn a_secret_in_use_cannot_be_bound_to_hosts() {
    ROTATION.get().binding.expect_error(409, "conflict", "[secret_env]");
}

#[test]
fn a_secret_in_use_cannot_be_removed() {
    ROTATION.get().removal.failure(1, "deploy it without that first");
}

#[test]
fn a_rotation_reaches_only_new_sandboxes() {
    let rotation = ROTATION.get();
    assert_eq!(rotation.in_later_request, "second-password");
    assert_eq!(rotation.in_old_session, "first-password");
}

#[test]
fn a_rotation_replaces_the_stored_base_snapshot() {
    let rotation = ROTATION.get();
    assert!(!rotation.old_base_snapshot_remains);
    let reply = rotation.after_restart.clone().expect(200);
    assert_eq!(reply.json(), "second-password");
    assert_eq!(reply.header("hearth-start"), "restore");
}

#[test]
fn the_database_never_has_the_plain_value() {
    assert!(!ROTATION.get().database_has_plain_text);
}
