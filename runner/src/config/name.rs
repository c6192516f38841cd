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
