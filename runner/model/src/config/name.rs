//! Names. A function's or an org's must also work as a label of a host name.

const MAX_LENGTH: usize = 63;
const MAX_SESSION_BYTES: usize = 256;

pub fn is_label(name: &str) -> bool {
    (1..=MAX_LENGTH).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
        && !name.starts_with('-')
        && !name.ends_with('-')
}

/// It must also work as a header's value.
pub fn check_session_name(name: &str) -> Result<(), String> {
    let is_fit =
        (1..=MAX_SESSION_BYTES).contains(&name.len()) && !name.contains(char::is_control) && name.trim() == name;
    is_fit.then_some(()).ok_or_else(|| {
        format!(
            "a session's name is 1 to {MAX_SESSION_BYTES} bytes, with no control character and no space at either end"
        )
    })
}

pub fn check_name(name: &str) -> Result<(), String> {
    match name {
        "api" => Err("the name `api` is reserved; choose another".into()),
        _ if is_label(name) => Ok(()),
        _ => Err(format!(
            "{name:?} cannot name a function; use up to {MAX_LENGTH} lower-case letters, digits and hyphens, with no hyphen at either end"
        )),
    }
}

/// `My App_2` becomes `my-app-2`.
pub fn name_from_folder(folder: &str) -> String {
    let words = folder.split([' ', '_', '.', '-']).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("-").to_ascii_lowercase()
}

pub fn check_user(user: &str) -> Option<String> {
    let is_name = |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    (!user.splitn(2, ':').all(is_name))
        .then(|| format!("{user:?} is not a user; use \"sandbox\", \"root\", one of the template's, or \"UID:GID\""))
}

/// `NAME[:TAG]`.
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

    pub fn tag(&self) -> &str {
        self.tag.as_deref().unwrap_or("latest")
    }
}

impl std::str::FromStr for TemplateRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, tag) = text.split_once(':').map_or((text, None), |(name, tag)| (name, Some(tag)));
        let is_tag = |tag: &str| is_label(&tag.to_ascii_lowercase().replace(['.', '_'], "-"));
        (is_label(name) && tag.is_none_or(is_tag)).then(|| Self { name: name.into(), tag: tag.map(Into::into) }).ok_or_else(|| {
            format!(
                "{text:?} is not a template: that is NAME or NAME:TAG, with lower-case letters, digits and hyphens in the \
                 name. An image from a registry goes in `image`"
            )
        })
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
        f.write_str(&self.name)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))
    }
}
