//! What a sandbox may name, for the fuzzer and for a seeded test. Nothing here opens a socket.

use std::net::IpAddr;
use std::sync::Arc;

use crate::pattern::Host;
use crate::{Destination, Lists, Pattern, Patterns, Policy, Rules, Settings, path};

fn is_inward(address: IpAddr) -> bool {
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

/// Takes three lines: a destination, a pattern that is denied, and a path. Panics if the gateway would, or would admit
/// what it must not.
pub fn check(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let mut lines = text.split('\n');
    let [asked, denied, target] = [(); 3].map(|()| lines.next().unwrap_or_default());
    if let Some(normal) = path::normalise(target) {
        assert!(normal.starts_with('/') && !normal.split('/').any(|segment| segment == ".." || segment == "."));
    }
    let Some(destination) = Destination::parse(asked, Some(443)) else { return };
    assert_eq!(Destination::parse(&destination.to_string(), None).as_ref(), Some(&destination));
    let deny = Patterns(denied.parse::<Pattern>().into_iter().collect());
    let settings = Settings::default();
    let is_denied = deny.find(&destination).is_some();
    let rules = Rules { egress: Lists { deny, ..Lists::default() }, credentials: Vec::new() };
    let policy = Policy { function: Some(Arc::new(rules)), ..Policy::default() };
    let is_admitted = policy.admit(&settings, &destination).is_ok();
    assert!(!(is_denied && is_admitted));
    match &destination.host {
        Host::Address(address) => {
            let verdict = policy.admit_address(&settings, &destination, (*address, destination.port).into(), |_| false);
            assert!(verdict.is_err() || !is_inward(*address));
        }
        // A resolver would read such a name as an address, and a header would end at such a character.
        Host::Name(name) => assert!(
            name.parse::<IpAddr>().is_err()
                && name.bytes().all(|byte| byte.is_ascii_graphic() && !b"/@:#?".contains(&byte))
        ),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    const HOST: &str =
        r"(\[::(ffff:)?)?(127|0x7f|0177|10|169\.254|a|localhost|ü|[0-9]{1,10})(\.[0-9a]{0,2}){0,3}\]?(:[0-9]{0,5})?";

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_spelling_leads_inward_past_a_deny_or_up_a_path(host in HOST, is_denied: bool, path in r"(/|\.|%2e|%2f|%25|;|\\|a){0,10}") {
            super::check(format!("{host}\n{}\n/{path}", if is_denied { &host } else { "*.a" }).as_bytes());
        }
    }
}
