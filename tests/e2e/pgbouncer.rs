//! Hosts that reach PostgreSQL through PgBouncer in session mode.

use std::fs;

use hearth_harness::{Cluster, Helper, S3Server, eventually, unused_address};

use crate::*;

/// Starts a stock PgBouncer in front of the database at `url`. Returns the URL that leads through it.
fn start_pgbouncer(beside: &Server, url: &str) -> (Helper, String) {
    let mut url: reqwest::Url = url.parse().unwrap();
    let address = unused_address();
    // PgBouncer refuses to run as root.
    let user = if rustix::process::geteuid().is_root() { "user = nobody" } else { "" };
    let settings = format!(
        "[databases]\n* = host={} port={} user={} password={}\n[pgbouncer]\nlisten_addr = {}\nlisten_port = {}\n\
         unix_socket_dir =\nauth_type = any\n{user}\n",
        url.host_str().unwrap(),
        url.port().unwrap(),
        url.username(),
        url.password().unwrap(),
        address.ip(),
        address.port(),
    );
    fs::write(beside.root.path().join("pgbouncer.ini"), settings).unwrap();
    let pgbouncer = Helper::start(beside, &["pgbouncer", "pgbouncer.ini"], "listening on ");

    url.set_ip_host(address.ip()).unwrap();
    url.set_port(Some(address.port())).unwrap();
    (pgbouncer, url.into())
}

#[test]
fn a_cluster_works_through_pgbouncer() {
    let mut cluster: Cluster<2> = Cluster::unstarted(unstarted(), S3Server::started());
    let (_pgbouncer, url) = start_pgbouncer(&cluster.hosts[0], &cluster.database);
    for host in &mut cluster.hosts {
        host.set_variable("HEARTH_DATABASE", &url);
    }
    let cluster = cluster.start();
    let [near, far] = &cluster.hosts;

    near.deploy("pool.warm = 0").success();

    eventually(|| far.get("/v1/functions/probe").status, |&status| status == 200);
    assert_eq!(far.in_session("one", "BIRTH"), near.in_session("one", "BIRTH"));
}
