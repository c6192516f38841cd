//! The operator's settings for the gateway, from `[gateway]` in the server's configuration. They apply to all
//! sandboxes.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::HeaderValue;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use url::Url;

use crate::destination::Destination;
use crate::pattern::Patterns;

/// The settings that hold for every sandbox of a host.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Settings {
    /// The destinations that no sandbox may reach.
    pub deny: Patterns,
    /// The private address ranges that sandboxes may reach.
    pub allow_private: Vec<IpNet>,
    pub upstream_proxy: Option<UpstreamProxy>,
    /// Whether names are passed to the upstream proxy unresolved. Checking their addresses is then the proxy's job.
    pub upstream_proxy_resolves: bool,
    /// Overrides: a connection to a key is made to its value instead, even if that is a private or loopback address.
    pub hosts: HashMap<Destination, Destination>,
    /// The addresses that Hearth itself listens on, which sandboxes may not reach.
    pub listeners: Vec<SocketAddr>,
    /// The Unix socket on which the server takes the requests for `hearth.internal`.
    pub front_door_socket: PathBuf,
}

/// An HTTP proxy through which the gateway reaches the internet.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct UpstreamProxy {
    pub(crate) endpoint: Destination,
    /// The value of `Proxy-Authorization`, if the proxy's URL has a user or a password.
    pub(crate) authorization: Option<HeaderValue>,
}

impl UpstreamProxy {
    fn parse(text: &str) -> Option<Self> {
        let url = Url::parse(text).ok()?;
        if url.scheme() != "http" || url.path() != "/" {
            return None;
        }
        let endpoint = Destination::new(url.host_str()?, url.port_or_known_default()?)?;

        let user = url.username();
        let password = url.password().unwrap_or_default();
        if user.is_empty() && password.is_empty() {
            return Some(Self { endpoint, authorization: None });
        }

        let account: Vec<u8> = percent_decode_str(&format!("{user}:{password}")).collect();
        let mut authorization = HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(account))).ok()?;
        authorization.set_sensitive(true);
        Some(Self { endpoint, authorization: Some(authorization) })
    }
}

impl TryFrom<String> for UpstreamProxy {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(text.trim())
            .ok_or("`upstream_proxy` is a URL such as \"http://proxy:3128\", with \"USER:PASSWORD@\" if it needs one")
    }
}
