//! Several hosts with one PostgreSQL database and one S3 store.
//!
//! `chart` and `trial` need network namespaces, so only `tests/cluster` runs them. The other hosts are on loopback.

mod chart;
mod cpus;
mod maintenance;
mod migration;
pub mod network;
mod pair;
mod trial;

use aws_lc_rs::hmac;
use hearth_harness::{Cluster, S3Server, eventually};

use crate::outside::SECRET;
use crate::*;

/// Settings for a webhook whose deliveries the probe evaluates. Its secret must be named `hook`.
const WEBHOOK: &str = "[[webhook]]\nscheme = 'github'\nsecret = 'hook'\npath = '/eval'\nsession = 'header:x-thread'\n";

fn unstarted_cluster<const N: usize>() -> Cluster<N> {
    Cluster::unstarted(unstarted(), S3Server::started())
}

/// Deploys the probe as `function` on the first host, and waits until every host serves the new version.
fn deploy_everywhere(hosts: &[Server], function: &str, settings: &str) {
    NamedProbe::deployed(&hosts[0], function, settings);
    let version_on = |host: &Server| host.get(&format!("/v1/functions/{function}")).json()["version"].take();
    let version = version_on(&hosts[0]);
    for host in hosts {
        eventually(|| version_on(host), |served| *served == version);
    }
}

/// Delivers a signed [`WEBHOOK`] with this id. The probe evaluates `expression`, in `session` if there is one.
fn deliver(address: &str, id: &str, session: Option<&str>, expression: &str) -> Reply {
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes()), expression.as_bytes());
    let signature = format!("sha256={}", hex::encode(signature));
    let mut headers = vec![("X-GitHub-Delivery", id), ("X-Hub-Signature-256", &signature)];
    if let Some(session) = session {
        headers.push(("X-Thread", session));
    }
    Wire::connect(address).exchange("POST /hooks/probe", &headers, expression.as_bytes())
}

/// Returns the status with which a host answers a request that has this key.
fn status_with_key(host: &Server, key: &str) -> u16 {
    host.wire().exchange("GET /v1/functions", &[("X-API-Key", key)], b"").status
}
