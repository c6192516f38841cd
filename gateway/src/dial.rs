//! Admission, and then the connection: a name is resolved once, and only the addresses that have passed are dialled.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::future::select_ok;
use hearth_fair::{FairSemaphore, Share};
use hyper::header::HeaderValue;
use moka::future::Cache;
use percent_encoding::percent_decode_str;
use rustls::{ClientConfig, RootCertStore};
use serde::Deserialize;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use crate::address::{self, Class};
use crate::pattern::Host;
use crate::refusal::Refusal;
use crate::{Destination, Gate, Policy};

/// For a look-up, for a connection, and for a TLS handshake.
pub(crate) const DEADLINE: Duration = Duration::from_secs(15);
/// The next address is tried after this, while the earlier ones still may answer.
const STAGGER: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;
/// Each look-up holds a thread, and the server needs its others.
const MAX_LOOKUPS_IN_ALL: usize = 128;
const NAMES_KEPT_FOR: Duration = Duration::from_secs(10);
const MAX_NAMES: u64 = 10_000;
const MAX_PROXY_HEAD: usize = 16 << 10;
const KEEP_ALIVE: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct UpstreamProxy {
    place: Destination,
    pub(crate) authorization: Option<HeaderValue>,
}

impl TryFrom<String> for UpstreamProxy {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parse = || {
            let url = url::Url::parse(text.trim()).ok().filter(|url| url.scheme() == "http" && url.path() == "/")?;
            let account = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            let encoded = BASE64_STANDARD.encode(percent_decode_str(&account).collect::<Vec<_>>());
            let mut authorization = HeaderValue::try_from(format!("Basic {encoded}")).ok()?;
            authorization.set_sensitive(true);
            let place = Destination::new(url.host_str()?, url.port_or_known_default()?)?;
            Some(Self { place, authorization: Some(authorization).filter(|_| account != ":") })
        };
        parse()
            .ok_or("`upstream_proxy` is a URL such as \"http://proxy:3128\", with \"USER:PASSWORD@\" if it needs one")
    }
}

pub(crate) struct Dialer {
    names: Cache<String, Arc<[SocketAddr]>>,
    lookups: FairSemaphore,
    pub tls: TlsConnector,
    /// A WebSocket needs HTTP/1.1.
    pub tls_for_upgrades: TlsConnector,
}

impl Dialer {
    pub fn new(roots: RootCertStore) -> Result<Self, rustls::Error> {
        let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let config = builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
        let offering = |protocols: &[&str]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
            TlsConnector::from(Arc::new(config))
        };
        Ok(Self {
            names: Cache::builder().max_capacity(MAX_NAMES).time_to_live(NAMES_KEPT_FOR).build(),
            lookups: FairSemaphore::new(MAX_LOOKUPS_IN_ALL, Share::Half),
            tls: offering(&["h2", "http/1.1"]),
            tls_for_upgrades: offering(&["http/1.1"]),
        })
    }
}

/// A destination that has been admitted.
pub(crate) struct Route {
    pub destination: Destination,
    /// None where the upstream proxy resolves the name.
    addresses: Vec<SocketAddr>,
}

impl Route {
    pub fn is_left_to_the_proxy(&self) -> bool {
        self.addresses.is_empty()
    }
}

impl Gate {
    /// Also returns the rule that allows it.
    pub(crate) async fn admit(&self, destination: Destination) -> Result<(Route, String), Refusal> {
        let settings = &self.gateway.settings;
        self.tenant.policy().admit(settings, &destination)?;
        let routed = settings.hosts.get(&destination);
        let is_name = matches!(destination.host, Host::Name(_));
        let addresses = match routed {
            None if is_name && settings.upstream_proxy_resolves => Vec::new(),
            _ => self.resolve(routed.unwrap_or(&destination)).await.map_err(|error| {
                let advice = match settings.upstream_proxy {
                    Some(_) => "; if only the proxy can, the operator sets `gateway.upstream_proxy_resolves`",
                    None => "",
                };
                Refusal::failed(format!("{} cannot be resolved: {error}{advice}", destination.host))
            })?,
        };
        // The policy may have changed during the look-up.
        let policy = self.tenant.policy();
        let rule = policy.admit(settings, &destination)?;
        let verdicts = addresses
            .iter()
            .map(|&found| policy.admit_address(settings, &destination, found, address::is_local).map(|()| found));
        let (passed, mut refused): (Vec<_>, Vec<_>) = verdicts.partition(Result::is_ok);
        if passed.is_empty() {
            refused.pop().transpose()?;
        }
        Ok((Route { destination, addresses: passed.into_iter().flatten().take(MAX_ADDRESSES).collect() }, rule))
    }

    /// Whether a route is still allowed, and by which rule.
    pub(crate) fn confirm(&self, policy: &Policy, route: &Route) -> Result<String, Refusal> {
        let settings = &self.gateway.settings;
        let destination = &route.destination;
        route
            .addresses
            .iter()
            .try_for_each(|&address| policy.admit_address(settings, destination, address, |_| false))?;
        policy.admit(settings, destination)
    }

