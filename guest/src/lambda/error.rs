//! Reads the errors that a program posts to the Runtime API.

use std::fmt;

use serde_json::{Map, Value};

/// How much of an error's description is passed to the host.
const MAX_DESCRIPTION_CHARACTERS: usize = 2000;

/// An error as Lambda's JSON object. Its `errorType` and `errorMessage` are always strings.
pub struct RuntimeError(Map<String, Value>);

impl RuntimeError {
    /// A body that is not Lambda's JSON for an error becomes the message. `type_in_header` is empty if the request had
    /// no such header.
    pub fn parse(type_in_header: &str, body: &[u8]) -> Self {
        let mut error = Self(serde_json::from_slice(body).unwrap_or_default());
        if error.text("errorMessage").is_none() {
            error.0.insert("errorMessage".into(), String::from_utf8_lossy(body).into());
        }
        if error.text("errorType").is_none_or(str::is_empty) {
            let error_type = if type_in_header.is_empty() { "Error" } else { type_in_header };
            error.0.insert("errorType".into(), error_type.into());
        }
        error
    }

    fn text(&self, field: &str) -> Option<&str> {
        self.0.get(field)?.as_str()
    }

    /// Returns the whole object, with any other fields that the runtime gave, such as a stack trace.
    pub fn to_json(&self) -> String {
        Value::Object(self.0.clone()).to_string()
    }
}

/// Formats the error as "TYPE: MESSAGE".
impl fmt::Display for RuntimeError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let error_type = self.text("errorType").unwrap_or_default();
        let message = self.text("errorMessage").unwrap_or_default();
        let description = format!("{error_type}: {message}");
        write!(formatter, "{description:.MAX_DESCRIPTION_CHARACTERS$}")
    }
}
