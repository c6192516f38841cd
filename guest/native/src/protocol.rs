//! The paths and names through which the guest and the hooks communicate. The guest includes this file too.

use core::ffi::CStr;

/// Expands to the path of the hooks' folder, as a literal that `concat!` accepts.
macro_rules! folder {
    () => {
        "/run/hearth/hooks"
    };
}

/// Expands to the path of an entry in the hooks' folder, as a C string. Use it only in constants.
macro_rules! c_path {
    ($name:literal) => {
        match CStr::from_bytes_with_nul(concat!(folder!(), "/", $name, "\0").as_bytes()) {
            Ok(path) => path,
            Err(_) => panic!("the name contains a NUL"),
        }
    };
}

/// The folder in which the guest installs the hooks.
#[allow(dead_code, reason = "only the guest uses it")]
pub const FOLDER: &str = folder!();

/// The entry of `PYTHONPATH` that makes Python load its hook.
pub const PYTHON_HOOK: &[u8] = concat!(folder!(), "/python").as_bytes();

/// The option in `NODE_OPTIONS` that makes Node load its hook.
pub const NODE_HOOK: &[u8] = concat!("--require=", folder!(), "/node.cjs").as_bytes();

/// This file holds the generation, a `u32` that the guest raises after each restore. Reseeder threads wait on it
/// as a futex.
pub const GENERATION_FILE: &CStr = c_path!("generation");

/// This file exists only while a program is monitored for a base snapshot. The hooks append a line of `KIND TEXT` for
/// each finding.
pub const FINDINGS_FILE: &CStr = c_path!("findings");

/// This folder exists for as long as `FINDINGS_FILE` does. While a hook has an entry in it, reads of `/dev/urandom` are
/// harmless.
#[allow(dead_code, reason = "only the guest and the hook for Node use it")]
pub const HARMLESS_FOLDER: &CStr = c_path!("harmless");

/// The name of each reseeder thread begins with this.
pub const THREAD_PREFIX: &[u8] = b"hearth-";

/// The length of a reseeder thread's name without its NUL, which is the most that Linux allows.
pub const THREAD_NAME_LENGTH: usize = 15;

/// Returns the name that a reseeder thread takes once it has handled `generation`, such as `hearth-0000002+`. The last
/// character says whether reseeding worked, and a NUL follows it.
///
/// A thread reports through its name because that needs no descriptor, which the program might close or reuse.
pub fn thread_name(generation: u32, has_reseeded: bool) -> [u8; THREAD_NAME_LENGTH + 1] {
    let mut name = *b"hearth-0000000+\0";
    let sign_at = THREAD_NAME_LENGTH - 1;
    let mut rest = generation;
    for digit in name[THREAD_PREFIX.len()..sign_at].iter_mut().rev() {
        *digit += (rest % 10) as u8;
        rest /= 10;
    }
    name[sign_at] = if has_reseeded { b'+' } else { b'-' };
    name
}

/// The guest connects from this loopback address to offer a program a direct connection.
pub const OFFER_ADDRESS: [u8; 4] = [127, 72, 69, 65];

/// Returns the abstract name of the socket at which the guest holds the offer that it has made from `port`.
pub fn offer_name(port: u16) -> [u8; 18] {
    let mut name = *b"hearth-offer-00000";
    let mut rest = port;
    for digit in name.iter_mut().rev().take(5) {
        *digit += (rest % 10) as u8;
        rest /= 10;
    }
    name
}
