//! Holds the address of a socket.

use core::ffi::c_int;

use crate::originals::getsockname;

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
