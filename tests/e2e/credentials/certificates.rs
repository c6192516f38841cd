//! The certificates with which the gateway answers a sandbox in place of an upstream.

use serde_json::json;

use super::SERVER;
use crate::outside::{bearer, connected};

/// Saves the authorities that the sandbox trusts now.
const SAVE_AUTHORITIES: &str = "cp $SSL_CERT_FILE /tmp/first.pem";
/// Fetches the gateway's certificate, and verifies it strictly against the saved authorities, as of ten minutes ago.
const VERIFY: &str = "openssl s_client -connect api.mock.test:443 </dev/null 2>&- | openssl x509 > leaf.pem && \
                      openssl verify -x509_strict -purpose sslserver -verify_hostname api.mock.test \
                      -attime $(($(date +%s) - 600)) -CAfile /tmp/first.pem leaf.pem";

#[test]
fn a_sandbox_has_no_private_key() {
    let (server, _) = &*SERVER.get();
    let sandbox = server.create_temporary(json!({"credentials": [bearer("api")]}));

    // grep exits with 1 if it finds nothing.
    assert_eq!(server.run(&sandbox, "grep -rl PRIVATE /run/hearth; echo $?"), "1\n");
}

#[test]
fn a_certificate_passes_strict_validation_on_a_slow_clock() {
    let (server, _) = &*SERVER.get();
    let sandbox = server.create_temporary(json!({"credentials": [bearer("api")]}));
    server.run(&sandbox, SAVE_AUTHORITIES);

    assert_eq!(server.run(&sandbox, VERIFY), "leaf.pem: OK\n");
}

#[test]
fn the_authority_outlasts_a_restart() {
    let (mut server, _internet) = connected(&["api"]);
    let sandbox = server.create(json!({"credentials": [bearer("api")]}));
    server.run(&sandbox, SAVE_AUTHORITIES);

    server.stop().start();

    assert_eq!(server.run(&sandbox, VERIFY), "leaf.pem: OK\n");
}
