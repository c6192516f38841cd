//! Notices that the data dir's disk is full, and keeps a reserve on it so that the server can recover from that.
//!
//! Even a deletion has to write to the database. So a few files hold some space back, and one of them is given up when
//! the server starts, or something is deleted, on a full disk. They are made again once there is room.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use rustix::fs::FallocateFlags;

use super::Storage;
use super::free_space::FreeSpace;
use crate::data_dir::DataDir;
use crate::error::{Code, Error, Result};

const PIECES: usize = 8;
const PIECE_BYTES: u64 = 8 << 20;
/// With less free space than this, the disk counts as full. What is left goes to the database.
const MIN_FREE_BYTES: u64 = 128 << 20;

/// The files that hold the reserve.
#[derive(Clone)]
pub struct Reserve {
    folder: PathBuf,
    free_space: FreeSpace,
}

impl Reserve {
    pub fn of(data: &DataDir) -> Self {
        Self { folder: data.reserve(), free_space: FreeSpace::of(vec![data.0.clone()]) }
    }

    fn pieces(&self) -> impl Iterator<Item = PathBuf> {
        (0..PIECES).map(|number| self.folder.join(number.to_string()))
    }

    /// Gives up one piece of the reserve if there is no other room.
    pub fn draw_if_needed(&self) {
        if self.free_space.bytes().is_ok_and(|free| free < PIECE_BYTES / 2) {
            let _ = self.pieces().find(|piece| fs::remove_file(piece).is_ok());
        }
    }

    /// Makes the missing pieces, as far as that does not fill the disk. This call blocks.
    pub fn refill(&self) -> io::Result<()> {
        for piece in self.pieces().filter(|piece| !piece.exists()) {
            if self.free_space.bytes()? < MIN_FREE_BYTES + PIECE_BYTES {
                break;
            }
            fs::create_dir_all(&self.folder)?;
            rustix::fs::fallocate(File::create(piece)?, FallocateFlags::empty(), 0, PIECE_BYTES)?;
        }
        Ok(())
    }
}

impl Storage {
    /// Fails if the disk is full. Call this before work that would write much to it.
    pub fn check_room(&self) -> Result<()> {
        match self.free_space.bytes() {
            Ok(free) if free < MIN_FREE_BYTES => Err(Error::disk_full()),
            _ => Ok(()),
        }
    }

    /// Returns the error for a failure of the runtime, which does not say so itself when the disk is the cause.
    pub fn explain(&self, cause: String) -> Error {
        self.check_room().err().unwrap_or_else(|| Code::Unavailable.because(cause))
    }
}
