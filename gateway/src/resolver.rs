//! Resolves names with the host's own resolver. Results are cached, and the look-ups in flight are limited for each
//! sandbox and each org.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use hearth_fair::{FairSemaphore, Share};
use moka::future::Cache;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::destination::{Destination, Host};

pub(crate) const MAX_LOOKUPS_PER_SANDBOX: usize = 8;
/// Each look-up occupies one of tokio's blocking threads, and the server needs the rest for other work.
const MAX_LOOKUPS_PER_HOST: usize = 128;
/// The time allowed for a look-up, including the wait for its turn.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(15);
const CACHE_TTL: Duration = Duration::from_secs(10);
const MAX_CACHED_NAMES: u64 = 10_000;

/// The resolver that all sandboxes of a host share.
pub(crate) struct Resolver {
    /// The addresses of each name. Their ports are meaningless.
    cache: Cache<String, Arc<[SocketAddr]>>,
    lookups: FairSemaphore,
}

/// The sandbox and the org whose limits a look-up counts against.
#[derive(Clone, Copy)]
pub(crate) struct Requester<'a> {
    pub org: &'a str,
    pub sandbox_lookups: &'a Arc<Semaphore>,
}

impl Resolver {
    pub fn new() -> Self {
        Self::with_cache_ttl(CACHE_TTL)
    }

    fn with_cache_ttl(ttl: Duration) -> Self {
        Self {
            cache: Cache::builder().max_capacity(MAX_CACHED_NAMES).time_to_live(ttl).build(),
            lookups: FairSemaphore::new(MAX_LOOKUPS_PER_HOST, Share::Half),
        }
    }

    /// Returns a destination's addresses. The list is never empty.
    pub async fn resolve(&self, destination: &Destination, requester: Requester<'_>) -> io::Result<Vec<SocketAddr>> {
        let name = match &destination.host {
            Host::Address(address) => return Ok(vec![SocketAddr::new(*address, destination.port)]),
            Host::Name(name) => name,
        };
        let addresses = match self.cache.get(name).await {
            Some(cached) => cached,
            None => {
                let found = timeout(LOOKUP_TIMEOUT, self.look_up(name.clone(), requester)).await??;
                self.cache.insert(name.clone(), found.clone()).await;
                found
            }
        };
        Ok(addresses.iter().map(|address| SocketAddr::new(address.ip(), destination.port)).collect())
    }

    async fn look_up(&self, name: String, requester: Requester<'_>) -> io::Result<Arc<[SocketAddr]>> {
        let sandbox_permit = requester.sandbox_lookups.clone().acquire_owned().await;
        let org_permit = self.lookups.acquire(requester.org).await;
        let lookup = tokio::task::spawn_blocking(move || {
            // The thread stays busy even after the caller has timed out, so the thread holds the permits.
            let _permits = (sandbox_permit, org_permit);
            // The call needs a port, but `resolve` replaces it.
            (name, 0).to_socket_addrs().map(Arc::<[_]>::from_iter)
        });

        let addresses = lookup.await??;
        if addresses.is_empty() {
            return Err(io::Error::other("it has no address"));
        }
        Ok(addresses)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Resolves `localhost` for a sandbox that may start `free_lookups` more look-ups. With none, only the cache can
    /// answer.
    async fn resolve(resolver: &Resolver, org: &str, free_lookups: usize) -> io::Result<Vec<SocketAddr>> {
        let requester = Requester { org, sandbox_lookups: &Arc::new(Semaphore::new(free_lookups)) };
        resolver.resolve(&Destination::new("localhost", 80).unwrap(), requester).await
    }

    #[tokio::test]
    async fn one_orgs_slow_look_ups_do_not_hold_up_another_org() {
        let resolver = Resolver::new();
        let _held: Vec<_> = std::iter::from_fn(|| resolver.lookups.try_acquire("slow")).collect();
        assert!(resolve(&resolver, "other", 1).await.is_ok());
    }

    #[test]
    fn the_cache_keeps_a_name_for_10_seconds() {
        assert_eq!(Resolver::new().cache.policy().time_to_live(), Some(Duration::from_secs(10)));
    }

    // The cache ignores tokio's paused clock, so the next two tests choose a lifetime that cannot or must run out.

    #[tokio::test(start_paused = true)]
    async fn a_cached_name_needs_no_look_up() {
        let resolver = Resolver::with_cache_ttl(Duration::from_secs(86_400));
        let found = resolve(&resolver, "acme", 1).await.unwrap();
        assert_eq!(resolve(&resolver, "acme", 0).await.unwrap(), found);
    }

    #[tokio::test(start_paused = true)]
    async fn an_expired_name_needs_a_new_look_up() {
        let resolver = Resolver::with_cache_ttl(Duration::ZERO);
        resolve(&resolver, "acme", 1).await.unwrap();
        assert!(resolve(&resolver, "acme", 0).await.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn a_look_up_is_given_up_after_15_seconds() {
        let virtual_start = tokio::time::Instant::now();
        let error = resolve(&Resolver::new(), "acme", 0).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
        assert_eq!(virtual_start.elapsed().as_secs(), 15);
    }
}
