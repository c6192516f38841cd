//! Keeps the server's memory near what it uses. glibc would keep the megabytes that each deploy needs for a moment, once
//! for every thread that has ever run one.

/// Large buffers then come straight from the kernel, and go straight back.
pub fn keep_small() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer, and locks the allocator itself.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20)
    };
}

/// Gives free pages back. It takes a millisecond or so.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer, and locks the allocator itself.
    unsafe {
        libc::malloc_trim(0)
    };
}
