//! Prints the results of commands to stdout, as JSON or as text for people.

use std::io::{self, Write};

use serde_json::Value;

// The `--json` flag. This is not a doc comment, because clap would show that in the help of commands that use it.
#[derive(Clone, Copy, clap::Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Prints `value` if `--json` was given, and otherwise the text that `as_text` returns.
    pub fn show(self, value: &Value, as_text: impl FnOnce() -> String) -> anyhow::Result<()> {
        print(if self.json { format!("{value:#}\n") } else { escape_controls(&as_text()) })
    }
}

/// The reader of stdout has closed it, as `head` does. This ends the command, but is not a failure.
#[derive(Debug, thiserror::Error)]
#[error("stdout was closed")]
pub struct StdoutClosed;

/// Writes to stdout and flushes it.
pub fn print(bytes: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(StdoutClosed.into()),
        outcome => Ok(outcome?),
    }
}

/// Escapes control characters, so that text from a function cannot control the terminal.
pub fn escape_controls(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.replace("\r\n", "\n").chars() {
        match character {
            '\n' | '\t' => shown.push(character),
            _ if character.is_control() => shown.extend(character.escape_default()),
            _ => shown.push(character),
        }
    }
    shown
}

/// Formats rows as left-aligned columns.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let mut widths = [0; N];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }

    let mut text = String::new();
    for row in rows {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        text += line.trim_end();
        text.push('\n');
    }
    text
}

/// Formats a JSON value for people: a string is shown without quotes.
pub fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// Formats an object as `key=value` words, null as nothing, and any other value as [`plain`] does.
pub fn pairs(value: &Value) -> String {
    match value.as_object() {
        Some(object) => {
            object.iter().map(|(key, value)| format!("{key}={}", plain(value))).collect::<Vec<_>>().join(" ")
        }
        None if value.is_null() => String::new(),
        None => plain(value),
    }
}

/// Returns the elements of an array, or none if `value` is not an array.
pub fn elements(value: &Value) -> &[Value] {
    value.as_array().map(Vec::as_slice).unwrap_or_default()
}

/// Returns the items of a list that the API has sent.
pub fn items(list: &Value) -> &[Value] {
    elements(&list["items"])
}

/// Formats a list as a table with a column for each key and a row for each item.
pub fn columns<const N: usize>(list: &Value, keys: [&str; N]) -> String {
    let mut rows = vec![keys.map(str::to_uppercase)];
    for item in items(list) {
        rows.push(keys.map(|key| pairs(&item[key])));
    }
    table(&rows)
}

/// Formats an object as a table with a row for each field.
pub fn fields(object: &Value) -> String {
    let entries = object.as_object().into_iter().flatten();
    let rows: Vec<_> = entries.map(|(key, value)| [key.clone(), pairs(value)]).collect();
    table(&rows)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn control_characters_are_escaped_except_for_line_ends_and_tabs() {
        assert_eq!(escape_controls("a\x1b[2J\tb\r\nc\r"), "a\\u{1b}[2J\tb\nc\\r");
    }

    #[test]
    fn columns_are_as_wide_as_their_widest_cell() {
        let list = json!({"items": [{"id": "über", "labels": {"a": "b"}}, {"id": "x"}]});
        assert_eq!(columns(&list, ["id", "labels"]), "ID    LABELS\nüber  a=b\nx\n");
    }
}
