//! Keeps track of what changes in a kept sandbox's files, and sends those changes to the host as deltas.
//!
//! Tracking begins with the host's first request for a delta, so a pooled sandbox pays nothing for it. From then on,
//! the link sends the host a notice ahead of any output that follows a change. The host can thus pass a response on at
//! once if it has had no notice, and otherwise commit a delta first.
//!
//! | Module | Its job |
//! |---|---|
//! | `events` | Reads inotify, which says what may have changed. |
//! | `open_files` | Finds the files that can change without an event, through a memory mapping. |
//! | `index` | Remembers the files as the host last got them. |
//! | `tracker` | Decides which paths to compare with the index. |
//! | `pass`, `pages` | Compare those paths, and send the differences. |

mod events;
mod index;
mod open_files;
mod pages;
mod pass;
mod tracker;

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hearth_link::changes::{DeltaRequest, MAGIC, Record, Whole};
use hearth_link::{Link, Stream};
use tokio::sync::{Mutex, watch};

use self::events::Events;
pub use self::events::Kernel;
use self::tracker::Tracker;
use crate::layer::BatchWriter;
use crate::processes::Processes;
use crate::reply::send;
use crate::root::Disk;

/// After this many passes in which the files kept changing, the processes are halted for a last one.
const MAX_PASSES_WHILE_RUNNING: usize = 3;
/// The pause between two reads of the events, which keeps a busy writer from waking the guest at each write.
const EVENT_READ_INTERVAL: Duration = Duration::from_millis(50);
/// The log is long once it is this many times the size of the files, plus `LOG_ALLOWANCE_BYTES`.
const LONG_LOG_FACTOR: u64 = 2;
const LOG_ALLOWANCE_BYTES: u64 = 1 << 20;
/// The log is also long once this many snapshots have added to it, because each leaves a pack in the store.
const MAX_SNAPSHOTS_IN_LOG: u32 = 32;

/// The tracking of one sandbox's files. It outlives incarnations.
pub struct Changes {
    kernel: Kernel,
    /// This is `None` until the first delta, and after a delta that was cut short.
    log: Mutex<Option<Log>>,
    /// The events of the current tracker.
    events: watch::Sender<Option<Arc<Events>>>,
}

/// The guest's side of one change log, which began with a whole delta.
struct Log {
    tracker: Tracker,
    bytes: u64,
    snapshots: u32,
}

impl Log {
    fn is_long(&self) -> bool {
        let max_bytes = LONG_LOG_FACTOR * self.tracker.whole_delta_bytes() + LOG_ALLOWANCE_BYTES;
        self.bytes > max_bytes || self.snapshots >= MAX_SNAPSHOTS_IN_LOG
    }
}

impl Changes {
    pub fn new(kernel: Kernel) -> Self {
        Self { kernel, log: Mutex::default(), events: watch::Sender::new(None) }
    }

    /// Replies whether the next delta is whole, and then sends that delta. If nothing has changed, it has no bytes.
    pub async fn send_delta(
        &self,
        request: DeltaRequest,
        disk: &Disk,
        processes: &Processes,
        link: &Link,
        stream: &mut Stream,
    ) -> io::Result<()> {
        let mut current_log = self.log.lock().await;
        // The log is put back only after a success, because a failure leaves its index ahead of what the host has.
        let continued = current_log.take().filter(|log| match request.whole {
            Whole::No => true,
            Whole::IfLogIsLong => !log.is_long(),
            Whole::Yes => false,
        });
        let is_whole = continued.is_none();
        let mut log = match continued {
            Some(log) => log,
            None => Log { tracker: Tracker::new(self.kernel)?, bytes: 0, snapshots: 0 },
        };

        let events = log.tracker.events();
        if is_whole {
            self.events.send_replace(Some(events.clone()));
        }
        link.set_notice_check(move || events.is_notice_due());
        send(stream, is_whole).await?;

        let mut output = BatchWriter::new(stream, MAGIC);
        if is_whole {
            output.add(Record::Reset).await?;
        }
        send_changes(&mut log.tracker, request.includes_tmp, disk, processes, &mut output).await?;
        if output.record_count > 0 {
            output.add(Record::End).await?;
            output.flush().await?;
            log.bytes += output.sent_bytes;
        }
        log.snapshots += u32::from(request.whole == Whole::IfLogIsLong);
        *current_log = Some(log);
        Ok(())
    }

    /// Reads events as they come, for as long as the incarnation lasts. gVisor would otherwise queue them without
    /// limit, and Linux would drop them.
    pub async fn read_events(self: Rc<Self>) -> io::Result<()> {
        let mut current = self.events.subscribe();
        loop {
            let events = current.borrow_and_update().clone();
            let read_next = async {
                let Some(events) = events else { return std::future::pending().await };
                events.read_when_ready().await?;
                tokio::time::sleep(EVENT_READ_INTERVAL).await;
                io::Result::Ok(())
            };
            tokio::select! {
                outcome = read_next => outcome?,
                _ = current.changed() => {}
            }
        }
    }
}

/// Makes passes until what has been sent equals the files at one instant, so that a database's files agree.
///
/// That is so after a pass that found no difference and during which nothing was written. It is also so after any pass
/// over a halted sandbox.
async fn send_changes(
    tracker: &mut Tracker,
    includes_tmp: bool,
    disk: &Disk,
    processes: &Processes,
    output: &mut BatchWriter<'_, Record>,
) -> io::Result<()> {
    if !processes.is_halted() {
        for _ in 0..MAX_PASSES_WHILE_RUNNING {
            let count_before = output.record_count;
            pass::run(tracker, disk.upper_layer()?, includes_tmp, output).await?;
            let was_written_meanwhile = tracker.has_new_writes(includes_tmp);
            if output.record_count == count_before && !was_written_meanwhile {
                tracker.finish_delta();
                return Ok(());
            }
        }
    }
    let _halt = processes.halt_briefly().await?;
    pass::run(tracker, disk.upper_layer()?, includes_tmp, output).await?;
    tracker.finish_delta();
    Ok(())
}
