//! Parses a command, which users write in settings and in API requests as a shell line or as a list of words.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use toml::Value;

/// A program and its arguments.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Value")]
pub struct CommandLine(pub Vec<String>);

impl CommandLine {
    /// Returns the command that runs `line` in a shell.
    pub fn shell(line: &str) -> Self {
        Self(vec!["/bin/sh".into(), "-c".into(), line.into()])
    }

    /// Returns the command as a user would write it.
    pub fn display(&self) -> String {
        self.0.join(" ").trim_start_matches("/bin/sh -c ").into()
    }
}

impl TryFrom<Value> for CommandLine {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        const INVALID: &str = "a command is a shell line, such as \"python3 main.py\", or a list of words";

        let command = match value {
            Value::String(line) if !line.trim().is_empty() => Self::shell(&line),
            other => Self(other.try_into().map_err(|_| INVALID)?),
        };
        let has_program = command.0.first().is_some_and(|program| !program.is_empty());
        if !has_program || command.0.iter().any(|word| word.contains('\0')) {
            return Err(INVALID);
        }
        Ok(command)
    }
}

impl JsonSchema for CommandLine {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "CommandLine".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": ["string", "array"], "items": {"type": "string"}, "description": "A shell line, or words"})
    }
}
