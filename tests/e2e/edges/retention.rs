//! How long the queue keeps an invocation, and how much it keeps.

use hearth_harness::{Shared, eventually};

use crate::queue::ASYNC;
use crate::*;

const WEEK_IN_MINUTES: u32 = 7 * 24 * 60;

/// A server whose database was edited while it was stopped. The probe's backlog has room for only 2048 more bytes.
struct Edited {
    server: Server,
    /// The id of an invocation with the idempotency key `young`, which succeeded ten minutes less than a week ago.
    young: String,
    /// The id of an invocation with the idempotency key `old`, which succeeded a week ago.
    old: String,
}

static EDITED: Shared<Edited> = Shared::new(|| {
    let mut server = with_probe("");
    let young = enqueue_with_key(&server, "young");
    let old = enqueue_with_key(&server, "old");
    server.answer(&young);
    server.answer(&old);

    server.stop();
    let young = backdate(&server, &young, WEEK_IN_MINUTES - 10);
    let old = backdate(&server, &old, WEEK_IN_MINUTES);
    server.sql("UPDATE functions SET backlog_bytes = (4 << 30) - 2048");
    server.start();
    Edited { server, young, old }
});

fn enqueue_with_key(server: &Server, idempotency_key: &str) -> String {
    server.enqueue("1", &[("Idempotency-Key", idempotency_key)])
}

/// Makes an invocation end `minutes` earlier. Returns its new id, because an id begins with the time of arrival.
fn backdate(server: &Server, id: &str, minutes: u32) -> String {
    let new_id = id.replacen("inv-01", "inv-00", 1);
    server.sql(&format!(
        "UPDATE invocations SET id = '{new_id}', ended_at = ended_at - {minutes} * 60000 WHERE id = '{id}'"
    ));
    new_id
}

fn await_removal(server: &Server, id: &str) {
    eventually(|| server.get(&format!("/v1/invocations/{id}")).status, |&status| status == 404);
}

#[test]
fn a_success_is_kept_for_seven_days() {
    let Edited { server, young, old } = &*EDITED.get();
    // This shows that the server has cleaned up since its start.
    await_removal(server, old);

    assert_eq!(enqueue_with_key(server, "young"), *young);
}

#[test]
fn a_success_is_forgotten_after_seven_days() {
    let Edited { server, old, .. } = &*EDITED.get();
    await_removal(server, old);

    assert_ne!(enqueue_with_key(server, "old"), *old);
}

#[test]
fn a_backlog_holds_up_to_4_gib() {
    EDITED.get().server.send("POST /fn/probe", &[ASYNC], &[0; 2049]).expect_error(429, "overloaded", "4GiB");
}
