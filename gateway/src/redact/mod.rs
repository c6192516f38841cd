//! Replaces secrets with their placeholders in what an upstream server sends back. This module searches bytes and
//! headers, and `response` applies the search to a whole streaming response.
//!
//! A secret may be split between two chunks of a body. The end of a chunk is therefore held back for as long as it
//! could be the start of a secret.

mod response;

use std::cmp::Reverse;

use bytes::Bytes;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use memchr::memmem;

/// Redacts one response.
#[derive(Default)]
pub(crate) struct Redactor {
    replacements: Vec<Replacement>,
    /// The end of the body so far, which may be the start of a secret.
    held: Vec<u8>,
    /// How many of the held bytes have been sent anyway, because the body stalled.
    released: usize,
}

struct Replacement {
    secret: Vec<u8>,
    placeholder: Vec<u8>,
}

/// Whether more input may follow, and so complete a secret that the input ends with.
#[derive(Clone, Copy)]
enum Input {
    Partial,
    Complete,
}

impl Redactor {
    /// Adds a secret to search for, with the text that replaces it. A secret that is blank or already known is ignored.
    pub fn add(&mut self, secret: &str, placeholder: &str) {
        // A server reads a header without the spaces round it, so it echoes the secret without them too.
        let secret = secret.trim().as_bytes();
        let is_known = self.replacements.iter().any(|known| known.secret == secret);
        if !secret.is_empty() && !is_known {
            self.replacements.push(Replacement { secret: secret.into(), placeholder: placeholder.trim().into() });
        }
    }

    pub fn is_empty(&self) -> bool {
        self.replacements.is_empty()
    }

    /// Takes the next chunk of the body, and returns the redacted bytes that are safe to send.
    fn feed(&mut self, chunk: &[u8], input: Input) -> Bytes {
        let mut text = std::mem::take(&mut self.held);
        text.extend_from_slice(chunk);

        let (redacted, hold_from) = self.redact(&text, self.released, input);
        self.held = text[hold_from..].to_vec();
        self.released = self.released.saturating_sub(hold_from);
        redacted.into()
    }

    /// Returns the held bytes that have not been sent yet. They also stay held, so that the rest of a secret that they
    /// begin is still replaced.
    fn release_held(&mut self) -> Bytes {
        let unsent = Bytes::copy_from_slice(&self.held[self.released..]);
        self.released = self.held.len();
        unsent
    }

    /// Replaces the secrets in `text`, whose first `already_sent` bytes are left out of the output. Returns the output,
    /// and the offset from which `text` must be held back. Of overlapping secrets the first wins, and then the longest.
    fn redact(&self, text: &[u8], already_sent: usize, input: Input) -> (Vec<u8>, usize) {
        let find_hold_offset = |from| match input {
            Input::Partial => self.find_partial_secret(text, from).unwrap_or(text.len()),
            Input::Complete => text.len(),
        };
        let find = |secret: &[u8], from: usize| memmem::find(&text[from..], secret).map(|offset| from + offset);

        // Each secret's next match is remembered, so that the text is searched only once for each secret.
        let mut next_matches: Vec<_> = self.replacements.iter().map(|entry| (entry, find(&entry.secret, 0))).collect();
        let mut output = Vec::with_capacity(text.len());
        let mut position = 0;
        let mut hold_from = find_hold_offset(0);
        loop {
            let first_match = next_matches
                .iter()
                .filter_map(|&(entry, start)| Some((entry, start?)))
                .filter(|&(_, start)| start < hold_from)
                .min_by_key(|&(entry, start)| (start, Reverse(entry.secret.len())));

            let copy_from = position.max(already_sent);
            let Some((replacement, start)) = first_match else {
                output.extend_from_slice(text.get(copy_from..hold_from).unwrap_or_default());
                return (output, hold_from);
            };
            output.extend_from_slice(text.get(copy_from..start).unwrap_or_default());
            output.extend_from_slice(&replacement.placeholder);
            position = start + replacement.secret.len();

            // Partial and whole matches that began inside the replaced secret no longer count.
            if hold_from < position {
                hold_from = find_hold_offset(position);
            }
            for (entry, start) in &mut next_matches {
                if start.is_some_and(|start| start < position) {
                    *start = find(&entry.secret, position);
                }
            }
        }
    }

    /// Returns the first offset, at or after `from`, where the rest of `text` is an incomplete secret.
    fn find_partial_secret(&self, text: &[u8], from: usize) -> Option<usize> {
        let partial_start = |Replacement { secret, .. }: &Replacement| {
            let earliest = from.max((text.len() + 1).saturating_sub(secret.len()));
            (earliest..text.len()).find(|&start| secret.starts_with(&text[start..]))
        };
        self.replacements.iter().filter_map(partial_start).min()
    }

    /// Removes each header whose name contains a secret, and replaces the secrets in the other headers' values.
    fn redact_headers(&self, headers: &mut HeaderMap) {
        // Header names have been converted to lower case.
        let lower_case: Vec<_> = self.replacements.iter().map(|entry| entry.secret.to_ascii_lowercase()).collect();
        let reveals_secret = |name: &&HeaderName| lower_case.iter().any(|secret| contains(name.as_ref(), secret));
        let revealing_names: Vec<_> = headers.keys().filter(reveals_secret).cloned().collect();
        for name in revealing_names {
            headers.remove(name);
        }

        for value in headers.values_mut() {
            if self.replacements.iter().any(|entry| contains(value.as_bytes(), &entry.secret)) {
                let already_sent = 0;
                let (redacted, _) = self.redact(value.as_bytes(), already_sent, Input::Complete);
                *value = HeaderValue::try_from(redacted).unwrap_or(HeaderValue::from_static(""));
            }
        }
    }
}

fn contains(text: &[u8], secret: &[u8]) -> bool {
    memmem::find(text, secret).is_some()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Returns a redactor that replaces each secret with its length in angle brackets.
    pub(super) fn redactor(secrets: &[impl AsRef<str>]) -> Redactor {
        let mut redactor = Redactor::default();
        for secret in secrets {
            redactor.add(secret.as_ref(), &format!("<{}>", secret.as_ref().len()));
        }
        redactor
    }

    fn redact_chunks(secrets: &[String], chunks: &[String]) -> Vec<u8> {
        let mut redactor = redactor(secrets);
        let mut output = Vec::new();
        for chunk in chunks {
            output.extend(redactor.feed(chunk.as_bytes(), Input::Partial));
        }
        output.extend(redactor.feed(b"", Input::Complete));
        output
    }

    proptest! {
        #[test]
        fn the_output_does_not_depend_on_how_the_body_is_chunked(
            secrets in prop::collection::vec("[ab]{1,6}", 1..4),
            chunks in prop::collection::vec("[abc]{0,7}", 0..12),
        ) {
            let unchunked = redactor(&secrets).feed(chunks.concat().as_bytes(), Input::Complete);
            prop_assert_eq!(redact_chunks(&secrets, &chunks), unchunked);
        }

        #[test]
        fn the_output_contains_no_secret(
            secrets in prop::collection::vec("[ab]{1,6}", 1..4),
            chunks in prop::collection::vec("[abc]{0,7}", 0..12),
        ) {
            let output = redact_chunks(&secrets, &chunks);
            prop_assert!(secrets.iter().all(|secret| !contains(&output, secret.as_bytes())));
        }
    }
}
