//! Paths, as a credential's `path_prefix` sees them.

use percent_encoding::percent_decode;

const MAX_ENCODINGS: usize = 4;

/// Decodes what needs no encoding, and resolves dot segments. `None` if some server could still find `..` in it.
pub(crate) fn normalise(path: &str) -> Option<String> {
    let mut kept = Vec::new();
    let mut ends_in_dots = false;
    for segment in path.strip_prefix('/')?.split('/').map(decode_unreserved) {
        ends_in_dots = segment == "." || segment == "..";
        match &*segment {
            "." => {}
            ".." => drop(kept.pop()),
            _ if may_climb(&segment) => return None,
            _ => kept.push(segment),
        }
    }
    kept.extend(ends_in_dots.then(String::new));
    Some(format!("/{}", kept.join("/")))
}

fn decode_unreserved(segment: &str) -> String {
    let mut pieces = segment.split('%');
    let mut decoded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match piece.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => {
                decoded.push(byte.into());
                decoded.push_str(&piece[2..]);
            }
            _ => decoded.extend(["%", piece]),
        }
    }
    decoded
}

/// Servers variously decode twice, take `\` for `/`, drop `;parameters`, stop at a NUL, and fold Unicode's other dots.
fn may_climb(segment: &str) -> bool {
    let mut bytes = segment.as_bytes().to_vec();
    for _ in 0..MAX_ENCODINGS {
        bytes = percent_decode(&bytes).collect();
    }
    let Ok(text) = str::from_utf8(&bytes) else { return true };
    let is_dots = |piece: &str| piece.starts_with("..") && piece.trim_end_matches(['.', ' ']).is_empty();
    percent_decode(&bytes).ne(bytes.iter().copied())
        || text.contains(|c: char| c.is_control() || "․‥﹒．／＼".contains(c))
        || text.to_ascii_lowercase().contains("%u")
        || text.split(['/', '\\', ';', '?', '#']).any(is_dots)
}

/// Both are normalised.
pub(crate) fn is_within(path: &str, prefix: &str) -> bool {
    path.strip_prefix(prefix.trim_end_matches('/')).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_covers_whole_segments_under_every_reading() {
        let within = |path: &str| normalise(path).filter(|path| is_within(path, "/v1/"));
        for (path, sent) in [
            ("/v1", "/v1"),
            ("/%761/./a/../b%2Fc/..", "/v1/"),
            ("/admin/../v1//a%20b", "/v1//a%20b"),
            ("/v1/group%2Fproject/main...next/..x", "/v1/group%2Fproject/main...next/..x"),
        ] {
            assert_eq!(within(path).as_deref(), Some(sent));
        }
        let outside = r"* / /v1x /V1/a //v1 /v1%2Fa /v1/.. /v1/../admin /v1/%2e%2E/admin /v1/.%2e /v1/..%2fadmin /v1/..\admin
                        /v1/..;/admin /v1/%252e%252e/admin /v1/%252525252e%252525252e/a /v1/..%00/a /v1/%c0%ae%c0%ae/a
                        /v1/%ef%bc%8e%ef%bc%8e/a /v1/..%20/a /v1/%u002e%u002e/a /v1/%%32e%%32e/a";
        for path in outside.split_whitespace() {
            assert_eq!(within(path), None, "{path}");
        }
    }
}
