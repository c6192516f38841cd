//! Checks the parsing and admission of whatever a sandbox may name. The fuzzer in `tests/fuzz` and a seeded test both
//! call [`check`]. Nothing here opens a socket.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::destination::{Destination, Host};
use crate::path;
use crate::pattern::{Pattern, Patterns};
use crate::policy::Policy;
use crate::rules::{EgressLists, Rules};
use crate::settings::Settings;

/// Reads three lines: a destination, a pattern to deny, and a path. Panics if the gateway panics on them, or admits
/// something that it must not.
pub fn check(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let mut lines = text.split('\n');
    let destination = lines.next().unwrap_or_default();
    let denied_pattern = lines.next().unwrap_or_default();
    let path = lines.next().unwrap_or_default();

    check_path(path);
    if let Some(destination) = Destination::parse(destination, Some(443)) {
        check_destination(&destination, denied_pattern);
    }
}

fn check_path(path: &str) {
    if let Some(normalised) = path::normalise(path) {
        assert!(normalised.starts_with('/'));
        assert!(normalised.split('/').all(|segment| segment != ".." && segment != "."));
    }
}

fn check_destination(destination: &Destination, denied_pattern: &str) {
    assert_eq!(Destination::parse(&destination.to_string(), None).as_ref(), Some(destination));

    let deny = Patterns(denied_pattern.parse::<Pattern>().into_iter().collect());
    let is_denied = deny.find(destination).is_some();
    let rules = Rules { egress: EgressLists { deny, ..EgressLists::default() }, credentials: Vec::new() };
    let policy = Policy { function: Some(Arc::new(rules)), ..Policy::default() };
    let settings = Settings::default();
    let is_admitted = policy.admit(&settings, destination).is_ok();
    assert!(!(is_denied && is_admitted));

    match &destination.host {
        Host::Address(ip) => {
            let address = SocketAddr::new(*ip, destination.port);
            let is_admitted = policy.admit_address(&settings, destination, address, |_| false).is_ok();
            assert!(!(is_internal(*ip) && is_admitted));
        }
        Host::Name(name) => {
            // A resolver must not be able to read the name as an address.
            assert!(name.parse::<IpAddr>().is_err());
            // The name must not be able to end a header, or the host part of a URL.
            assert!(name.bytes().all(|byte| byte.is_ascii_graphic() && !b"/@:#?".contains(&byte)));
        }
    }
}

/// Returns whether an address is internal according to the standard library, as a check on the gateway's own table.
fn is_internal(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => {
            address.is_loopback() || address.is_link_local() || address.is_private() || address.is_unspecified()
        }
        IpAddr::V6(address) => {
            address.is_loopback()
                || address.is_unicast_link_local()
                || address.is_unique_local()
                || address.is_unspecified()
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    const HOST: &str =
        r"(\[::(ffff:)?)?(127|0x7f|0177|10|169\.254|a|localhost|ü|[0-9]{1,10})(\.[0-9a]{0,2}){0,3}\]?(:[0-9]{0,5})?";
    const PATH: &str = r"(/|\.|%2e|%2f|%25|;|\\|a){0,10}";

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn unusual_spellings_pass_the_fuzzers_checks(host in HOST, is_denied: bool, path in PATH) {
            let denied_pattern = if is_denied { &host } else { "*.a" };
            super::check(format!("{host}\n{denied_pattern}\n/{path}").as_bytes());
        }
    }
}
