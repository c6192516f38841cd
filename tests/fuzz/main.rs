//! `FUZZ_TARGET` picks one of the crates' `fuzzing::check`. `tests/fuzz/run` builds and runs it.
#![no_main]

use std::sync::LazyLock;

static CHECK: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("FUZZ_TARGET").as_deref() {
    Ok("link") => hearth_link::fuzzing::check,
    Ok("manifest") => hearth_store::fuzzing::check,
    Ok("admission") => hearth_gateway::fuzzing::check,
    _ => panic!("FUZZ_TARGET is link, manifest or admission"),
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| CHECK(bytes));
