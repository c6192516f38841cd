//! `hearth migrate`, which copies a single host's records to PostgreSQL and its store to S3.

use std::fs;

use hearth_harness::{S3Server, Shared, fresh_postgres_database};
use serde_json::json;

use super::{WEBHOOK, deliver};
use crate::outside::{SECRET, set_secret};
use crate::queue::accepted;
use crate::*;

/// Shows that a session has its memory, its template and its secret.
const DESCRIBE: &str = "[BIRTH, sh('cat /note'), os.environ['TOKEN']]";
/// An expression whose value has characters that the two databases store differently.
const AWKWARD_TEXT: &str = "'\u{e9}\\0'";

/// A single host that was migrated, and the first host of the cluster that it became. Both are running.
struct Migrated {
    original: Server,
    newcomer: Server,
    /// The value of [`DESCRIBE`] in the session `a` before the migration, and on the newcomer.
    session_before: Value,
    session_after: Value,
    /// The status with which the newcomer answered a call with a key that was created before the migration.
    member_status: u16,
    /// The id of a webhook's invocation before the migration, and the id that the newcomer gave to the same delivery.
    delivery_before: String,
    delivery_after: String,
    /// The response to that invocation, as the newcomer had it.
    stored_response: Value,
    attempts: Attempts,
    /// The output of `hearth serve` with the cluster's store, but not its database.
    serve_without_database: Output,
    /// The same, in the newcomer's data dir.
    serve_newcomer_without_database: Output,
    /// It is dropped last, because the newcomer needs its store to stop.
    _s3: S3Server,
}

/// The output of each run of `hearth migrate`, in order.
struct Attempts {
    while_serving: Output,
    while_s3_is_down: Output,
    with_a_damaged_store: Output,
    successful: Output,
    repeated: Output,
}

static MIGRATED: Shared<Migrated> = Shared::new(|| {
    let mut original = started();
    set_secret(&original, "hook", SECRET);
    set_secret(&original, "env", SECRET);
    original.build("tools", "from = 'base'\nsteps = ['echo built > /note']").success();
    original.deploy(&format!("template = 'tools'\npool.warm = 0\nsecret_env.TOKEN = 'env'\n{WEBHOOK}")).success();
    let session_before = json!([original.in_session("a", "BIRTH"), "built\n", SECRET]);
    let member_key = original.cli(&["key", "create"]).success();
    let delivery_before = accepted(deliver(&original.address, "1", None, AWKWARD_TEXT));
    original.answer(&delivery_before);

    let database = fresh_postgres_database();
    let mut s3 = S3Server::started();
    let attempts = migrate_in_every_state(&mut original, &database, &mut s3);

    let mut newcomer = original.sibling();
    s3.configure(&mut newcomer);
    newcomer.set_variable("HEARTH_DATABASE", &database);
    newcomer.set_variable("HEARTH_MASTER_KEY_FILE", original.data.join("master-key")).start();
    let session_after = newcomer.in_session("a", DESCRIBE);
    let member_status = newcomer.wire().exchange("GET /fn/probe", &[("X-API-Key", member_key.trim())], b"").status;
    let delivery_after = accepted(deliver(&newcomer.address, "1", None, AWKWARD_TEXT));
    let stored_response = newcomer.answer(&delivery_before);

    let mut without_database = original.sibling();
    s3.configure(&mut without_database);
    let serve_without_database = without_database.cli(&["serve", "--data-dir", "fresh"]);
    let newcomers_data = newcomer.stop().data.to_str().unwrap();
    let serve_newcomer_without_database = without_database.cli(&["serve", "--data-dir", newcomers_data]);

    // Whatever the cluster does from here on must not harm the original.
    newcomer.start().cli(&["function", "rm", "probe", "--force"]).success();
    original.start();
    Migrated {
        original,
        newcomer,
        session_before,
        session_after,
        member_status,
        delivery_before,
        delivery_after,
        stored_response,
        attempts,
        serve_without_database,
        serve_newcomer_without_database,
        _s3: s3,
    }
});

