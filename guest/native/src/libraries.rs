//! Finds a function in each copy of a library that the process has. Python's wheels often bring copies of their own.

use core::ffi::{CStr, c_int, c_void};

use crate::sys::{self, LoadedObject};

const RTLD_LAZY: c_int = 1;
const RTLD_NOLOAD: c_int = 4;

/// A search for the library whose file's name begins with `prefix`, and that comes after `skip` others.
struct Search {
    prefix: &'static [u8],
    skip: usize,
    path: [u8; 4096],
}

/// Calls `action` with the function `name` of the program itself, and with that of each library named `prefix...`.
/// Returns `None` if the process has no `dlopen`.
///
/// # Safety
///
/// `F` is the function's own pointer type.
pub unsafe fn for_each_function<F: Copy + PartialEq>(prefix: &'static [u8], name: &CStr, action: fn(F)) -> Option<()> {
    let dlopen = sys::DLOPEN?;
    let dlclose = sys::DLCLOSE?;
    // SAFETY: this handle is always valid, and the caller vouches for the type.
    let global = unsafe { sys::find_function::<F>(sys::WHOLE_PROCESS, name) };
    if let Some(function) = global {
        action(function);
    }

    for skip in 0.. {
        // The path is copied out, because opening a library from within the search could deadlock.
        let mut search = Search { prefix, skip, path: [0; 4096] };
        // SAFETY: `visit` expects a `Search`, and this one outlives the call.
        if unsafe { sys::dl_iterate_phdr(visit, (&raw mut search).cast()) } == 0 {
            break;
        }
        // SAFETY: the path ends in NUL, and the handle is used only while it is open.
        unsafe {
            let library = dlopen(search.path.as_ptr().cast(), RTLD_LAZY | RTLD_NOLOAD);
            if !library.is_null() {
                if let Some(function) = sys::find_function::<F>(library, name)
                    && Some(function) != global
                {
                    action(function);
                }
                dlclose(library);
            }
        }
    }
    Some(())
}

/// The loader calls this for each loaded object. Returns 1, which ends the search, once it has copied the wanted path.
unsafe extern "C" fn visit(object: *const LoadedObject, _size: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader passes a valid object, whose path ends in NUL.
    let path = unsafe { CStr::from_ptr((*object).path) }.to_bytes_with_nul();
    // SAFETY: `for_each_function` passes a `Search`, which nothing else uses meanwhile.
    let search = unsafe { &mut *search.cast::<Search>() };
    if !path.rsplit(|&byte| byte == b'/').next().is_some_and(|name| name.starts_with(search.prefix)) {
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
