//! Programs in a function's code, as they come from Windows or a zip file: with no run bit, CRLF, or a byte order mark.

use std::path::Path;

/// A larger file is never changed.
pub(crate) const MAX_BYTES: u64 = 1 << 20;
const BOM: &[u8] = "\u{feff}".as_bytes();

/// `start` is the beginning of the file.
pub(crate) fn is_program(path: &Path, start: &[u8]) -> bool {
    start.starts_with(b"\x7fELF") || is_script(path, start)
}

fn is_script(path: &Path, start: &[u8]) -> bool {
    start.strip_prefix(BOM).unwrap_or(start).starts_with(b"#!")
        || path.extension().is_some_and(|extension| extension == "sh")
}

/// The script as Linux can run it, if that differs. One whose first line ends in LF alone means any CR that it has.
pub(crate) fn mend(path: &Path, content: &[u8]) -> Option<Vec<u8>> {
    if !is_script(path, content) {
        return None;
    }
    let utf16 = content.strip_prefix(b"\xff\xfe").and_then(|units| {
        String::from_utf16(&units.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect::<Vec<_>>()).ok()
    });
    let text = utf16.as_ref().map_or(content.strip_prefix(BOM).unwrap_or(content), String::as_bytes);
    let lines = text.split_inclusive(|&byte| byte == b'\n');
    let is_crlf = lines.clone().next()?.ends_with(b"\r\n");
    let parts =
        lines.flat_map(|line| line.strip_suffix(b"\r\n").filter(|_| is_crlf).map_or([line, b""], |line| [line, b"\n"]));
    // A script with a NUL carries an archive or the like.
    Some(parts.flatten().copied().collect()).filter(|mended| mended != content && !text.contains(&0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_scripts_that_linux_could_not_run_are_changed() {
        let mend = |name, content: &[u8]| mend(Path::new(name), content).map(|text| String::from_utf8(text).unwrap());
        assert_eq!(mend("run", b"\xef\xbb\xbf#!/bin/sh\r\na\rb\r\n").unwrap(), "#!/bin/sh\na\rb\n");
        assert_eq!(mend("a.sh", b"\xff\xfel\0s\0\r\0\n\0").unwrap(), "ls\n");
        for (name, content) in
            [("a.txt", "a\r\n"), ("run", "#!/bin/sh\nprintf 'a\r\n'"), ("run", "#!/bin/sh\r\n\0"), ("a.sh", "")]
        {
            assert_eq!(mend(name, content.as_bytes()), None, "{content:?}");
        }
    }
}