    /// Never gives an empty list.
    async fn resolve(&self, place: &Destination) -> io::Result<Vec<SocketAddr>> {
        let (dialer, name) = match &place.host {
            Host::Address(address) => return Ok(vec![SocketAddr::new(*address, place.port)]),
            Host::Name(name) => (&self.gateway.dialer, name),
        };
        let look_up = async {
            let of_sandbox = self.lookups.clone().acquire_owned().await;
            let of_org = dialer.lookups.acquire(self.tenant.org()).await;
            let name = name.clone();
            let found = tokio::task::spawn_blocking(move || {
                // The thread stays busy after a timeout, so it keeps the permits.
                let _permits = (of_sandbox, of_org);
                (name, 0).to_socket_addrs().map(Arc::<[_]>::from_iter)
            });
            Some(found.await??).filter(|found| !found.is_empty()).ok_or_else(|| io::Error::other("it has no address"))
        };
        let found = match dialer.names.get(name).await {
            Some(found) => found,
            None => {
                let found = timeout(DEADLINE, look_up).await??;
                dialer.names.insert(name.clone(), found.clone()).await;
                found
            }
        };
        Ok(found.iter().map(|address| SocketAddr::new(address.ip(), place.port)).collect())
    }

    pub(crate) async fn connect(&self, route: &Route) -> Result<TcpStream, Refusal> {
        let settings = &self.gateway.settings;
        let destination = &route.destination;
        let proxy = settings.upstream_proxy.as_ref().filter(|_| !settings.hosts.contains_key(destination));
        let reach = async |address: SocketAddr| match proxy.filter(|_| address::classify(address.ip()) == Class::Public)
        {
            Some(proxy) => self.tunnel(proxy, address.to_string()).await,
            None => open(address).await,
        };
        let connect = async {
            match proxy.filter(|_| route.is_left_to_the_proxy()) {
                Some(proxy) => self.tunnel(proxy, destination.to_string()).await,
                None => first_to_answer(route.addresses.iter().map(|&address| reach(address))).await,
            }
        };
        let late = |_| Err(io::Error::other(format!("no answer within {} s", DEADLINE.as_secs())));
        let outcome = timeout(DEADLINE, connect).await.unwrap_or_else(late);
        outcome.map_err(|error| Refusal::failed(format!("cannot connect to {destination}: {error}")))
    }

    pub(crate) async fn connect_to_proxy(&self, proxy: &UpstreamProxy) -> io::Result<TcpStream> {
        let connect = async { first_to_answer(self.resolve(&proxy.place).await?.into_iter().map(open)).await };
        let outcome = timeout(DEADLINE, connect).await.unwrap_or_else(|late| Err(late.into()));
        outcome.map_err(|error| io::Error::other(format!("`gateway.upstream_proxy` cannot be reached: {error}")))
    }

    async fn tunnel(&self, proxy: &UpstreamProxy, target: String) -> io::Result<TcpStream> {
        let mut socket = self.connect_to_proxy(proxy).await?;
        let account = proxy.authorization.iter().filter_map(|value| value.to_str().ok());
        let account: String = account.map(|value| format!("Proxy-Authorization: {value}\r\n")).collect();
        socket.write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{account}\r\n").as_bytes()).await?;
        // Byte by byte, as what follows is the tunnel's.
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_PROXY_HEAD {
            head.push(socket.read_u8().await?);
        }
        match head.get(9..12).and_then(|status| str::from_utf8(status).ok()?.parse::<u16>().ok()) {
            Some(200..300) if head.len() < MAX_PROXY_HEAD => Ok(socket),
            status => Err(io::Error::other(format!("`gateway.upstream_proxy` answered {}", status.unwrap_or(0)))),
        }
    }
}

async fn open(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEP_ALIVE))?;
    Ok(socket)
}

async fn first_to_answer(
    tries: impl Iterator<Item = impl Future<Output = io::Result<TcpStream>>>,
) -> io::Result<TcpStream> {
    let staggered = (0..).zip(tries).map(|(turn, connect)| {
        Box::pin(async move {
            if turn > 0 {
                sleep(STAGGER * turn).await;
            }
            connect.await
        })
    });
    match staggered.collect::<Vec<_>>() {
        none if none.is_empty() => Err(io::Error::other("it has no address")),
        tries => select_ok(tries).await.map(|(socket, _)| socket),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MAX_LOOKUPS;
    use crate::testing::{SandboxOf, gateway};

    #[tokio::test]
    async fn one_orgs_slow_look_ups_do_not_hold_up_another_org() {
        let gateway = gateway(0);
        let _slow = Vec::from_iter(std::iter::from_fn(|| gateway.dialer.lookups.try_acquire("slow")));
        let place = Destination::new("localhost", 80).unwrap();
        assert!(gateway.gate(SandboxOf("other")).resolve(&place).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_name_is_remembered_for_10_seconds_and_a_look_up_is_given_up_after_15() {
        let gate = gateway(0).gate(SandboxOf("acme"));
        let place = Destination::new("localhost", 80).unwrap();
        let began = std::time::Instant::now();
        gate.resolve(&place).await.unwrap();
        let _all_turns = gate.lookups.acquire_many(MAX_LOOKUPS as u32).await;
        let asked = tokio::time::Instant::now();
        // The cache goes by the real clock.
        while gate.resolve(&place).await.is_ok() {
            assert!(began.elapsed().as_secs() < 90, "it is never forgotten");
            std::thread::sleep(Duration::from_millis(100));
        }
        assert!(began.elapsed().as_secs() >= 10);
        assert_eq!(asked.elapsed().as_secs(), 15);
    }
}
