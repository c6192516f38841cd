//! What every runtime must do.
//!
//! `tests/firecracker` runs these tests on microVMs, where a start may take minutes under emulation. So they share
//! their servers and sandboxes wherever they can.

mod adoption;
mod confinement;
mod egress;
mod forks;
mod gate;
mod sessions;
mod templates;

use hearth_harness::Shared;

use crate::*;

/// The probe's settings. The timeout is long enough for an emulated host.
const SETTINGS: &str = "timeout = '5m'\npool.warm = 1";

static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = started();
    server.allow_warning("out of memory");
    server
});
