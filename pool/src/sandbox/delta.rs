//! This module asks a sandbox's guest what has changed in its files. `hearth_link::changes` defines the answers.

use std::io;

use hearth_link::changes::DeltaRequest;
use hearth_link::message::{self, Request};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::Sandbox;

/// The guest's next delta, which has yet to be read.
pub struct IncomingDelta<R> {
    /// Whether the delta holds all files, so that no earlier one is needed.
    pub is_whole: bool,
    /// The delta's bytes. There are none if nothing has changed.
    pub content: R,
}

impl Sandbox {
    /// Counts the guest's notices. Once a delta has been asked for, a notice comes ahead of the first output that may
    /// follow a change to the files. So while this count stands still, no output depends on a change.
    pub fn change_notices(&self) -> u64 {
        self.link.notices_received()
    }

    /// Asks for the next delta. Its content ends after [`Self::max_saved_bytes`], which means that it was too large.
    /// If it is not read to its end, the next request must be for a whole delta.
    pub async fn next_delta(&self, request: DeltaRequest) -> io::Result<IncomingDelta<impl AsyncRead + use<>>> {
        let mut stream = self.link.open(&Request::Delta(request).encode()?)?;
        let is_whole = message::read(&mut stream).await?;
        Ok(IncomingDelta { is_whole, content: stream.take(self.max_saved_bytes()) })
    }
}
