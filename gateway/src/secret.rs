//! A secret as the gateway receives it from the server, and the rules for secrets' names.

use crate::destination::Destination;
use crate::pattern::Patterns;

/// The prefix of a reference to a secret in AWS Secrets Manager.
pub const AWS_PREFIX: &str = "aws-sm:";
/// The variable that stands for the session's name in a credential's `secret`.
pub(crate) const SESSION_VARIABLE: &str = "{session}";
const MAX_NAME_BYTES: usize = 512;

/// A secret's value, with the limits on its use. It does not implement `Debug`, so that no log can show it.
pub struct Secret {
    pub value: String,
    /// The only hosts that the secret may be sent to. An empty list allows every host.
    pub hosts: Patterns,
    /// Whether the value is replaced in responses. That would garble a response if the value is an ordinary word.
    pub is_hidden: bool,
}

impl Secret {
    /// Fails unless the secret's `hosts` allow the destination. The error is shown to the sandbox.
    pub fn check_may_go_to(&self, name: &str, destination: &Destination) -> Result<(), String> {
        if self.may_go_to(destination) {
            return Ok(());
        }
        Err(format!("the secret {name:?} may not go to {destination}; set it again with that among its `hosts`"))
    }

    pub(crate) fn may_go_to(&self, destination: &Destination) -> bool {
        self.hosts.0.is_empty() || self.hosts.find(destination).is_some()
    }
}

/// A short-lived credential that the server has obtained. Like [`Secret`], it does not implement `Debug`.
pub struct Token {
    /// The text that takes the place of `{secret}`. For AWS it is the session token, or else empty.
    pub value: String,
    pub aws_keys: Option<aws_credential_types::Credentials>,
    /// The values of the tokens that came before this one. They may still work, so they stay hidden.
    pub earlier_values: Vec<String>,
}

/// Checks the name of a secret that Hearth is to store. The error is shown to the user.
pub fn check_secret_name(name: &str) -> Result<(), String> {
    if name.starts_with(AWS_PREFIX) {
        return Err(format!("a name that begins with `{AWS_PREFIX}` is a secret in AWS"));
    }
    if name.contains(SESSION_VARIABLE) {
        return Err(format!("put a session's own name in place of `{SESSION_VARIABLE}`"));
    }

    let is_valid = (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.contains(char::is_control)
        && name.trim() == name
        && name.chars().any(|character| character != '.');
    if !is_valid {
        return Err(format!(
            "a secret's name is 1 to {MAX_NAME_BYTES} bytes, not only dots, with no control character and no space at \
             either end"
        ));
    }
    Ok(())
}

/// Checks a reference to a secret: a secret's name, or `aws-sm:` followed by a name or an ARN.
pub fn check_secret_reference(reference: &str) -> Result<(), String> {
    if reference.contains(['{', '}']) {
        return Err(format!(
            "the only variable in a secret's name is `{SESSION_VARIABLE}`, and only a credential takes it"
        ));
    }
    check_secret_name(reference.strip_prefix(AWS_PREFIX).unwrap_or(reference))
}
