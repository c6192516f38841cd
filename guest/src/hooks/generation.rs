//! Publishes the generation, which is the count of restores, in a page that every hooked process maps.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU32;

use rustix::mm::{MapFlags, ProtFlags};
use rustix::thread::futex;

use super::path_of;
use super::protocol::GENERATION_FILE;

/// The guest's handle on the shared count.
pub struct Generation {
    file: File,
    /// Only the kernel reads this mapping. The guest writes through `file` instead, because user code that runs as root
    /// could truncate the file, and a store to the mapping would then fault.
    futex: &'static AtomicU32,
    count: Cell<u32>,
}

impl Generation {
    pub fn create() -> io::Result<Self> {
        let file = File::create_new(path_of(GENERATION_FILE))?;
        file.set_len(size_of::<u32>() as u64)?;
        // SAFETY: the kernel chooses an aligned address that nothing uses, and the mapping is never removed.
        let futex = unsafe {
            let address =
                rustix::mm::mmap(std::ptr::null_mut(), size_of::<u32>(), ProtFlags::READ, MapFlags::SHARED, &file, 0)?;
            AtomicU32::from_ptr(address.cast())
        };
        Ok(Self { file, futex, count: Cell::new(0) })
    }

    pub fn get(&self) -> u32 {
        self.count.get()
    }

    /// Adds one to the generation, wakes every reseeder thread, and returns the new generation.
    pub fn raise(&self) -> u32 {
        let generation = self.get().wrapping_add(1);
        self.count.set(generation);
        // These fail only if user code has damaged the file, which must not keep the sandbox from waking.
        let _ = rustix::io::pwrite(&self.file, &generation.to_ne_bytes(), 0);
        let _ = futex::wake(self.futex, futex::Flags::empty(), i32::MAX as u32);
        generation
    }
}