/// Runs `hearth migrate` in each state in which it must fail, and once in which it must succeed. Stops the server.
fn migrate_in_every_state(server: &mut Server, database: &str, s3: &mut S3Server) -> Attempts {
    let [(_, store), (_, endpoint), credentials @ ..] = s3.variables();
    let migrate = |server: &Server| {
        let mut command = server.command(&["migrate", "--to-database", database, "--to-store", &store]);
        Output::of(command.args(["--to-endpoint", &endpoint]).envs(credentials.clone()))
    };

    let while_serving = migrate(server);
    server.stop();

    s3.stop();
    let while_s3_is_down = migrate(server);
    s3.start();

    let pack = fs::read_dir(&server.stored("code")[0]).unwrap().map(|file| file.unwrap().path()).max().unwrap();
    let whole_pack = fs::read(&pack).unwrap();
    fs::write(&pack, &whole_pack[..whole_pack.len() - 9]).unwrap();
    let with_a_damaged_store = migrate(server);
    fs::write(&pack, whole_pack).unwrap();

    let successful = migrate(server);
    assert_eq!(successful.code, 0, "{successful:?}");
    Attempts { while_serving, while_s3_is_down, with_a_damaged_store, successful, repeated: migrate(server) }
}

#[test]
fn a_migration_needs_a_stopped_server() {
    MIGRATED.get().attempts.while_serving.failure(1, "stop the server first");
}

#[test]
fn a_migration_copies_no_record_if_the_store_cannot_be_copied() {
    MIGRATED.get().attempts.while_s3_is_down.failure(1, "no record was copied");
}

#[test]
fn a_migration_finds_a_damaged_object() {
    MIGRATED.get().attempts.with_a_damaged_store.failure(1, "is damaged");
}

#[test]
fn a_migration_reports_that_it_checked_its_copy() {
    assert!(MIGRATED.get().attempts.successful.stdout.starts_with("Copied and checked"));
}

#[test]
fn a_migration_refuses_a_database_that_is_in_use() {
    MIGRATED.get().attempts.repeated.failure(1, "in that database already");
}

#[test]
fn the_cluster_has_the_same_keys() {
    let migrated = MIGRATED.get();
    assert_eq!(migrated.newcomer.key, migrated.original.key);
    assert_eq!(migrated.member_status, 200);
}

#[test]
fn the_cluster_wakes_a_session_as_it_was() {
    let migrated = MIGRATED.get();
    assert_eq!(migrated.session_after, migrated.session_before);
}

#[test]
fn the_cluster_recognizes_an_earlier_delivery() {
    let migrated = MIGRATED.get();
    assert_eq!(migrated.delivery_after, migrated.delivery_before);
}

#[test]
fn the_cluster_has_an_earlier_invocations_response() {
    assert_eq!(MIGRATED.get().stored_response, "\u{e9}\0");
}

#[test]
fn the_clusters_store_cannot_be_used_without_its_database() {
    MIGRATED.get().serve_without_database.failure(1, "whose records are in another database");
}

#[test]
fn a_cluster_hosts_data_dir_cannot_be_used_without_its_database() {
    MIGRATED.get().serve_newcomer_without_database.failure(1, "is a host of a cluster");
}

#[test]
fn the_original_host_still_works_after_a_migration() {
    let migrated = MIGRATED.get();
    assert_eq!(migrated.original.in_session("a", DESCRIBE), migrated.session_before);
}

#[test]
fn a_single_host_lists_itself_as_a_node() {
    let server = &MIGRATED.get().original;
    assert_contains(&server.cli(&["node", "list"]).success(), &server.node());
}

#[test]
fn a_single_host_cannot_be_drained() {
    let server = &MIGRATED.get().original;
    server.cli(&["node", "drain", &server.node()]).failure(1, "no other host");
}
