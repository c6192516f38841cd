//! Deploys, good and bad, and what becomes of a function's versions.

mod archives;
mod failures;
mod versions;

use hearth_harness::Shared;

use crate::*;

/// A server that takes bodies of up to 2 MiB. Its function `probe` must stay at version 1.
static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = unstarted();
    server.set_variable("HEARTH_LIMITS__BODY", "2MiB").start().deploy("pool.warm = 0").success();
    server
});

/// Calls a function, and returns the version that answered.
#[track_caller]
fn serving_version(server: &Server, function: &str) -> u32 {
    server.get(&format!("/fn/{function}")).expect(200).header("hearth-version").parse().unwrap()
}
