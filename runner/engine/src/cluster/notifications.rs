//! Tells hosts about changes at once, through PostgreSQL's `LISTEN` and `NOTIFY`.
//!
//! A lost notification causes only a delay, because each host also polls the view and the queues.

use std::collections::BTreeSet;
use std::time::Duration;

use hearth_db::{ChangeListener, Db, Notification};
use hearth_model::FunctionKey;
use tokio::time::{sleep, timeout};

use super::Cluster;

/// A connection that has been cut off is just silent. So the listener reconnects after this long without a
/// notification.
const MAX_SILENCE: Duration = Duration::from_secs(60);
const DELAY_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// Notices are sent in batches this far apart, which limits the queries that a busy queue causes.
const SEND_INTERVAL: Duration = Duration::from_millis(100);

/// Why a connection for listening was given up.
enum ListenEnd {
    Failed,
    Silent,
}

impl Cluster {
    /// Has every host check the function's queue for invocations that are due.
    pub(crate) fn notify_queue(&self, function: &FunctionKey) {
        self.outgoing_queue_notices.insert(function.clone());
    }

    /// Waits until some host has called [`Self::notify_queue`], and returns the functions whose queues need a check.
    pub(crate) async fn notified_queues(&self) -> BTreeSet<FunctionKey> {
        self.incoming_queue_notices.take_all().await
    }

    /// Sends the notices that [`Self::notify_queue`] collects. Never returns.
    pub(super) async fn send_notifications(&self, db: &Db) {
        loop {
            for function in self.outgoing_queue_notices.take_all().await {
                let _ = db.notify_queue(&function).await;
            }
            sleep(SEND_INTERVAL).await;
        }
    }

    /// Receives notifications, and reconnects whenever the connection may be dead. Never returns.
    pub(super) async fn receive_notifications(&self, database_url: &str) {
        loop {
            tokio::select! {
                end = self.listen(database_url) => match end {
                    ListenEnd::Failed => sleep(DELAY_AFTER_FAILURE).await,
                    ListenEnd::Silent => {}
                },
                // Whatever kept the lease from being renewed has probably cut this connection too.
                () = self.host_lease.next_lapse() => {}
            }
        }
    }

    async fn listen(&self, database_url: &str) -> ListenEnd {
        let Ok(Ok(mut listener)) = timeout(MAX_SILENCE, ChangeListener::open(database_url)).await else {
            return ListenEnd::Failed;
        };
        loop {
            match timeout(MAX_SILENCE, listener.next()).await {
                Ok(Ok(Notification::ClusterChanged)) => self.refresh_view.notify_one(),
                Ok(Ok(Notification::Queue(function))) => self.incoming_queue_notices.insert(function),
                Ok(Err(_)) => return ListenEnd::Failed,
                Err(_) => return ListenEnd::Silent,
            }
        }
    }
}
