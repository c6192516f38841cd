//! Certificates by ACME, from Pebble, which is Let's Encrypt's server for tests.

use std::fs;
use std::process::Command;

use hearth_harness::{Helper, eventually, unused_address};
use serde_json::json;

use crate::tls::curl;
use crate::*;

const DAY: u32 = 86_400;
const EXPIRY: &str = "hearth_certificate_expiry_timestamp_seconds";

/// A Hearth server that has not started, and an authority whose DNS leads every name to it.
struct Site {
    server: Server,
    _pebble: Helper,
    _dns: Helper,
}

impl Site {
    /// The authority's certificates are valid for `lifetime_seconds`.
    fn new(lifetime_seconds: u32) -> Self {
        let [front, dns, dns_control, directory, control] = std::array::from_fn(|_| unused_address());
        let ip = front.ip();
        let mut server = unstarted();
        let make_certificate = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=pebble -keyout pebble.key \
             -out pebble.crt -addext subjectAltName=IP:{ip} -addext basicConstraints=CA:FALSE"
        );
        Output::of(Command::new("openssl").args(make_certificate.split(' ')).current_dir(&server.root)).success();

        let dns_line = format!(
            "pebble-challtestsrv -dns01={dns} -management={dns_control} -defaultIPv4={ip} \
             -defaultIPv6= -http01= -https01= -tlsalpn01="
        );
        let dns_server = Helper::start(&server, &Vec::from_iter(dns_line.split(' ')), "management server on ");
        let settings = json!({"pebble": {
            "listenAddress": directory, "managementListenAddress": control, "tlsPort": front.port(),
            "certificate": "pebble.crt", "privateKey": "pebble.key", "certificateValidityPeriod": lifetime_seconds,
        }});
        fs::write(server.root.path().join("pebble.json"), settings.to_string()).unwrap();
        let pebble_line =
            format!("env PEBBLE_VA_NOSLEEP=1 PEBBLE_WFE_NONCEREJECT=0 pebble -config pebble.json -dnsserver {dns}");
        let pebble = Helper::start(&server, &Vec::from_iter(pebble_line.split(' ')), "Listening on: ");

        // `curl` trusts only `site.crt`.
        let fetch_root = format!("-qsf --noproxy * --cacert pebble.crt -o site.crt https://{control}/roots/0");
        let fetch_root = || Output::of(Command::new("curl").args(fetch_root.split(' ')).current_dir(&server.root));
        eventually(fetch_root, |output| output.code == 0);

        server.set_variable("HEARTH_LISTEN", front.to_string()).set_variable("HEARTH_TLS__ACME__CA", "pebble.crt");
        server.set_variable("HEARTH_TLS__ACME__DIRECTORY", format!("https://{directory}/dir"));
        server.set_variable("HEARTH_TLS__ACME__EMAIL", "operator@fn.test");
        server.set_variable("HEARTH_TLS__ACME__NAMES", "api.fn.test, fn.test");
        Self { server, _pebble: pebble, _dns: dns_server }
    }

    /// Waits until curl accepts the server's certificate for `name`, and returns that certificate.
    #[track_caller]
    fn await_certificate(&self, name: &str) -> String {
        let url = format!("https://{name}/healthz");
        let fetch = || Output::of(&mut curl(&self.server, &["-w", "%{certs}", &url]));
        let shown = eventually(fetch, |output| output.code == 0).stdout;
        shown.split("-----").nth(2).unwrap().into()
    }
}

#[test]
fn a_certificate_is_issued_for_all_names_and_kept_across_a_restart() {
    let mut site = Site::new(DAY);
    site.server.start();
    let certificate = site.await_certificate("api.fn.test");

    site.server.stop().start();

    assert_eq!(site.await_certificate("fn.test"), certificate);
    assert!(site.server.metric(EXPIRY) > 1e9);
    assert_eq!(site.server.log().matches("for a certificate for").count(), 1);
}

#[test]
fn a_new_name_gets_a_new_certificate() {
    let mut site = Site::new(DAY);
    site.server.start();
    let first = site.await_certificate("api.fn.test");

    site.server.stop().set_variable("HEARTH_TLS__ACME__NAMES", "api.fn.test, app.fn.test").start();

    assert_ne!(site.await_certificate("app.fn.test"), first);
}

#[test]
fn a_certificate_serves_until_a_new_authority_has_replaced_it() {
    let mut site = Site::new(DAY);
    site.server.start();
    let first = site.await_certificate("api.fn.test");

    site.server.stop().set_variable("HEARTH_TLS__ACME__DIRECTORY", format!("https://{}/dir", unused_address()));
    site.server.allow_warning("no certificate was issued").start();

    eventually(|| site.server.log(), |log| log.contains("cannot use `tls.acme.directory`"));
    assert_eq!(site.await_certificate("api.fn.test"), first);
}

#[test]
fn a_certificate_is_renewed_without_a_restart() {
    let mut site = Site::new(9);
    site.server.arm("hurry", "60");
    site.server.start();
    let first = site.await_certificate("api.fn.test");

    eventually(|| site.await_certificate("api.fn.test"), |certificate| *certificate != first);
}

#[test]
fn a_failed_check_is_logged_with_its_cause() {
    let mut site = Site::new(DAY);
    // The authority still looks for the server at the first address.
    site.server.set_variable("HEARTH_LISTEN", "127.0.0.1:0").allow_warning("no certificate was issued").start();

    let log = eventually(|| site.server.log(), |log| log.contains("The next try is in 2m"));

    assert_contains(&log, "fn.test failed: API error: Failed to connect");
    assert_eq!(site.server.metric(EXPIRY), 0.0);
}
