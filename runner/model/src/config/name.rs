//! The rules for the names of functions, sessions, users and templates.
//!
//! The name of a function or an org becomes part of a host name, so it must be a valid DNS label.

const MAX_LABEL_LENGTH: usize = 63;
const MAX_TEMPLATE_NAME_LENGTH: usize = 128;
const MAX_SESSION_BYTES: usize = 256;

/// Returns whether `name` is a DNS label in lower case.
pub fn is_label(name: &str) -> bool {
    (1..=MAX_LABEL_LENGTH).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
        && !name.starts_with('-')
        && !name.ends_with('-')
}

/// Checks a session's name, which must also work as a header's value.
pub fn check_session_name(name: &str) -> Result<(), String> {
    if !(1..=MAX_SESSION_BYTES).contains(&name.len()) || name.contains(char::is_control) || name.trim() != name {
        return Err(format!(
            "a session's name is 1 to {MAX_SESSION_BYTES} bytes, with no control character and no space at either end"
        ));
    }
    Ok(())
}

/// Checks a function's name.
pub fn check_name(name: &str) -> Result<(), String> {
    if name == "api" {
        return Err("the name `api` is reserved; choose another".into());
    }
    if !is_label(name) {
        return Err(format!(
            "{name:?} cannot name a function; use up to {MAX_LABEL_LENGTH} lower-case letters, digits and hyphens, with no hyphen at either end"
        ));
    }
    Ok(())
}

/// Derives a name from a folder's name: `My App_2` becomes `my-app-2`. The result may still be invalid.
pub fn name_from_folder(folder: &str) -> String {
    let words: Vec<_> = folder.split([' ', '_', '.', '-']).filter(|word| !word.is_empty()).collect();
    words.join("-").to_ascii_lowercase()
}

/// Checks the form of `USER[:GROUP]`, where each part is a name or a number.
pub fn check_user(user: &str) -> Result<(), String> {
    let is_name = |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    if !user.splitn(2, ':').all(is_name) {
        return Err(format!(
            "{user:?} is not a user; use \"sandbox\", \"root\", one of the template's, or \"UID:GID\""
        ));
    }
    Ok(())
}

/// A reference to a template, written as `NAME[:TAG]`.
#[derive(Debug, Clone, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct TemplateRef {
    pub name: String,
    pub tag: Option<String>,
}

impl TemplateRef {
    pub fn latest(name: &str) -> Self {
        Self { name: name.into(), tag: None }
    }

    /// Returns the tag, which is `latest` if none was written.
    pub fn tag(&self) -> &str {
        self.tag.as_deref().unwrap_or("latest")
    }
}

/// A tag is like a label, but it may also hold capitals, dots and underscores.
fn is_tag(tag: &str) -> bool {
    is_label(&tag.to_ascii_lowercase().replace(['.', '_'], "-"))
}

/// A template's name is like a label, but it may be longer, and may also hold underscores.
fn is_template_name(name: &str) -> bool {
    name.len() <= MAX_TEMPLATE_NAME_LENGTH
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_".contains(&byte))
}

impl std::str::FromStr for TemplateRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let template = match text.split_once(':') {
            Some((name, tag)) => Self { name: name.into(), tag: Some(tag.into()) },
            None => Self::latest(text),
        };
        if !is_template_name(&template.name) || !is_tag(template.tag()) {
            return Err(format!(
                "{text:?} is not a template: that is NAME or NAME:TAG, with lower-case letters, digits, `-` and `_` in the \
                 name. An image from a registry goes in `image`"
            ));
        }
        Ok(template)
    }
}

impl TryFrom<String> for TemplateRef {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl std::fmt::Display for TemplateRef {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.tag {
            Some(tag) => write!(f, "{}:{tag}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_name_must_work_as_a_header_value() {
        assert!(check_session_name("PR #7: grüß").is_ok());
        for name in ["", " a", "a\nb", &"a".repeat(257)] {
            assert!(check_session_name(name).is_err(), "{name:?}");
        }
    }

    #[test]
    fn only_a_templates_tag_may_hold_capitals_and_dots() {
        assert_eq!("app:V1.2".parse::<TemplateRef>().unwrap().to_string(), "app:V1.2");
        for text in ["App", "a.b", "app:", "app:a:b"] {
            assert!(text.parse::<TemplateRef>().is_err(), "{text}");
        }
    }
}
