//! One delta that the host has fetched from a guest, and has not committed yet.

use std::fs::File;
use std::io;
use std::path::Path;

use hearth_link::changes::{DeltaRequest, Whole};
use hearth_link::disk::{PAGE, malformed};
use hearth_pool::{CHANGES, IncomingDelta, Sandbox};
use tokio::io::{AsyncRead, AsyncReadExt, BufReader};
use tokio::time::timeout;

use super::rows;
use crate::error::{Code, Error, Result};
use crate::storage::{Scratch, Storage};

/// A larger delta goes to the store, and not into the database.
pub(super) const MAX_ROW_DELTA_BYTES: u64 = 2 << 20;
const COPY_BUFFER_BYTES: usize = 256 << 10;

pub(super) struct Delta {
    pub number: i64,
    pub is_whole: bool,
    /// The delta's size before compression.
    pub bytes: u64,
    content: Content,
}

enum Content {
    /// The delta as its row holds it.
    Row(Vec<u8>),
    /// A folder with the delta in the file [`CHANGES`].
    File(Scratch),
}

impl Delta {
    /// Asks the guest for its next delta, and reads all of that.
    pub async fn fetch(sandbox: &Sandbox, storage: &Storage, request: DeltaRequest, number: i64) -> Result<Self> {
        let receive = async {
            let IncomingDelta { is_whole, content } = sandbox.next_delta(request).await?;
            let (content, bytes) = receive(content, storage).await?;
            let lacks_files = if is_whole { bytes == 0 } else { request.whole == Whole::Yes };
            if bytes >= sandbox.max_saved_bytes() {
                return Err(io::Error::other("there are too many; delete some"));
            } else if lacks_files || !bytes.is_multiple_of(PAGE as u64) {
                return Err(malformed());
            }
            Ok(Self { number, is_whole, bytes, content })
        };
        let failed = |cause| Code::Unavailable.because(format!("the sandbox's files could not be saved: {cause}"));
        match timeout(sandbox.timeout_for_files(), receive).await {
            Ok(Ok(delta)) => Ok(delta),
            Ok(Err(error)) if error.kind() == io::ErrorKind::StorageFull => Err(Error::from(error)),
            Ok(Err(error)) => Err(failed(error.to_string())),
            Err(_) => Err(failed("that took too long; a huge sparse file can be the cause".into())),
        }
    }

    /// Returns the content of the delta's row, or `None` if it is too large for one.
    pub fn row_content(&self) -> Option<&[u8]> {
        match &self.content {
            Content::Row(content) => Some(content),
            Content::File(_) => None,
        }
    }

    /// Appends the delta to the file `path`. This call blocks.
    pub fn append_to(&self, path: &Path) -> io::Result<()> {
        let mut log = rows::open_at_end(path)?;
        match &self.content {
            Content::Row(content) => rows::decode_into(content, &mut log),
            Content::File(folder) => io::copy(&mut File::open(folder.join(CHANGES))?, &mut log).map(drop),
        }
    }
}

/// Reads a delta into memory if it is small, and otherwise into a file. Also returns its size.
async fn receive(mut source: impl AsyncRead + Unpin, storage: &Storage) -> io::Result<(Content, u64)> {
    let mut start = Vec::new();
    let count = (&mut source).take(MAX_ROW_DELTA_BYTES + 1).read_to_end(&mut start).await? as u64;
    if count <= MAX_ROW_DELTA_BYTES {
        return Ok((Content::Row(rows::encode(&start)?), count));
    }

    let folder = storage.scratch_folder()?;
    let mut file = tokio::fs::File::create_new(folder.join(CHANGES)).await?;
    let mut source = BufReader::with_capacity(COPY_BUFFER_BYTES, start.as_slice().chain(source));
    let count = tokio::io::copy_buf(&mut source, &mut file).await?;
    Ok((Content::File(folder), count))
}
