//! Parses an entry of a webhook's `session`, which says how an event names its session.

use hyper::header::HeaderName;

const MAX_FIELDS: usize = 8;

/// One piece of a session's name.
#[derive(Debug, PartialEq, Eq)]
pub enum NamePart<'a> {
    Text(&'a str),
    /// The value at this JSON pointer in the body.
    Pointer(&'a str),
    /// The value of the header of this name.
    Header(&'a str),
}

/// Splits an entry into its pieces. An entry is one field, as in `/id`, or text with fields in braces, as in
/// `pr-{/repository/id}-{/number}`.
pub fn parse_session_entry(entry: &str) -> Result<Vec<NamePart<'_>>, String> {
    if entry.starts_with('/') && entry.contains("{/") {
        return Err(format!("in {entry:?}, put the first field in braces too"));
    }
    if entry.starts_with('/') || entry.starts_with("header:") || !entry.contains('{') {
        return Ok(vec![parse_field(entry)?]);
    }

    let unpaired = || format!("the braces in {entry:?} are not in pairs, as in \"{{/repository/id}}-{{/number}}\"");
    let mut pieces = entry.split('{');
    let mut parts = vec![NamePart::Text(pieces.next().unwrap_or_default())];
    for piece in pieces {
        let (field, text) = piece.split_once('}').ok_or_else(unpaired)?;
        parts.extend([parse_field(field)?, NamePart::Text(text)]);
    }

    if parts.iter().any(|part| matches!(part, NamePart::Text(text) if text.contains('}'))) {
        return Err(unpaired());
    }
    if entry.matches('{').count() > MAX_FIELDS {
        return Err(format!("a session's name can join up to {MAX_FIELDS} fields"));
    }
    Ok(parts)
}

fn parse_field(field: &str) -> Result<NamePart<'_>, String> {
    if let Some(name) = field.strip_prefix("header:") {
        check_header_name(name.trim())?;
        return Ok(NamePart::Header(name.trim()));
    }
    if !field.starts_with('/') {
        return Err(format!("{field:?} is not a JSON pointer, such as \"/pull_request/id\", or \"header:NAME\""));
    }
    Ok(NamePart::Pointer(field))
}

pub(super) fn check_header_name(name: &str) -> Result<(), String> {
    if HeaderName::try_from(name).is_err() {
        return Err(format!("{name:?} is not a header's name, such as \"X-Signature\""));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::NamePart::*;
    use super::*;

    #[test]
    fn fields_in_braces_are_joined_by_the_text_around_them() {
        let parts = parse_session_entry("pr-{/a/b}-{header:X-C}").unwrap();
        assert_eq!(parts, [Text("pr-"), Pointer("/a/b"), Text("-"), Header("X-C"), Text("")]);
    }

    #[test]
    fn a_bare_pointer_may_hold_braces() {
        assert_eq!(parse_session_entry("/a{b}").unwrap(), [Pointer("/a{b}")]);
    }

    #[test]
    fn a_malformed_entry_is_refused() {
        for entry in ["id", "/a-{/b}", "{id}", "{/a", "{/a}}", "}{/a}", "{}", "{{/a}}", &"{/a}".repeat(MAX_FIELDS + 1)]
        {
            assert!(parse_session_entry(entry).is_err(), "{entry}");
        }
    }
}
