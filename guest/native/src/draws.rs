//! Reports that a program with no hook has drawn random bytes.
//!
//! Such a program may have ended by the time of the snapshot and left its result behind, as in `ID=$(uuidgen) node .`.

use core::ffi::{c_int, c_uint, c_void};
use core::sync::atomic::{AtomicBool, Ordering};

use crate::preload::{is_node, is_python};
use crate::protocol::FINDINGS_FILE;
use crate::sys::{self, File};

const PR_GET_NAME: c_int = 16;
/// Rust's standard library asks for its hash seeds with this flag.
const GRND_INSECURE: c_uint = 4;
const MAX_GETENTROPY: usize = 256;
const EINTR: c_int = 4;
const EIO: c_int = 5;

static HAS_REPORTED: AtomicBool = AtomicBool::new(false);

/// Replaces the C library's function of this name.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut c_void, length: usize, flags: c_uint) -> isize {
    if length > 0 && flags & GRND_INSECURE == 0 {
        report();
    }
    // SAFETY: the caller vouches for the buffer, as it would to the C library's function.
    unsafe { sys::syscall(sys::SYS_GETRANDOM, buffer, length, flags as usize) as isize }
}

/// Replaces the C library's function of this name.
#[unsafe(no_mangle)]
unsafe extern "C" fn getentropy(buffer: *mut c_void, length: usize) -> c_int {
    let errno = sys::__errno_location();
    // SAFETY: the caller vouches for the buffer, and `errno` is this thread's own.
    unsafe {
        if length > MAX_GETENTROPY {
            errno.write(EIO);
            return -1;
        }
        // The kernel gives this many bytes in one piece.
        while getrandom(buffer, length, 0) < 0 {
            if errno.read() != EINTR {
                return -1;
            }
        }
    }
    0
}

/// Appends the program's name to the findings file, at most once, if the sandbox is being monitored.
fn report() {
    // The hooks of Python and Node know better which draws matter.
    if is_python() || is_node() || HAS_REPORTED.swap(true, Ordering::Relaxed) {
        return;
    }
    let Some(findings) = File::open(FINDINGS_FILE, sys::O_WRONLY | sys::O_APPEND) else { return };
    let mut line = *b"program ................";
    let name_at = b"program ".len();
    // SAFETY: 16 bytes follow `name_at`, which is the most that a name takes with its NUL.
    unsafe { sys::prctl(PR_GET_NAME, line.as_mut_ptr().add(name_at)) };
    let Some(end) = line.iter().position(|&byte| byte == 0) else { return };
    line[end] = b'\n';
    // SAFETY: the line has at least this many bytes.
    unsafe { sys::write(findings.0, line.as_ptr(), end + 1) };
}
