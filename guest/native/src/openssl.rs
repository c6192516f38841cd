//! Reseeds each OpenSSL that the process has. Python's wheels often bring one of their own.

use core::ffi::{CStr, c_int, c_void};

use crate::sys::{self, LoadedObject};

const RTLD_LAZY: c_int = 1;
const RTLD_NOLOAD: c_int = 4;

type RandSeed = unsafe extern "C" fn(*const u8, c_int);

/// A search for the libcrypto that comes after `skip` others.
struct Search {
    skip: usize,
    path: [u8; 4096],
}

pub fn reseed_all() {
    // SAFETY: this handle is always valid.
    let global = unsafe { sys::find_function::<RandSeed>(sys::WHOLE_PROCESS, c"RAND_seed") };
    global.into_iter().for_each(reseed);
    let mut number = 0;
    while reseed_library(number, global).is_some() {
        number += 1;
    }
}

/// Returns `None` if the process has no libcrypto of this number.
fn reseed_library(number: usize, already_done: Option<RandSeed>) -> Option<()> {
    let dlopen = sys::DLOPEN?;
    let dlclose = sys::DLCLOSE?;
    // The path is copied out, because opening a library from within the search could deadlock.
    let mut search = Search { skip: number, path: [0; 4096] };
    // SAFETY: `visit` expects a `Search`, and this one outlives the call.
    if unsafe { sys::dl_iterate_phdr(visit, (&raw mut search).cast()) } == 0 {
        return None;
    }
    // SAFETY: the path ends in NUL, and the handle is used only while it is open.
    unsafe {
        let library = dlopen(search.path.as_ptr().cast(), RTLD_LAZY | RTLD_NOLOAD);
        if !library.is_null() {
            let own = sys::find_function::<RandSeed>(library, c"RAND_seed");
            own.filter(|&own| already_done.is_none_or(|done| !core::ptr::fn_addr_eq(own, done)))
                .into_iter()
                .for_each(reseed);
            dlclose(library);
        }
    }
    Some(())
}

unsafe extern "C" fn visit(object: *const LoadedObject, _size: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader passes a valid object, whose path ends in NUL.
    let path = unsafe { CStr::from_ptr((*object).path) }.to_bytes_with_nul();
    // SAFETY: `reseed_library` passes a `Search`, which nothing else uses meanwhile.
    let search = unsafe { &mut *search.cast::<Search>() };
    if !path.rsplit(|&byte| byte == b'/').next().is_some_and(|name| name.starts_with(b"libcrypto")) {
        return 0;
    }
    if search.skip > 0 {
        search.skip -= 1;
        return 0;
    }
    let Some(copy) = search.path.get_mut(..path.len()) else { return 0 };
    copy.copy_from_slice(path);
    1
}

/// This reseeds the primary generator. Those of each thread notice that at their next use, and follow.
fn reseed(rand_seed: RandSeed) {
    let mut seed = [0u8; 48];
    // SAFETY: both calls are given the buffer's true length.
    unsafe {
        sys::syscall(sys::SYS_GETRANDOM, seed.as_mut_ptr(), seed.len(), 0usize);
        rand_seed(seed.as_ptr(), seed.len() as c_int);
    }
}
