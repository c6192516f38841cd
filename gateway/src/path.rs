//! Normalises request paths, so that a credential's `path_prefix` means the same to the gateway as to the server.
//! Otherwise a sandbox could send a credential for `/v1/` to `/v1/../admin`.

use percent_encoding::percent_decode;

/// The most layers of percent-encoding that are searched. A segment with more layers is taken to be unsafe.
const MAX_ENCODING_LAYERS: usize = 4;
/// The Unicode characters that some servers turn into dots or slashes.
const LOOKALIKES: &str = "․‥﹒．／＼";

/// Decodes the characters that need no encoding, and resolves `.` and `..` segments. Returns `None` if the path is not
/// absolute, or if some server could still find `..` in it.
pub(crate) fn normalise(path: &str) -> Option<String> {
    let mut segments = Vec::new();
    let mut ends_in_dots = false;
    for segment in path.strip_prefix('/')?.split('/').map(decode_unreserved) {
        ends_in_dots = segment == "." || segment == "..";
        match segment.as_str() {
            "." => {}
            ".." => {
                segments.pop();
            }
            _ if may_hide_traversal(&segment) => return None,
            _ => segments.push(segment),
        }
    }
    // A path such as `/a/b/..` names a directory, so it gets a trailing slash.
    if ends_in_dots {
        segments.push(String::new());
    }
    Some(format!("/{}", segments.join("/")))
}

/// Decodes the escapes of letters, digits and `-._~`, which mean the same to every server. Other escapes stay.
fn decode_unreserved(segment: &str) -> String {
    let mut pieces = segment.split('%');
    let mut decoded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let escaped_byte = piece.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
        match escaped_byte {
            Some(byte) if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => {
                decoded.push(byte.into());
                decoded.push_str(&piece[2..]);
            }
            _ => decoded.extend(["%", piece]),
        }
    }
    decoded
}

/// Returns whether some server could find `..` in a segment. Servers variously decode twice, take `\` for `/`, drop
/// `;parameters`, stop at a NUL, decode `%uXXXX`, and fold Unicode's other dots.
fn may_hide_traversal(segment: &str) -> bool {
    let mut bytes = segment.as_bytes().to_vec();
    for _ in 0..MAX_ENCODING_LAYERS {
        bytes = percent_decode(&bytes).collect();
    }
    // A lax decoder could read invalid UTF-8, such as an overlong sequence, as a dot.
    let Ok(text) = str::from_utf8(&bytes) else { return true };

    let is_still_encoded = percent_decode(&bytes).ne(bytes.iter().copied());
    let is_parent = |piece: &str| piece.starts_with("..") && piece.trim_end_matches(['.', ' ']).is_empty();
    is_still_encoded
        || text.contains(|character: char| character.is_control() || LOOKALIKES.contains(character))
        || text.to_ascii_lowercase().contains("%u")
        || text.split(['/', '\\', ';', '?', '#']).any(is_parent)
}

/// Returns whether `path` is `prefix` or is beneath it, by whole segments. Both must be normalised.
pub(crate) fn is_within(path: &str, prefix: &str) -> bool {
    path.strip_prefix(prefix.trim_end_matches('/')).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the normalised path if it is within `/v1/`.
    fn within(path: &str) -> Option<String> {
        normalise(path).filter(|path| is_within(path, "/v1/"))
    }

    #[test]
    fn a_path_within_the_prefix_is_sent_normalised() {
        for (path, sent) in [
            ("/v1", "/v1"),
            ("/%761/./a/../b%2Fc/..", "/v1/"),
            ("/admin/../v1//a%20b", "/v1//a%20b"),
            ("/v1/group%2Fproject/main...next/..x", "/v1/group%2Fproject/main...next/..x"),
        ] {
            assert_eq!(within(path).as_deref(), Some(sent));
        }
    }

    #[test]
    fn a_path_that_any_server_could_read_as_outside_the_prefix_does_not_match() {
        let outside = r"* / /v1x /V1/a //v1 /v1%2Fa /v1/.. /v1/../admin /v1/%2e%2E/admin /v1/.%2e /v1/..%2fadmin /v1/..\admin
                        /v1/..;/admin /v1/%252e%252e/admin /v1/%252525252e%252525252e/a /v1/..%00/a /v1/%c0%ae%c0%ae/a
                        /v1/%ef%bc%8e%ef%bc%8e/a /v1/..%20/a /v1/%u002e%u002e/a /v1/%%32e%%32e/a";
        for path in outside.split_whitespace() {
            assert_eq!(within(path), None, "{path}");
        }
    }
}
