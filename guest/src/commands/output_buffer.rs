//! Keeps the newest output of a command, for readers that attach later or that are behind.
//!
//! Output is kept in chunks, which are numbered from 0 in the order in which the command wrote them.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use hearth_link::message::Channel;

/// How many bytes of output are kept, counting `CHUNK_OVERHEAD`. The command is made to wait while a reader is further
/// behind than this.
const MAX_COST: usize = 256 << 10;
/// The memory that a chunk is taken to cost besides its bytes.
const CHUNK_OVERHEAD: usize = 64;

/// The number of the next chunk that a reader needs. The buffer keeps that chunk for as long as the cursor exists.
pub type Cursor = Rc<Cell<usize>>;

/// The kept output of one command.
#[derive(Default)]
pub struct OutputBuffer {
    chunks: VecDeque<(Channel, Vec<u8>)>,
    /// The number of `chunks[0]`.
    first: usize,
    /// The memory that `chunks` uses, in bytes.
    cost: usize,
    dropped_bytes: u64,
    cursors: Vec<Weak<Cell<usize>>>,
}

impl OutputBuffer {
    pub fn push(&mut self, channel: Channel, bytes: Vec<u8>) {
        self.cost += bytes.len() + CHUNK_OVERHEAD;
        self.chunks.push_back((channel, bytes));
    }

    /// Returns a copy of the chunk that `cursor` points at, or `None` if the command has yet to write that chunk.
    pub fn chunk_at(&self, cursor: &Cursor) -> Option<(Channel, Vec<u8>)> {
        self.chunks.get(cursor.get() - self.first).cloned()
    }

    /// Returns how many bytes of output came before the oldest chunk that is kept.
    pub fn dropped_bytes(&self) -> u64 {
        self.dropped_bytes
    }

    pub fn cursor_at_oldest(&mut self) -> Cursor {
        self.add_cursor(self.first)
    }

    pub fn cursor_at_end(&mut self) -> Cursor {
        self.add_cursor(self.first + self.chunks.len())
    }

    fn add_cursor(&mut self, number: usize) -> Cursor {
        let cursor = Rc::new(Cell::new(number));
        self.cursors.push(Rc::downgrade(&cursor));
        cursor
    }

    /// Drops the oldest chunks, unless a reader still needs them, until the buffer is within its limit. Returns
    /// whether the buffer can take more output.
    pub fn make_room(&mut self) -> bool {
        self.cursors.retain(|cursor| cursor.strong_count() > 0);
        let cursors = self.cursors.iter().filter_map(Weak::upgrade);
        let oldest_needed = cursors.map(|cursor| cursor.get()).min().unwrap_or(usize::MAX);

        while self.cost > MAX_COST
            && self.first < oldest_needed
            && let Some((_, bytes)) = self.chunks.pop_front()
        {
            self.first += 1;
            self.cost -= bytes.len() + CHUNK_OVERHEAD;
            self.dropped_bytes += bytes.len() as u64;
        }
        self.cost <= MAX_COST
    }
}
