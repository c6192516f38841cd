//! What the guest and the hooks agree on. The guest includes this file too.

use core::ffi::CStr;

/// Holds the generation, a `u32` that the guest raises after each restore. Reseeder threads wait on it as a futex.
pub const GENERATION_FILE: &CStr = c"/run/hearth/hooks/generation";

/// Exists only while a program is monitored for a base snapshot. Hooks append a line of `KIND TEXT` for each finding.
pub const FINDINGS_FILE: &CStr = c"/run/hearth/hooks/findings";

/// Exists for as long as `FINDINGS_FILE`. While a hook has an entry in it, reads of `/dev/urandom` are harmless.
#[allow(dead_code, reason = "only the guest and the hook for Node use it")]
pub const HARMLESS_FOLDER: &CStr = c"/run/hearth/hooks/harmless";

/// Begins the name of each reseeder thread.
pub const THREAD_PREFIX: &[u8] = b"hearth-";

/// The name that a reseeder thread takes once it has handled `generation`, such as `hearth-0000002+`. It ends in NUL.
///
/// A thread reports through its name because that needs no descriptor, which the program might close or reuse.
pub fn thread_name(generation: u32, has_reseeded: bool) -> [u8; 16] {
    let mut name = *b"hearth-0000000+\0";
    let mut rest = generation;
    for digit in name[THREAD_PREFIX.len()..14].iter_mut().rev() {
        *digit += (rest % 10) as u8;
        rest /= 10;
    }
    name[14] = if has_reseeded { b'+' } else { b'-' };
    name
}
