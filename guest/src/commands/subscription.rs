//! Sends the output and the end of a command to one reader on the host. A command may have several readers.

use std::io;
use std::rc::Rc;

use hearth_link::exec::Event;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::command::Command;
use super::output_buffer::Cursor;

/// One reader's position in a command's output. The reader misses nothing from that position on.
pub struct Subscription {
    command: Rc<Command>,
    cursor: Cursor,
    /// How many bytes were dropped before the reader came.
    missed_bytes: u64,
}

impl Subscription {
    /// Begins at the oldest output that is kept.
    pub fn from_oldest(command: &Rc<Command>) -> Self {
        let mut buffer = command.buffer.borrow_mut();
        Self { command: command.clone(), cursor: buffer.cursor_at_oldest(), missed_bytes: buffer.dropped_bytes() }
    }

    /// Leaves out all that the command has written so far.
    pub fn from_now(command: &Rc<Command>) -> Self {
        let cursor = command.buffer.borrow_mut().cursor_at_end();
        Self { command: command.clone(), cursor, missed_bytes: 0 }
    }

    /// Writes the command's events to `sink`, up to and including its end.
    pub async fn send_events(&self, sink: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        if self.missed_bytes > 0 {
            sink.write_all(&Event::Dropped(self.missed_bytes).encode()?).await?;
        }
        loop {
            let mut changes = self.command.changed.subscribe();
            let chunk = self.command.buffer.borrow().chunk_at(&self.cursor);
            if let Some((channel, bytes)) = chunk {
                sink.write_all(&Event::Output(channel, bytes).encode()?).await?;
                self.cursor.update(|number| number + 1);
                // The command may be waiting for this reader to catch up.
                self.command.changed.send_replace(());
            } else if let Some(ending) = self.command.ending() {
                return sink.write_all(&Event::Ended(ending).encode()?).await;
            } else {
                let _ = changes.changed().await;
            }
        }
    }
}

impl Drop for Subscription {
    /// Releases the output that this reader had yet to read, so that the command stops waiting for it.
    fn drop(&mut self) {
        self.cursor.set(usize::MAX);
        self.command.changed.send_replace(());
    }
}
