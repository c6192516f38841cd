//! This module sends requests to a sandbox's guest over the link, and reads the forms of reply that
//! [`hearth_link::message`] defines.

use std::io;
use std::time::Duration;

use hearth_link::message::{self, Refusal, Request};
use hearth_link::{Link, Stream};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

/// The timeout for each step that needs only the guest, and not the user's program.
pub(super) const GUEST_TIMEOUT: Duration = Duration::from_secs(30);

const MAX_LIST_ITEMS: usize = 100_000;
/// The most bytes that all messages of one list may have together.
const MAX_LIST_BYTES: u64 = 32 << 20;

/// Why an operation on a sandbox's commands or files failed.
#[derive(Debug)]
pub enum WorkError {
    /// The operation cannot be done, although the sandbox is healthy.
    Refused(Refusal),
    /// The stream to the guest broke. `Sandbox::explain_failure` may say why.
    Broken(io::Error),
    /// Reading the caller's own input failed.
    Input(io::Error),
}

impl From<io::Error> for WorkError {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

pub(super) type WorkResult<T> = Result<T, WorkError>;

/// Sends a request, and waits for its reply with no timeout.
pub(super) async fn ask<T: DeserializeOwned>(link: &Link, request: &Request) -> io::Result<T> {
    let mut stream = link.open(&request.encode()?)?;
    message::read(&mut stream).await
}

/// Reads a reply that is either a value or the guest's refusal.
pub(super) async fn read_refusable<T: DeserializeOwned>(source: &mut (impl AsyncRead + Unpin)) -> WorkResult<T> {
    let reply: Result<T, Refusal> = message::read(source).await?;
    reply.map_err(WorkError::Refused)
}

/// Reads a list. Its length and its bytes are limited, because the guest is not trusted.
pub(super) async fn read_list<T: DeserializeOwned>(stream: Stream) -> WorkResult<Vec<T>> {
    let mut stream = stream.take(MAX_LIST_BYTES);
    let mut items = Vec::new();
    while let Some(item) = message::read(&mut stream).await? {
        if items.len() == MAX_LIST_ITEMS {
            let cause = format!("there are more than {MAX_LIST_ITEMS} entries; list them with a command");
            return Err(WorkError::Refused(Refusal::Invalid(cause)));
        }
        items.push(item);
    }
    Ok(items)
}
