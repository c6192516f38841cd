//! Calls the C library's own versions of the functions that this library replaces for the program.

use core::ffi::{CStr, c_int, c_long, c_void};
use core::sync::atomic::{AtomicPtr, Ordering};

use crate::sys;

/// The library handle with which `dlsym` finds the definition that comes after this library's.
const RTLD_NEXT: *mut c_void = usize::MAX as *mut c_void;

/// Declares functions that call the next definition of their name, and `find_originals`, which looks those up.
///
/// Each makes the bare system call if no definition is known. That is so before `find_originals` has run, and in a
/// program without `dlsym`.
macro_rules! originals {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty = [$x86_64:literal, $aarch64:literal];)*) => {
        struct Originals {
            $($name: AtomicPtr<c_void>,)*
        }
        static ORIGINALS: Originals = Originals { $($name: AtomicPtr::new(core::ptr::null_mut()),)* };

        /// Call this before `main`. A later `dlsym` could deadlock in a signal handler, or after a fork.
        pub fn find_originals() {
            $(remember(&ORIGINALS.$name, concat!(stringify!($name), "\0"));)*
        }

        $(
            /// # Safety
            ///
            /// The arguments are valid for the C function of this name.
            pub unsafe fn $name($($argument: $kind),*) -> $result {
                type Original = unsafe extern "C" fn($($kind),*) -> $result;
                const NUMBER: c_long = if cfg!(target_arch = "x86_64") { $x86_64 } else { $aarch64 };
                let address = ORIGINALS.$name.load(Ordering::Relaxed);
                // SAFETY: the address is null or that of this function, and the caller vouches for the arguments.
                unsafe {
                    match core::mem::transmute::<*mut c_void, Option<Original>>(address) {
                        Some(original) => original($($argument),*),
                        None => sys::syscall(NUMBER, $($argument as usize),*) as $result,
                    }
                }
            }
        )*
    };
}

originals! {
    accept4(listener: c_int, address: *mut u8, length: *mut u32, flags: c_int) -> c_int = [288, 242];
    getsockname(socket: c_int, address: *mut u8, length: *mut u32) -> c_int = [51, 204];
    getpeername(socket: c_int, address: *mut u8, length: *mut u32) -> c_int = [52, 205];
    setsockopt(socket: c_int, level: c_int, name: c_int, value: *const u8, length: u32) -> c_int = [54, 208];
    getsockopt(socket: c_int, level: c_int, name: c_int, value: *mut u8, length: *mut u32) -> c_int = [55, 209];
    ioctl(file: c_int, request: usize, argument: *mut c_void) -> c_int = [16, 29];
    epoll_ctl(epoll: c_int, operation: c_int, file: c_int, event: *mut u32) -> c_int = [233, 21];
    read(file: c_int, buffer: *mut u8, length: usize) -> isize = [0, 63];
}

fn remember(original: &AtomicPtr<c_void>, name_with_nul: &str) {
    let Ok(name) = CStr::from_bytes_with_nul(name_with_nul.as_bytes()) else { return };
    // SAFETY: this handle is always valid, and the result is only an address.
    if let Some(address) = unsafe { sys::find_function(RTLD_NEXT, name) } {
        original.store(address, Ordering::Relaxed);
    }
}
