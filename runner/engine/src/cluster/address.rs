//! Where a host listens for the others, and what it tells them.

use std::net::{IpAddr, SocketAddr, TcpListener};

use anyhow::Context;
use hearth_model::config::ClusterSettings;
use reqwest::Url;
use tokio::net::UdpSocket;

use crate::net::bind;

const USUAL_PORT: u16 = 8082;
const SETTING: &str = "`cluster.listen`";

/// The address by which this host reaches the database, as the others most likely reach it by that too.
async fn own_address(database: &str) -> anyhow::Result<IpAddr> {
    let find = async {
        let url = Url::parse(database).ok()?;
        let place = format!("{}:{}", url.host_str()?, url.port().unwrap_or(5432));
        let server = tokio::net::lookup_host(place).await.ok()?.min_by_key(SocketAddr::is_ipv6)?;
        // This sends nothing.
        let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).await.ok()?;
        socket.connect(server).await.ok()?;
        Some(socket.local_addr().ok()?.ip())
    };
    find.await.context("cannot tell by which address other hosts reach this one; set `cluster.listen` to it")
}

pub async fn listen(settings: &ClusterSettings, database: &str) -> anyhow::Result<(TcpListener, String)> {
    let listener = match &settings.listen {
        Some(address) => bind(address, SETTING)?,
        None => {
            let own = own_address(database).await?;
            let on = |port| bind(&SocketAddr::new(own, port).to_string(), SETTING);
            on(USUAL_PORT).or_else(|_| on(0))?
        }
    };
    let bound = listener.local_addr()?;
    let address = match &settings.advertise {
        Some(host) if let Ok(host) = host.parse() => SocketAddr::new(host, bound.port()).to_string(),
        Some(host) if host.ends_with(']') || !host.contains(':') => format!("{host}:{}", bound.port()),
        Some(whole) => whole.clone(),
        None if bound.ip().is_unspecified() => SocketAddr::new(own_address(database).await?, bound.port()).to_string(),
        None => bound.to_string(),
    };
    Ok((listener, address))
}
