//! Opens the listener for the other hosts of the cluster, and works out the address at which they can reach it.

use std::net::{IpAddr, SocketAddr, TcpListener};

use anyhow::Context;
use hearth_model::config::ClusterSettings;
use reqwest::Url;
use tokio::net::UdpSocket;

use crate::net::bind;

const DEFAULT_PORT: u16 = 8082;
const ANY_FREE_PORT: u16 = 0;
const DEFAULT_POSTGRES_PORT: u16 = 5432;
/// The setting that an error about the listener tells the user to change.
const SETTING: &str = "`cluster.listen`";

/// Opens the listener. Returns it together with the `HOST:PORT` that other hosts are to dial.
pub async fn listen(settings: &ClusterSettings, database_url: &str) -> anyhow::Result<(TcpListener, String)> {
    let listener = match &settings.listen {
        Some(address) => bind(address, SETTING)?,
        None => {
            let ip = own_ip(database_url).await?;
            let bind_port = |port| bind(&SocketAddr::new(ip, port).to_string(), SETTING);
            bind_port(DEFAULT_PORT).or_else(|_| bind_port(ANY_FREE_PORT))?
        }
    };

    let bound = listener.local_addr()?;
    let advertised = match &settings.advertise {
        Some(advertise) => with_default_port(advertise, bound.port()),
        None if bound.ip().is_unspecified() => SocketAddr::new(own_ip(database_url).await?, bound.port()).to_string(),
        None => bound.to_string(),
    };
    Ok((listener, advertised))
}

/// Appends `port` to `address`, unless that has a port already.
fn with_default_port(address: &str, port: u16) -> String {
    // A bare IPv6 address needs brackets, which `SocketAddr` adds.
    if let Ok(ip) = address.parse() {
        return SocketAddr::new(ip, port).to_string();
    }
    let has_port = address.contains(':') && !address.ends_with(']');
    if has_port { address.into() } else { format!("{address}:{port}") }
}

/// Returns the address from which this host reaches the database. Other hosts can most likely reach it there too.
async fn own_ip(database_url: &str) -> anyhow::Result<IpAddr> {
    let ip = source_ip_towards(database_url).await;
    ip.context("cannot tell by which address other hosts reach this one; set `cluster.listen` to it")
}

async fn source_ip_towards(database_url: &str) -> Option<IpAddr> {
    let url = Url::parse(database_url).ok()?;
    let host_and_port = format!("{}:{}", url.host_str()?, url.port().unwrap_or(DEFAULT_POSTGRES_PORT));
    // An IPv4 address is preferred.
    let database = tokio::net::lookup_host(host_and_port).await.ok()?.min_by_key(SocketAddr::is_ipv6)?;

    // Connecting a UDP socket sends nothing. It only makes the kernel choose a route, and with it a source address.
    let socket = UdpSocket::bind(if database.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).await.ok()?;
    socket.connect(database).await.ok()?;
    Some(socket.local_addr().ok()?.ip())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_without_a_port_gets_the_listeners() {
        assert_eq!(with_default_port("host", 1), "host:1");
        assert_eq!(with_default_port("10.0.0.1", 1), "10.0.0.1:1");
        assert_eq!(with_default_port("fd00::2", 1), "[fd00::2]:1");
        assert_eq!(with_default_port("[fd00::2]", 1), "[fd00::2]:1");
    }

    #[test]
    fn an_address_with_a_port_keeps_it() {
        assert_eq!(with_default_port("host:2", 1), "host:2");
        assert_eq!(with_default_port("[fd00::2]:2", 1), "[fd00::2]:2");
    }
}
