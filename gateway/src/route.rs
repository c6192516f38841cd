//! Admission: turns a destination that the policy allows into a [`Route`]. A name is resolved once, here, and only the
//! addresses that pass are ever dialled. A DNS server therefore gains nothing by changing its answer after the check.

use std::io;
use std::net::SocketAddr;

use crate::address;
use crate::destination::{Destination, Host};
use crate::gateway::SandboxGateway;
use crate::policy::Policy;
use crate::refusal::Refusal;
use crate::resolver::Requester;

/// How many of a name's addresses are dialled.
const MAX_ADDRESSES: usize = 8;

/// A destination that has been admitted. Only this module can make a route.
pub(crate) struct Route {
    pub destination: Destination,
    /// The addresses that passed. The list is empty if the upstream proxy resolves the name, and for the front door.
    addresses: Vec<SocketAddr>,
}

impl Route {
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    pub fn is_resolved_by_proxy(&self) -> bool {
        self.addresses.is_empty() && !self.destination.is_front_door()
    }
}

impl SandboxGateway {
    /// Checks a destination and its addresses. Returns the route, and a description of the rule that allows it.
    pub(crate) async fn admit(&self, destination: Destination) -> Result<(Route, String), Refusal> {
        let settings = &self.shared.settings;
        self.tenant.policy().admit(settings, &destination)?;
        let candidates = self.candidate_addresses(&destination).await?;

        // The policy may have changed during the look-up.
        let policy = self.tenant.policy();
        let rule = policy.admit(settings, &destination)?;

        let mut addresses = Vec::new();
        let mut last_refusal = None;
        for candidate in candidates {
            match policy.admit_address(settings, &destination, candidate, address::is_local) {
                Ok(()) => addresses.push(candidate),
                Err(refusal) => last_refusal = Some(refusal),
            }
        }
        if addresses.is_empty()
            && let Some(refusal) = last_refusal
        {
            return Err(refusal);
        }
        addresses.truncate(MAX_ADDRESSES);
        Ok((Route { destination, addresses }, rule))
    }

    /// Checks that a route is still allowed, and returns a description of the rule that allows it.
    pub(crate) fn recheck(&self, policy: &Policy, route: &Route) -> Result<String, Refusal> {
        let settings = &self.shared.settings;
        for &address in &route.addresses {
            // Admission has ruled out Hearth's own listeners, so the host's interfaces need not be listed again.
            policy.admit_address(settings, &route.destination, address, |_| false)?;
        }
        policy.admit(settings, &route.destination)
    }

    /// Resolves a destination within this sandbox's limits. The list is never empty.
    pub(crate) async fn resolve(&self, destination: &Destination) -> io::Result<Vec<SocketAddr>> {
        let requester = Requester { org: self.tenant.org(), sandbox_lookups: &self.lookups };
        self.shared.resolver.resolve(destination, requester).await
    }

    /// Returns the unchecked addresses of a destination, or none if it is the front door or the upstream proxy is to
    /// resolve it.
    async fn candidate_addresses(&self, destination: &Destination) -> Result<Vec<SocketAddr>, Refusal> {
        if destination.is_front_door() {
            return Ok(Vec::new());
        }
        let settings = &self.shared.settings;
        let is_name = matches!(destination.host, Host::Name(_));
        let target = match settings.hosts.get(destination) {
            Some(replacement) => replacement,
            None if is_name && settings.upstream_proxy_resolves => return Ok(Vec::new()),
            None => destination,
        };
        self.resolve(target).await.map_err(|error| {
            let advice = match settings.upstream_proxy {
                Some(_) => "; if only the proxy can, the operator sets `gateway.upstream_proxy_resolves`",
                None => "",
            };
            Refusal::upstream_failed(format!("{} cannot be resolved: {error}{advice}", destination.host))
        })
    }
}
