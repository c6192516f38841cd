//! Finds one value in an event. All else is skipped, so a large body takes no memory and odd text in it does no harm.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// The text or number at a JSON pointer. A form counts as an object, or else as the JSON in its field `payload`.
pub fn find(body: &[u8], pointer: &str) -> Option<String> {
    let steps: Vec<_> = pointer.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~")).collect();
    let in_json = |json: &[u8]| Seek(&steps).deserialize(&mut serde_json::Deserializer::from_slice(json)).ok()?;
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let field = |name: &str| form_urlencoded::parse(body).find(|(found, _)| found == name).map(|(_, value)| value);
    let found = match (body.trim_ascii_start().first(), &steps[..]) {
        (Some(b'{' | b'['), _) => in_json(body),
        _ if let Some(json) = field("payload") => in_json(json.as_bytes()),
        (_, [name]) => field(name).map(Into::into),
        _ => None,
    };
    found.filter(|text| !text.is_empty())
}

struct Seek<'a>(&'a [String]);

impl Seek<'_> {
    fn found<E>(self, value: impl ToString) -> Result<Option<String>, E> {
        Ok(self.0.is_empty().then(|| value.to_string()))
    }
}

impl<'de> DeserializeSeed<'de> for Seek<'_> {
    type Value = Option<String>;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
        json.deserialize_any(self)
    }
}

/// Null and the booleans are errors, which are as good as nothing found.
impl<'de> Visitor<'de> for Seek<'_> {
    type Value = Option<String>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a text or a number")
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<Self::Value, E> {
        self.found(value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Self::Value, E> {
        self.found(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Self::Value, E> {
        self.found(value)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<Self::Value, E> {
        // Beyond that, different ids would be rounded to one.
        if value.abs() < 2_f64.powi(53) { self.found(value) } else { Ok(None) }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        while let Some(key) = map.next_key::<String>()? {
            match self.0.split_first() {
                Some((step, rest)) if *step == key => found = map.next_value_seed(Seek(rest))?,
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(found)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let wanted = self.0.first().and_then(|step| step.parse().ok());
        let mut found = None;
        for index in 0_usize.. {
            if wanted == Some(index) {
                found = list.next_element_seed(Seek(&self.0[1..]))?.flatten();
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

    #[test]
    fn a_value_is_found_in_json_and_in_forms_whatever_else_they_hold() {
        let json = r#" {"cut": "\ud83d", "a/b": [0, {"id": 18446744073709551615}], "ts": "17.20", "no": null, "none": "", "huge": 18446744073709551616}"#;
        for (body, pointer, expected) in [
            (json, "/a~1b/1/id", "18446744073709551615"),
            (json, "/ts", "17.20"),
            ("payload=%7B%22a%22%3A%7B%22b%22%3A%22x+y%22%7D%7D", "/a/b", "x y"),
            ("team=T1&channel=C%201", "/channel", "C 1"),
        ] {
            assert_eq!(find(body.as_bytes(), pointer).as_deref(), Some(expected));
        }
        for pointer in ["/no", "/huge", "/none", "/a~1b", "/a~1b/2", "/a~1b/x", "/ts/0", "/absent", "/"] {
            assert_eq!(find(json.as_bytes(), pointer), None, "{pointer}");
        }
        assert_eq!(find(&b"[".repeat(1 << 20), "/0/0"), None);
    }
}
