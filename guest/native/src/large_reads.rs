//! Splits a very large read of a file into several system calls.
//!
//! gVisor cannot kill a process in the middle of a call, so one call could fill far more memory than the sandbox has.
//! And if gVisor's garbage collector starts during one long copy, every process waits for it, even the guest.

use core::ffi::c_int;

use crate::{originals, sys};

const MAX_PIECE_BYTES: usize = 8 << 20;
const SEEK_CUR: c_int = 1;

/// Replaces the C library's function of this name.
#[unsafe(no_mangle)]
unsafe extern "C" fn read(file: c_int, buffer: *mut u8, length: usize) -> isize {
    if length <= MAX_PIECE_BYTES || !is_seekable(file) {
        // SAFETY: the caller vouches for the buffer, as it would to the C library's function.
        return unsafe { originals::read(file, buffer, length) };
    }

    let mut total = 0;
    while total < length {
        let piece = (length - total).min(MAX_PIECE_BYTES);
        // SAFETY: the piece lies within the caller's buffer.
        let result = unsafe { originals::read(file, buffer.add(total), piece) };
        let Ok(count) = usize::try_from(result) else {
            // Like the kernel, this reports an error only if nothing has been read.
            return if total == 0 { result } else { total as isize };
        };
        total += count;
        if count < piece {
            break;
        }
    }
    total as isize
}

/// Returns false for a pipe, a socket or a terminal, on which a second read could wait.
fn is_seekable(file: c_int) -> bool {
    sys::keeping_errno(|| sys::lseek(file, 0, SEEK_CUR) >= 0)
}
