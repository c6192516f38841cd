//! Sets the variables that make a runtime load its hook, and keeps what the user has put in them.
//!
//! All of this runs before `main`, while the process has one thread.

use core::ffi::{CStr, c_long};

use crate::protocol::{NODE_HOOK, PYTHON_HOOK};
use crate::sys::{self, File};

/// With one of these flags, Node refuses to read the hook, and exits.
const NODE_PERMISSION_FLAGS: [&[u8]; 2] = [b"--permission", b"--experimental-permission"];

/// Puts the hook's folder first in `PYTHONPATH`.
pub fn load_python_hook() {
    let users_path = without_prefix(get(c"PYTHONPATH"), PYTHON_HOOK, b':');
    set(c"PYTHONPATH", &[PYTHON_HOOK, users_path], b':');
    if sys::UWSGI_MARK.is_some() && get(c"UWSGI_ENABLE_THREADS").is_empty() {
        // Before version 2.0.27, uWSGI otherwise never releases the GIL, which the reseeder thread needs.
        set(c"UWSGI_ENABLE_THREADS", &[b"1"], b' ');
    }
}

/// Puts the hook first in `NODE_OPTIONS`, unless Node would not be allowed to read it.
pub fn load_node_hook() {
    let users_options = without_prefix(get(c"NODE_OPTIONS"), NODE_HOOK, b' ');
    let mut buffer = [0; 4096];
    let arguments = read_command_line(&mut buffer).split(|&byte| byte == 0);
    let mut words = arguments.chain(users_options.split(|&byte| byte == b' '));
    let is_restricted = words.any(|word| NODE_PERMISSION_FLAGS.contains(&word));
    let hook = if is_restricted { &[] } else { NODE_HOOK };
    set(c"NODE_OPTIONS", &[hook, heap_option(users_options), users_options], b' ');
}

/// Returns the option that limits Node's heap, or nothing if the sandbox is large or the user has set a limit. By
/// itself V8 never sizes its heap below 256 MiB, which is too much for a small sandbox.
fn heap_option(users_options: &[u8]) -> &'static [u8] {
    if users_options.split(|&byte| byte == b' ').any(|word| word.starts_with(b"--max-old-space-size")) {
        return &[];
    }
    let memory_mib = (sys::get_phys_pages() * c_long::from(sys::getpagesize())) >> 20;
    match memory_mib {
        1..96 => b"--max-old-space-size=32",
        96..192 => b"--max-old-space-size=56",
        192..320 => b"--max-old-space-size=112",
        320..448 => b"--max-old-space-size=192",
        _ => &[],
    }
}

fn read_command_line(buffer: &mut [u8]) -> &[u8] {
    let Some(file) = File::open(c"/proc/self/cmdline", sys::O_RDONLY) else { return &[] };
    // SAFETY: the call is given the buffer's true length.
    let length = unsafe { sys::read(file.0, buffer.as_mut_ptr(), buffer.len()) };
    buffer.get(..length as usize).unwrap_or_default()
}

/// Removes `prefix` if it is the first item of the list `value`. A child of a hooked process inherits a value that
/// already begins with the hook.
fn without_prefix<'a>(value: &'a [u8], prefix: &[u8], separator: u8) -> &'a [u8] {
    match value.strip_prefix(prefix) {
        Some([]) => &[],
        Some([first, rest @ ..]) if *first == separator => rest,
        _ => value,
    }
}

/// Returns a variable's value, which is empty if the variable is unset. It is valid until the variable is next set.
fn get(name: &CStr) -> &[u8] {
    // SAFETY: the name ends in NUL, and so does any value that is returned.
    unsafe {
        let value = sys::getenv(name.as_ptr());
        if value.is_null() { &[] } else { CStr::from_ptr(value).to_bytes() }
    }
}

/// Sets a variable to the `parts` that are not empty, with `separator` between them.
fn set(name: &CStr, parts: &[&[u8]], separator: u8) {
    let capacity = parts.iter().map(|part| part.len() + 1).sum();
    // SAFETY: the allocation has room for each part and one byte after it, which is a separator or the final NUL.
    unsafe {
        let value = sys::malloc(capacity);
        if value.is_null() {
            return;
        }
        let mut length = 0;
        for part in parts.iter().filter(|part| !part.is_empty()) {
            value.add(length).copy_from_nonoverlapping(part.as_ptr(), part.len());
            length += part.len();
            value.add(length).write(separator);
            length += 1;
        }
        value.add(length.saturating_sub(1)).write(0);
        sys::setenv(name.as_ptr(), value.cast(), 1);
        sys::free(value);
    }
}
