//! Tunes glibc's allocator, so that the server holds little more memory than it uses.
//!
//! A deploy needs megabytes for a moment. By default, glibc would keep those for every thread that has ever run a
//! deploy.

/// Makes each buffer of 1 MiB or more come straight from the kernel, and go straight back when it is freed.
pub fn keep_small() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer, and locks the allocator itself.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20)
    };
}

/// Gives the heap's free pages back to the kernel. This blocks for a millisecond or so.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer, and locks the allocator itself.
    unsafe {
        libc::malloc_trim(0)
    };
}
