//! A command, as users write it in settings and in API requests.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use toml::Value;

/// A program and its arguments, from a list or a shell line.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Value")]
pub struct CommandLine(pub Vec<String>);

impl CommandLine {
    pub fn shell(line: &str) -> Self {
        Self(vec!["/bin/sh".into(), "-c".into(), line.into()])
    }
}

impl TryFrom<Value> for CommandLine {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let words = match value {
            Value::String(line) if !line.trim().is_empty() => Some(Self::shell(&line).0),
            value => value.try_into::<Vec<String>>().ok(),
        };
        let is_runnable =
            |words: &Vec<String>| words.first().is_some_and(|name| !name.is_empty()) && !words.concat().contains('\0');
        words
            .filter(is_runnable)
            .map(Self)
            .ok_or("a command is a shell line, such as \"python3 main.py\", or a list of words")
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
