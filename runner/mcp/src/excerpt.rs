//! Bounds what a tool returns, so that one output cannot fill a model's context.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::Response;
use rmcp::model::ContentBlock;

use crate::api::ToolResult;

/// The most text of one output, file or response.
pub const MAX_TEXT_BYTES: usize = 32 << 10;
/// In base64, this is just under the 5 MB that models commonly take.
pub const MAX_IMAGE_BYTES: usize = 3_700_000;
/// The first bytes of each kind of picture that models can see.
const IMAGE_SIGNATURES: [(&[u8], &str); 3] =
    [(b"\x89PNG\r\n", "image/png"), (b"\xff\xd8\xff", "image/jpeg"), (b"GIF8", "image/gif")];

/// The start and the end of a text of any length. The end is where an error usually is.
#[derive(Default)]
pub struct Excerpt {
    head: String,
    tail: String,
    left_out_bytes: usize,
}

impl Excerpt {
    pub fn push(&mut self, text: &str) {
        let half = MAX_TEXT_BYTES / 2;
        let room = if self.tail.is_empty() { half - self.head.len() } else { 0 };
        let (for_head, for_tail) = text.split_at(text.floor_char_boundary(room));
        self.head += for_head;
        self.tail += for_tail;

        let excess = self.tail.ceil_char_boundary(self.tail.len().saturating_sub(half));
        self.left_out_bytes += excess;
        self.tail.drain(..excess);
    }

    pub fn into_text(self) -> String {
        match self.left_out_bytes {
            0 => self.head + &self.tail,
            bytes => format!("{}\n[{bytes} bytes are left out here]\n{}", self.head, self.tail),
        }
    }
}

/// Returns a response's body from `offset` on: as a picture if it is one, and otherwise as text. The second result is
/// the offset of the first byte that was left out.
pub async fn read_content(mut response: Response, offset: u64) -> ToolResult<(ContentBlock, Option<u64>)> {
    let mut bytes = Vec::new();
    let mut to_skip = offset;
    while bytes.len() <= if image_type(&bytes).is_some() { MAX_IMAGE_BYTES } else { MAX_TEXT_BYTES }
        && let Some(chunk) = response.chunk().await?
    {
        let skipped = to_skip.min(chunk.len() as u64);
        to_skip -= skipped;
        bytes.extend_from_slice(&chunk[skipped as usize..]);
    }

    if let Some(media_type) = image_type(&bytes) {
        if bytes.len() > MAX_IMAGE_BYTES {
            return Ok((ContentBlock::text(too_large_image()), None));
        }
        return Ok((ContentBlock::image(BASE64_STANDARD.encode(bytes), media_type), None));
    }
    if bytes.contains(&0) {
        return Ok((ContentBlock::text("[binary data, which is neither text nor a picture]"), None));
    }
    // The text is cut before a character, and not within one.
    let is_continuation = |index: &usize| bytes.get(*index).is_some_and(|byte| byte & 0xc0 == 0x80);
    let end =
        (MAX_TEXT_BYTES - 3..=MAX_TEXT_BYTES).rev().find(|index| !is_continuation(index)).unwrap_or(MAX_TEXT_BYTES);
    let next_offset = (bytes.len() > end).then_some(offset + end as u64);
    bytes.truncate(end);
    Ok((ContentBlock::text(String::from_utf8_lossy(&bytes)), next_offset))
}

pub fn too_large_image() -> String {
    format!("[a picture of more than {MAX_IMAGE_BYTES} bytes; scale it down]")
}

fn image_type(bytes: &[u8]) -> Option<&'static str> {
    if bytes.starts_with(b"RIFF") && bytes.get(8..12) == Some(b"WEBP") {
        return Some("image/webp");
    }
    IMAGE_SIGNATURES.iter().find(|(signature, _)| bytes.starts_with(signature)).map(|(_, media_type)| *media_type)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn excerpt_of(pieces: &[&str]) -> String {
        let mut excerpt = Excerpt::default();
        pieces.iter().for_each(|piece| excerpt.push(piece));
        excerpt.into_text()
    }

    #[test]
    fn a_text_within_the_bound_is_whole() {
        let long = "é".repeat(MAX_TEXT_BYTES / 3);
        assert_eq!(excerpt_of(&["a", &long, "b"]), format!("a{long}b"));
    }

    #[test]
    fn a_longer_text_keeps_its_start_and_its_end() {
        let text = excerpt_of(&["start", &"€".repeat(MAX_TEXT_BYTES), "end"]);
        assert!(text.starts_with("start€") && text.ends_with("€end") && text.contains("bytes are left out"));
        assert!(text.len() < MAX_TEXT_BYTES + 50);
    }
}
