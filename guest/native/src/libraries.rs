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

/// The copies of one function: that of the program itself, and that of each library named `prefix...`.
pub struct Copies<F> {
    prefix: &'static [u8],
    name: &'static CStr,
    /// The result of the last search, if it found no copy but the program's. A search reads every library's symbols,
    /// and after a restore each library costs page faults.
    known: Option<SearchResult<F>>,
}

struct SearchResult<F> {
    function: Option<F>,
    /// The result holds until [`count_library_changes`] returns another number than this.
    library_changes: u64,
}

impl<F: Copy + PartialEq> Copies<F> {
    /// # Safety
    ///
    /// `F` is the function's own pointer type.
    pub unsafe fn new(prefix: &'static [u8], name: &'static CStr) -> Self {
        Self { prefix, name, known: None }
    }

    /// Calls `action` with each copy.
    pub fn for_each(&mut self, action: fn(F)) {
        let library_changes = count_library_changes();
        if let Some(known) = &self.known
            && known.library_changes == library_changes
        {
            return known.function.into_iter().for_each(action);
        }

        // SAFETY: this handle is always valid, and the caller of `new` has vouched for the type.
        let global = unsafe { sys::find_function::<F>(sys::WHOLE_PROCESS, self.name) };
        global.into_iter().for_each(action);
        let other_count = self.for_each_other_than(global, action);
        self.known = (other_count == 0).then_some(SearchResult { function: global, library_changes });
    }

    /// Calls `action` with each library's copy that is not `global`, and returns how many those are.
    fn for_each_other_than(&self, global: Option<F>, action: fn(F)) -> usize {
        let (Some(dlopen), Some(dlclose)) = (sys::DLOPEN, sys::DLCLOSE) else { return 0 };
        let mut count = 0;
        for skip in 0.. {
            // The path is copied out, because opening a library from within the search could deadlock.
            let mut search = Search { prefix: self.prefix, skip, path: [0; 4096] };
            // SAFETY: `visit` expects a `Search`, and this one outlives the call.
            if unsafe { sys::dl_iterate_phdr(visit, (&raw mut search).cast()) } == 0 {
                break;
            }
            // SAFETY: the path ends in NUL, and the handle is used only while it is open.
            unsafe {
                let library = dlopen(search.path.as_ptr().cast(), RTLD_LAZY | RTLD_NOLOAD);
                if !library.is_null() {
                    if let Some(function) = sys::find_function::<F>(library, self.name)
                        && Some(function) != global
                    {
                        action(function);
                        count += 1;
                    }
                    dlclose(library);
                }
            }
        }
        count
    }
}

/// Returns how many times the process has loaded or unloaded a library.
fn count_library_changes() -> u64 {
    unsafe extern "C" fn read_counts(object: *const LoadedObject, _size: usize, count: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid object, and `count` is the `u64` below.
        unsafe { count.cast::<u64>().write((*object).loads.wrapping_add((*object).unloads)) };
        // Every object has the same counts, so this ends the walk.
        1
    }
    let mut count = 0u64;
    // SAFETY: `read_counts` expects a `u64`, and this one outlives the call.
    unsafe { sys::dl_iterate_phdr(read_counts, (&raw mut count).cast()) };
    count
}

/// The loader calls this for each loaded object. Returns 1, which ends the search, once it has copied the wanted path.
unsafe extern "C" fn visit(object: *const LoadedObject, _size: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader passes a valid object, whose path ends in NUL.
    let path = unsafe { CStr::from_ptr((*object).path) }.to_bytes_with_nul();
    // SAFETY: `for_each_other_than` passes a `Search`, which nothing else uses meanwhile.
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
