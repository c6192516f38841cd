//! Recognizes the programs in a function's code, and repairs scripts that Linux could not run.
//!
//! Code that comes from Windows or through a zip file often lacks the execute bit, or has CRLF line endings or a byte
//! order mark.

use std::path::Path;

/// A script that is larger than this is never repaired.
pub(crate) const MAX_BYTES: u64 = 1 << 20;
/// Enough bytes for a byte order mark and `#!`, in UTF-8 or UTF-16.
const SHEBANG_BYTES: usize = 6;

/// Returns whether a file should be executable. `start` is the beginning of its content.
pub(crate) fn is_program(path: &Path, start: &[u8]) -> bool {
    start.starts_with(b"\x7fELF") || is_script(path, start)
}

fn is_script(path: &Path, start: &[u8]) -> bool {
    let (first_characters, ..) = encoding_rs::UTF_8.decode(&start[..start.len().min(SHEBANG_BYTES)]);
    first_characters.starts_with("#!") || path.extension().is_some_and(|extension| extension == "sh")
}

/// Returns a script as UTF-8 with LF line endings and no byte order mark, or `None` if the file is to stay as it is.
pub(crate) fn repair(path: &Path, content: &[u8]) -> Option<Vec<u8>> {
    if !is_script(path, content) {
        return None;
    }

    let (text, _encoding, is_malformed) = encoding_rs::UTF_8.decode(content);
    // Such a script carries binary data, like an archive after its last line. Any change would corrupt that data.
    if is_malformed || text.contains('\0') {
        return None;
    }

    // If the first line ends in LF alone, then the author put any later CR there on purpose.
    let first_line = text.split_inclusive('\n').next()?;
    let repaired = if first_line.ends_with("\r\n") { text.replace("\r\n", "\n") } else { text.into_owned() };
    (repaired.as_bytes() != content).then(|| repaired.into_bytes())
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
        assert_eq!(repaired("run", b"\xfe\xff\0#\0!\0a").unwrap(), "#!a");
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
        assert_eq!(repaired("run", b"#!/bin/sh\r\n\x1f\x8b\r\n"), None);
    }
}
