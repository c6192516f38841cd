//! Finds one value in the body of a webhook delivery, such as the event's id or the name of its session.
//!
//! The rest of the body is skipped without being built into a tree. So a large event costs little memory, and a bad
//! escape elsewhere in it does not hide the value.

use std::borrow::Cow;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// From this size on, an `f64` cannot hold every integer, so two different ids could be rounded to the same number.
const MIN_INEXACT_FLOAT: f64 = (1_u64 << 53) as f64;

/// Returns the string or number at a JSON pointer such as `/pull_request/id`, unless it is missing or empty.
///
/// If the body is a form, the pointer applies to the JSON in its `payload` field. If there is no such field, the
/// pointer names one of the form's fields.
pub(super) fn find(body: &[u8], pointer: &str) -> Option<String> {
    let (body, _) = encoding_rs::UTF_8.decode_with_bom_removal(body);
    let path = parse_pointer(pointer);

    let value = if body.trim_ascii_start().starts_with(['{', '[']) {
        find_in_json(&body, &path)?
    } else {
        find_in_form(&body, &path)?
    };
    if value.is_empty() { None } else { Some(value) }
}

/// Splits a JSON pointer (RFC 6901) into its keys and indexes.
fn parse_pointer(pointer: &str) -> Vec<String> {
    pointer.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~")).collect()
}

fn find_in_json(json: &str, path: &[String]) -> Option<String> {
    ValueFinder { path }.deserialize(&mut serde_json::Deserializer::from_str(json)).ok()?
}

fn find_in_form(form: &str, path: &[String]) -> Option<String> {
    if let Some(json) = form_field(form, "payload") {
        return find_in_json(&json, path);
    }
    let [name] = path else { return None };
    form_field(form, name).map(Cow::into_owned)
}

fn form_field<'a>(form: &'a str, wanted: &str) -> Option<Cow<'a, str>> {
    form_urlencoded::parse(form.as_bytes()).find(|(name, _)| name == wanted).map(|(_, value)| value)
}

/// A serde visitor that descends along `path` and skips everything else.
///
/// It has no methods for null and the booleans. They are errors, which [`find_in_json`] treats as nothing found.
struct ValueFinder<'a> {
    /// The steps that are left from the value being visited.
    path: &'a [String],
}

impl ValueFinder<'_> {
    /// Returns `value` as text if the path ends here.
    fn visit_scalar(self, value: impl ToString) -> Option<String> {
        if self.path.is_empty() { Some(value.to_string()) } else { None }
    }
}

impl<'de> DeserializeSeed<'de> for ValueFinder<'_> {
    type Value = Option<String>;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ValueFinder<'_> {
    type Value = Option<String>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a text or a number")
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<Self::Value, E> {
        Ok(self.visit_scalar(value))
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Self::Value, E> {
        Ok(self.visit_scalar(value))
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Self::Value, E> {
        Ok(self.visit_scalar(value))
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<Self::Value, E> {
        if value.abs() < MIN_INEXACT_FLOAT { Ok(self.visit_scalar(value)) } else { Ok(None) }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        // serde requires that the whole object is consumed, even after the value has been found.
        let mut found = None;
        while let Some(key) = map.next_key::<String>()? {
            if let Some((wanted_key, path)) = self.path.split_first()
                && *wanted_key == key
            {
                found = map.next_value_seed(ValueFinder { path })?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(found)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let wanted_index = self.path.first().and_then(|step| step.parse().ok());
        let mut found = None;
        for index in 0_usize.. {
            if wanted_index == Some(index) {
                found = list.next_element_seed(ValueFinder { path: &self.path[1..] })?.flatten();
            } else if list.next_element::<IgnoredAny>()?.is_none() {
                break;
            }
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first value is half of a surrogate pair, which a full JSON parser would refuse.
    const EVENT: &[u8] = br#" {
        "cut": "\ud83d",
        "a/b": [0, {"id": 18446744073709551615}],
        "ts": "17.20",
        "null": null,
        "empty": "",
        "huge": 18446744073709551616
    }"#;

    #[test]
    fn a_string_is_found_past_a_bad_escape() {
        assert_eq!(find(EVENT, "/ts").unwrap(), "17.20");
    }

    #[test]
    fn a_pointer_leads_through_escaped_keys_and_arrays() {
        assert_eq!(find(EVENT, "/a~1b/1/id").unwrap(), "18446744073709551615");
    }

    #[test]
    fn a_pointer_that_leads_nowhere_finds_nothing() {
        for pointer in ["/a~1b/2", "/a~1b/x", "/ts/0", "/absent", "/"] {
            assert_eq!(find(EVENT, pointer), None, "{pointer}");
        }
    }

    #[test]
    fn null_an_empty_string_and_an_array_count_as_missing() {
        for pointer in ["/null", "/empty", "/a~1b"] {
            assert_eq!(find(EVENT, pointer), None, "{pointer}");
        }
    }

    #[test]
    fn a_number_that_would_be_rounded_counts_as_missing() {
        assert_eq!(find(EVENT, "/huge"), None);
    }

    #[test]
    fn a_forms_payload_field_is_searched_as_json() {
        assert_eq!(find(b"payload=%7B%22a%22%3A%7B%22b%22%3A%22x+y%22%7D%7D", "/a/b").unwrap(), "x y");
    }

    #[test]
    fn a_form_without_a_payload_is_searched_by_field() {
        assert_eq!(find(b"team=T1&channel=C%201", "/channel").unwrap(), "C 1");
    }

    #[test]
    fn a_byte_order_mark_is_ignored() {
        assert_eq!(find("\u{feff}{\"id\": 7}".as_bytes(), "/id").unwrap(), "7");
        assert_eq!(find("\u{feff}id=7".as_bytes(), "/id").unwrap(), "7");
    }

    #[test]
    fn invalid_utf8_elsewhere_does_not_hide_the_value() {
        assert_eq!(find(b"{\"name\": \"\xff\", \"id\": 7}", "/id").unwrap(), "7");
    }

    #[test]
    fn deep_nesting_does_not_overflow_the_stack() {
        assert_eq!(find(&b"[".repeat(1 << 20), "/0/0"), None);
    }
}
