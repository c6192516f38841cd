//! Writing to stdout.

use std::io::{
    Write, {self},
};

#[derive(Clone, Copy, clap::Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    pub fn show(self, value: &serde_json::Value, as_text: impl FnOnce() -> String) -> anyhow::Result<()> {
        print(if self.json { format!("{value:#}\n") } else { harmless(&as_text()) })
    }
}

/// Whoever read stdout has closed it, as `head` does. That is no failure.
#[derive(Debug, thiserror::Error)]
#[error("stdout was closed")]
pub struct ReaderLeft;

pub fn print(bytes: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderLeft.into()),
        outcome => Ok(outcome?),
    }
}

/// Spells out control characters, so that a function's text cannot drive the terminal.
pub fn harmless(text: &str) -> String {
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

/// Left-aligned columns.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line =
        |row: &[String; N]| row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>();
    rows.iter().map(|row| format!("{}\n", line(row).trim_end())).collect()
}

/// A JSON value as a person reads it: a string has no quotes.
pub fn plain(value: &serde_json::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

/// An object as `key=value` words, and nothing for null.
pub fn pairs(value: &serde_json::Value) -> String {
    match value.as_object() {
        Some(object) => {
            object.iter().map(|(key, value)| format!("{key}={}", plain(value))).collect::<Vec<_>>().join(" ")
        }
        None if value.is_null() => String::new(),
        None => plain(value),
    }
}

/// A row for each of a list's items.
pub fn columns<const N: usize>(list: &serde_json::Value, keys: [&str; N]) -> String {
    let rows = list["items"].as_array().into_iter().flatten().map(|item| keys.map(|key| pairs(&item[key])));
    table(&[keys.map(str::to_uppercase)].into_iter().chain(rows).collect::<Vec<_>>())
}

/// A row for each of an object's fields.
pub fn fields(object: &serde_json::Value) -> String {
    table(&object.as_object().into_iter().flatten().map(|(key, value)| [key.clone(), pairs(value)]).collect::<Vec<_>>())
}
