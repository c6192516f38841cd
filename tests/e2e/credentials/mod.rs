//! Credentials: secrets that the gateway adds to a sandbox's requests, and that the sandbox never sees.

mod agent_starter;
mod certificates;
mod reflection;
mod scope;
mod sessions;

use hearth_harness::{Internet, Shared};

use crate::outside::connected;
use crate::*;

/// A server with the secret `key`. A test that checks all that an upstream has seen has that upstream to itself.
static SERVER: Shared<(Server, Internet)> = Shared::new(|| {
    connected(&[
        "api",
        "h2",
        "other",
        "untrusted",
        "paths",
        "cleartext",
        "redirect",
        "landing",
        "normalized",
        "right",
        "wrong",
        "headers",
        "basic",
        "quoted",
        "corrupt",
        "drive",
        "unreached",
        "optional",
        "model",
    ])
});
