//! Crashes, dying sandboxes and a failing store lose nothing that was saved, and lose nothing silently.
//!
//! Most of these tests count upwards in the session `a`. A count that continues shows that its memory was kept.

mod crashes;
mod deaths;
mod full_disk;
mod store;

use crate::kept::{RECOVERY_WARNINGS, kill_now};
use crate::*;

/// What the session `a` answered when it was asked for its next number.
#[derive(Debug, PartialEq)]
struct Count {
    number: u64,
    /// The header `Hearth-Recovered`, which is empty unless the session has lost something.
    recovered_from: String,
}

impl Count {
    fn unbroken(number: u64) -> Self {
        Self::recovered(number, "")
    }

    fn recovered(number: u64, snapshot: &str) -> Self {
        Self { number, recovered_from: snapshot.into() }
    }
}

#[track_caller]
fn next_count(server: &Server) -> Count {
    let reply = server.try_in_session("a", "next(counter)").expect(200);
    Count::recovered(reply.json().as_u64().unwrap(), reply.header("hearth-recovered"))
}

/// Asserts that the session `a` counts on to `number`, and reports no recovery.
#[track_caller]
fn assert_unbroken(server: &Server, number: u64) {
    assert_eq!(next_count(server), Count::unbroken(number));
}

/// Starts the session `a`, which then has counted 0. Its memory is saved only when the test asks for that.
#[track_caller]
fn start_counting(server: &Server) -> Sandbox {
    assert_unbroken(server.without_idle_saves(), 0);
    server.session("a")
}
