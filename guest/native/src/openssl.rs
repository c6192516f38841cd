//! Reseeds each OpenSSL that the process has.

use core::ffi::c_int;

use crate::libraries::Copies;
use crate::sys;

type RandSeed = unsafe extern "C" fn(*const u8, c_int);

/// The OpenSSLs of the process. Keeping this value makes later reseeds quicker.
pub struct OpenSsl(Copies<RandSeed>);

impl OpenSsl {
    pub fn new() -> Self {
        // SAFETY: this is the function's type in every version of OpenSSL.
        Self(unsafe { Copies::new(b"libcrypto", c"RAND_seed") })
    }

    pub fn reseed_all(&mut self) {
        self.0.for_each(reseed);
    }
}

/// Reseeds one OpenSSL's primary generator. Each thread's own generators notice that at their next use, and reseed too.
fn reseed(rand_seed: RandSeed) {
    let mut seed = [0u8; 48];
    // SAFETY: both calls are given the buffer's true length.
    unsafe {
        sys::syscall(sys::SYS_GETRANDOM, seed.as_mut_ptr(), seed.len(), 0usize);
        rand_seed(seed.as_ptr(), seed.len() as c_int);
    }
}
