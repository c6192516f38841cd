//! The load balancer's settings in `deploy/`.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::process::Command;

use serde_json::json;

use crate::cluster::network::{Running, balancer_settings};
use crate::*;

/// Starts HAProxy in front of the server, and returns it with its address.
fn start_haproxy(server: &Server) -> (Running, String) {
    let settings = server.root.path().join("haproxy.cfg");
    std::fs::write(&settings, balancer_settings("fd@0", std::slice::from_ref(&server.address))).unwrap();
    // HAProxy gets its listener as stdin, so that no other process can take the port first.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let mut haproxy = Command::new("haproxy");
    haproxy.args(["-db", "-f"]).arg(settings).stdin(OwnedFd::from(listener));
    (Running(haproxy.spawn().unwrap()), address)
}

#[test]
fn haproxy_drops_a_callers_forwarding_headers() {
    let mut server = unstarted();
    server.set_variable("HEARTH_TRUSTED_PROXIES", "127.0.0.1").start().deploy("pool.warm = 0").success();
    let (_haproxy, address) = start_haproxy(&server);

    let headers = [
        ("X-API-Key", &*server.key),
        ("Host", "real.test"),
        ("Forwarded", "for=192.0.2.1"),
        ("X-Forwarded-For", "192.0.2.1"),
        ("X-Forwarded-Host", "forged.test"),
        ("X-FORWARDED-PROTO", "https"),
        ("X-Forwarded-Prefix", "/forged"),
        ("X_Forwarded_Port", "1"),
    ];
    let mut seen =
        Wire::connect(&address).exchange("GET /fn/probe", &headers, b"").expect(200).json()["headers"].take();
    seen.as_object_mut().unwrap().retain(|name, _| name.contains("forwarded"));
    let expected = json!({
        "x-forwarded-for": ["127.0.0.1, 127.0.0.1"],
        "x-forwarded-host": ["real.test"],
        "x-forwarded-proto": ["http"],
        "x-forwarded-prefix": ["/fn/probe"],
    });
    assert_eq!(seen, expected);
}
