//! Recognizes the programs in a function's code, and repairs scripts that Linux could not run.
//!
//! Code that comes from Windows or through a zip file often lacks the execute bit, or has CRLF line endings or a byte
//! order mark.
//!
//! The store holds a version's code as it was uploaded, and each host repairs it as it unpacks it. Suspended sandboxes
//! expect the same bytes as before, so the result for any given file must never change.

use std::borrow::Cow;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16LE};

/// A script that is larger than this is never repaired.
pub(crate) const MAX_BYTES: u64 = 1 << 20;
/// Enough bytes for UTF-8's byte order mark and `#!`.
const SHEBANG_BYTES: usize = 5;

/// Returns whether a file should be executable. `start` is the beginning of its content.
pub(crate) fn is_program(path: &Path, start: &[u8]) -> bool {
    start.starts_with(b"\x7fELF") || is_script(path, start)
}

fn is_script(path: &Path, start: &[u8]) -> bool {
    let (first_characters, _) = UTF_8.decode_with_bom_removal(&start[..start.len().min(SHEBANG_BYTES)]);
    first_characters.starts_with("#!") || path.extension().is_some_and(|extension| extension == "sh")
}

/// Returns a script with LF line endings and no byte order mark, or `None` if the file is to stay as it is.
pub(crate) fn repair(path: &Path, content: &[u8]) -> Option<Vec<u8>> {
    if !is_script(path, content) {
        return None;
    }

    // A shell reads bytes, so only the UTF-16 that PowerShell writes needs decoding.
    let text: Cow<'_, [u8]> = match Encoding::for_bom(content) {
        Some((encoding, mark)) if encoding == UTF_16LE => UTF_16LE
            .decode_without_bom_handling_and_without_replacement(&content[mark..])?
            .into_owned()
            .into_bytes()
            .into(),
        Some((encoding, mark)) if encoding == UTF_8 => content[mark..].into(),
        _ => content.into(),
    };
    // Such a script carries binary data, like an archive after its last line. Any change would corrupt that data.
    if text.contains(&0) {
        return None;
    }

    // If the first line ends in LF alone, then the author put any later CR there on purpose.
    let first_line = text.split_inclusive(|&byte| byte == b'\n').next()?;
    let repaired = if first_line.ends_with(b"\r\n") { crlf_to_lf(&text) } else { text.into_owned() };
    (repaired != content).then_some(repaired)
}

fn crlf_to_lf(text: &[u8]) -> Vec<u8> {
    let mut converted = Vec::with_capacity(text.len());
    for &byte in text {
        if byte == b'\n' && converted.last() == Some(&b'\r') {
            converted.pop();
        }
        converted.push(byte);
    }
    converted
}

#[cfg(test)]
mod tests {
    use super::*;

    fn repaired(name: &str, content: &[u8]) -> Option<String> {
        repair(Path::new(name), content).map(|bytes| String::from_utf8(bytes).unwrap())
    }

    #[test]
    fn a_script_loses_its_byte_order_mark_and_its_crlf() {
        assert_eq!(repaired("run", b"\xef\xbb\xbf#!/bin/sh\r\na\rb\r\n").unwrap(), "#!/bin/sh\na\rb\n");
    }

    #[test]
    fn a_utf16_script_becomes_utf8() {
        assert_eq!(repaired("a.sh", b"\xff\xfel\0s\0\r\0\n\0").unwrap(), "ls\n");
    }

    #[test]
    fn a_latin1_script_loses_its_crlf_and_keeps_its_letters() {
        assert_eq!(repair(Path::new("a.sh"), b"echo caf\xe9\r\n").unwrap(), b"echo caf\xe9\n");
    }

    #[test]
    fn a_file_that_is_not_a_script_is_untouched() {
        assert_eq!(repaired("a.txt", b"a\r\n"), None);
    }

    #[test]
    fn a_script_that_linux_can_run_is_untouched() {
        assert_eq!(repaired("run", b"#!/bin/sh\nprintf 'a\r\n'"), None);
        assert_eq!(repaired("a.sh", b""), None);
    }

    #[test]
    fn a_script_that_carries_binary_data_is_untouched() {
        assert_eq!(repaired("run", b"#!/bin/sh\r\n\0"), None);
    }
}
