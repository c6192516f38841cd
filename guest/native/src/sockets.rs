//! Calls the C library's own socket functions, which [`crate::direct`] replaces for the program.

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
    ($($name:ident($($argument:ident: $kind:ty),*) = [$x86_64:literal, $aarch64:literal];)*) => {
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
            pub unsafe fn $name($($argument: $kind),*) -> c_int {
                const NUMBER: c_long = if cfg!(target_arch = "x86_64") { $x86_64 } else { $aarch64 };
                let address = ORIGINALS.$name.load(Ordering::Relaxed);
                // SAFETY: the address is null or that of this function, and the caller vouches for the arguments.
                unsafe {
                    match core::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($kind),*) -> c_int>>(address) {
                        Some(original) => original($($argument),*),
                        None => sys::syscall(NUMBER, $($argument as usize),*) as c_int,
                    }
                }
            }
        )*
    };
}

originals! {
    accept4(listener: c_int, address: *mut u8, length: *mut u32, flags: c_int) = [288, 242];
    getsockname(socket: c_int, address: *mut u8, length: *mut u32) = [51, 204];
    getpeername(socket: c_int, address: *mut u8, length: *mut u32) = [52, 205];
    setsockopt(socket: c_int, level: c_int, name: c_int, value: *const u8, length: u32) = [54, 208];
    getsockopt(socket: c_int, level: c_int, name: c_int, value: *mut u8, length: *mut u32) = [55, 209];
    ioctl(file: c_int, request: usize, argument: *mut c_void) = [16, 29];
    epoll_ctl(epoll: c_int, operation: c_int, file: c_int, event: *mut u32) = [233, 21];
}

fn remember(original: &AtomicPtr<c_void>, name_with_nul: &str) {
    let Ok(name) = CStr::from_bytes_with_nul(name_with_nul.as_bytes()) else { return };
    // SAFETY: this handle is always valid, and the result is only an address.
    if let Some(address) = unsafe { sys::find_function(RTLD_NEXT, name) } {
        original.store(address, Ordering::Relaxed);
    }
}

/// The size of `struct sockaddr_storage`.
const MAX_ADDRESS_BYTES: usize = 128;

/// A socket address of any family, as the kernel encodes it.
#[repr(C, align(8))]
#[derive(Clone, Copy)]
pub struct Address {
    pub bytes: [u8; MAX_ADDRESS_BYTES],
    pub length: u32,
}

impl Address {
    /// Joins `parts` into an address. Whatever does not fit is left out.
    pub fn from_parts(parts: &[&[u8]]) -> Self {
        let mut address = Self { bytes: [0; MAX_ADDRESS_BYTES], length: 0 };
        for (byte, source) in address.bytes.iter_mut().zip(parts.iter().copied().flatten()) {
            *byte = *source;
            address.length += 1;
        }
        address
    }

    /// Has `call` write an address, and returns that together with the call's result.
    pub fn written_by(call: impl FnOnce(*mut u8, *mut u32) -> c_int) -> (Self, c_int) {
        let mut address = Self { bytes: [0; MAX_ADDRESS_BYTES], length: MAX_ADDRESS_BYTES as u32 };
        let result = call(address.bytes.as_mut_ptr(), &raw mut address.length);
        (address, result)
    }

    /// Returns the address that `socket` is bound to.
    pub fn of(socket: c_int) -> Option<Self> {
        // SAFETY: the call is given a buffer and its true length.
        let (address, result) = Self::written_by(|bytes, length| unsafe { getsockname(socket, bytes, length) });
        (result == 0).then_some(address)
    }

    pub fn family(&self) -> u16 {
        u16::from_ne_bytes([self.bytes[0], self.bytes[1]])
    }

    /// Gives the address to a C caller as the kernel would: cut to fit, and with its whole length.
    ///
    /// # Safety
    ///
    /// Either pointer is null, or `buffer` has as many bytes as `length` says.
    pub unsafe fn copy_to(&self, buffer: *mut u8, length: *mut u32) {
        if buffer.is_null() || length.is_null() {
            return;
        }
        // SAFETY: the caller vouches for the pointers, and no more is copied than either side has.
        unsafe {
            let count = length.read().min(self.length).min(MAX_ADDRESS_BYTES as u32);
            buffer.copy_from_nonoverlapping(self.bytes.as_ptr(), count as usize);
            length.write(self.length);
        }
    }
}
