//! Refills the buffers in which JavaScript libraries such as nanoid keep random bytes for their next ids.
//!
//! Such a library calls nothing until its buffer is used up, so Node's hook would never get to refill it.

use core::ptr::null_mut;
use core::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use crate::sys;

/// Node's hook has the same bound.
const MAX_POOLS: usize = 64;

/// One registered buffer. A length of 0 marks a free slot.
struct Pool {
    bytes: AtomicPtr<u8>,
    length: AtomicUsize,
}

static POOLS: [Pool; MAX_POOLS] =
    [const { Pool { bytes: AtomicPtr::new(null_mut()), length: AtomicUsize::new(0) } }; MAX_POOLS];

/// Registers a buffer to be refilled after each restore. Does nothing once `MAX_POOLS` are registered.
///
/// # Safety
///
/// Only one thread calls this, and the bytes may be overwritten for as long as the process lasts.
pub unsafe fn add(bytes: *mut u8, length: usize) {
    if let Some(free) = POOLS.iter().find(|pool| pool.length.load(Ordering::Relaxed) == 0) {
        free.bytes.store(bytes, Ordering::Relaxed);
        free.length.store(length, Ordering::Release);
    }
}

pub fn refill_all() {
    for pool in &POOLS {
        let length = pool.length.load(Ordering::Acquire);
        if length > 0 {
            // SAFETY: the caller of `add` has vouched for these bytes.
            unsafe { sys::syscall(sys::SYS_GETRANDOM, pool.bytes.load(Ordering::Relaxed), length, 0usize) };
        }
    }
}
