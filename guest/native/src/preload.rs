//! Runs at the start of every dynamically linked program, and sets up the hook if that program is Python or Node.

use core::ffi::c_char;

use crate::{environment, originals, python, sys};

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = before_main;

/// Sets the variables that load a hook. The guest cannot set them itself, because a script that starts the program may
/// overwrite them.
extern "C" fn before_main() {
    originals::find_originals();
    if is_python() {
        environment::load_python_hook();
        python::start_reseeder();
    }
    if is_node() {
        environment::load_node_hook();
    }
}

pub fn is_python() -> bool {
    sys::PYTHON_MARK.is_some() || sys::UWSGI_MARK.is_some()
}

pub fn is_node() -> bool {
    sys::NODE_MARK.is_some()
}

/// Turns off the check with which a program that was built with AddressSanitizer refuses any preloaded library.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}
