//! Sends records and their content to the host in batches, as both saved files and deltas are sent.

use std::io;

use hearth_link::Stream;
use hearth_link::disk::batch_head;
use serde::Serialize;
use tokio::io::AsyncWriteExt;

/// A batch is sent once it has this much content, or `BATCH_RECORDS` records.
const BATCH_BYTES: usize = 512 << 10;
const BATCH_RECORDS: usize = 512;

/// Collects records of the type `R`, and writes each full batch to a stream.
pub struct BatchWriter<'a, R> {
    stream: &'a mut Stream,
    magic: &'static [u8; 8],
    records: Vec<R>,
    content: Vec<u8>,
    /// How many records have been added in all.
    pub record_count: u64,
    /// How many bytes have been written to the stream.
    pub sent_bytes: u64,
}

impl<'a, R: Serialize> BatchWriter<'a, R> {
    pub fn new(stream: &'a mut Stream, magic: &'static [u8; 8]) -> Self {
        Self { stream, magic, records: Vec::new(), content: Vec::new(), record_count: 0, sent_bytes: 0 }
    }

    pub async fn add(&mut self, record: R) -> io::Result<()> {
        self.add_with_content(record, &[]).await
    }

    /// Adds a record that describes `pages`, which must be padded to a whole number of pages.
    pub async fn add_with_content(&mut self, record: R, pages: &[u8]) -> io::Result<()> {
        self.record_count += 1;
        self.records.push(record);
        self.content.extend_from_slice(pages);
        if self.records.len() >= BATCH_RECORDS || self.content.len() >= BATCH_BYTES {
            self.flush().await?;
        }
        Ok(())
    }

    /// Sends the records that have not been sent yet, if there are any.
    pub async fn flush(&mut self) -> io::Result<()> {
        if self.records.is_empty() {
            return Ok(());
        }
        let head = batch_head(self.magic, &std::mem::take(&mut self.records))?;
        self.stream.write_all(&head).await?;
        self.stream.write_all(&self.content).await?;
        self.sent_bytes += (head.len() + self.content.len()) as u64;
        self.content.clear();
        Ok(())
    }
}
