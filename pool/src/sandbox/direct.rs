//! This module opens direct connections, which a program reads and writes itself, and decides when to try that.
//!
//! Such a connection is much quicker for each request than the guest's relay, but takes longer to open. So by default it
//! only replaces a relayed connection that has proved to be busy.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use hearth_link::message::Request;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::Sandbox;
use super::connection::Connection;
use super::direct_stream::DirectStream;
use super::phase::Phase;
use super::read_batcher::ReadBatcher;
use crate::spec::ConnectionSetting;

/// A relayed connection is replaced after this many requests.
const FIRST_REPLACEMENT_AFTER: u32 = 8;
/// That number grows by this factor each time that the program does not take a direct connection.
const BACKOFF_FACTOR: u32 = 16;
/// How long a request waits for the program to take a replacement.
const REPLACEMENT_TIMEOUT: Duration = Duration::from_millis(250);
/// The same for a new connection, under the setting `direct`.
const NEW_CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);
/// How many offers may be under way at once, after the program has taken one.
const MAX_PARALLEL_OFFERS: usize = 8;

/// What one sandbox remembers about direct connections.
pub(super) struct DirectConnections {
    setting: ConnectionSetting,
    /// This is `FIRST_REPLACEMENT_AFTER` until an offer has failed.
    replace_after: AtomicU32,
    /// Each offer holds a permit. At first there is only one, so that only one request waits for a program that takes
    /// no direct connections.
    offer_permits: Semaphore,
    taken_count: AtomicU64,
    offer_count: AtomicU64,
    batcher: Arc<ReadBatcher>,
}

impl DirectConnections {
    pub fn new(setting: ConnectionSetting, host_runtime: &Handle) -> Self {
        Self {
            setting,
            replace_after: AtomicU32::new(FIRST_REPLACEMENT_AFTER),
            offer_permits: Semaphore::new(1),
            taken_count: AtomicU64::new(0),
            offer_count: AtomicU64::new(0),
            batcher: ReadBatcher::new(host_runtime.clone()),
        }
    }
}

impl Sandbox {
    /// Returns a direct connection in place of a busy relayed one, and otherwise `idle` itself. Returns `None` if `idle`
    /// was closed in vain.
    pub(super) async fn replace_if_busy(&self, idle: Connection, port: u16, runtime: &Handle) -> Option<Connection> {
        let DirectConnections { setting, replace_after, offer_permits, .. } = &self.direct;
        let is_busy = idle.request_count >= replace_after.load(Ordering::Relaxed);
        if idle.is_direct() || !is_busy || *setting == ConnectionSetting::Relay || self.host.runtime.has_own_kernel() {
            return Some(idle);
        }
        let Ok(_permit) = offer_permits.try_acquire() else { return Some(idle) };

        // Some programs serve only one connection at a time.
        drop(idle);
        Box::pin(self.open_direct(port, runtime, REPLACEMENT_TIMEOUT)).await
    }

    /// Returns a new direct connection if the setting asks for that, and the program has taken each one so far.
    pub(super) async fn connect_directly_if_set(&self, port: u16, runtime: &Handle) -> Option<Connection> {
        if self.direct.setting != ConnectionSetting::Direct {
            return None;
        }
        let _permit = self.direct.offer_permits.acquire().await.ok()?;
        if self.direct.replace_after.load(Ordering::Relaxed) != FIRST_REPLACEMENT_AFTER {
            return None;
        }
        Box::pin(self.open_direct(port, runtime, NEW_CONNECTION_TIMEOUT)).await
    }

    /// Any failure here leaves the request to the relay, which can explain it, and puts the next offer off.
    async fn open_direct(&self, port: u16, runtime: &Handle, max_wait: Duration) -> Option<Connection> {
        let DirectConnections { replace_after, offer_permits, taken_count, offer_count, batcher, .. } = &self.direct;
        // Each socket has its own name, so that the guest's late answer to one offer cannot be taken for another.
        let name = format!("direct-{}", offer_count.fetch_add(1, Ordering::Relaxed));
        // This is worked out first, so that offers which fail together count as one failure.
        let after_failure = replace_after.load(Ordering::Relaxed).saturating_mul(BACKOFF_FACTOR);
        let taken_before = taken_count.load(Ordering::Relaxed);

        let Ok(Ok(socket)) = timeout(max_wait, self.offer_socket(port, name)).await else {
            // A program that has taken other offers meanwhile was only too busy for this one.
            if taken_count.load(Ordering::Relaxed) == taken_before {
                replace_after.fetch_max(after_failure, Ordering::Relaxed);
            }
            return None;
        };
        if taken_count.fetch_add(1, Ordering::Relaxed) == 0 {
            offer_permits.add_permits(MAX_PARALLEL_OFFERS - 1);
        }
        Connection::direct(DirectStream::new(socket, batcher, runtime).ok()?).await.ok()
    }

    /// Has the guest connect to the host and pass its end on to the program. Returns the host's end.
    async fn offer_socket(&self, port: u16, name: String) -> io::Result<UnixStream> {
        let listener = match &*self.phase.borrow() {
            Phase::Live { socket_folder: Some(folder), .. } => folder.listen(&name)?,
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        let is_taken: bool = self.ask(&Request::OfferDirect { port, socket: name }).await?;
        if !is_taken {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        listener.accept().await?.into_std()
    }
}
