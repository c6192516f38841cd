//! Looks values up in a project's own TOML files, such as `pyproject.toml`, whose other keys Hearth does not check.

use toml::{Table, Value};

use super::folder::Folder;
use super::text::{ConfigError, Text};

pub struct TomlFile(Value);

impl TomlFile {
    /// Reads the file `name`. A missing file counts as an empty one.
    pub fn read(folder: Folder<'_>, name: &str) -> Result<Self, ConfigError> {
        match folder.read(name)? {
            Some(text) => Self::parse(&text),
            None => Ok(Self(Value::Table(Table::new()))),
        }
    }

    pub fn parse(text: &Text) -> Result<Self, ConfigError> {
        Ok(Self(Value::Table(text.parse_toml_table()?)))
    }

    pub fn get(&self, keys: &[&str]) -> Option<&Value> {
        keys.iter().try_fold(&self.0, |table, key| table.get(key))
    }

    pub fn has(&self, keys: &[&str]) -> bool {
        self.get(keys).is_some()
    }

    pub fn string(&self, keys: &[&str]) -> Option<&str> {
        self.get(keys)?.as_str()
    }

    /// Returns the strings of the array under `keys`, or none if there is no array there.
    pub fn strings(&self, keys: &[&str]) -> Vec<&str> {
        match self.get(keys) {
            Some(Value::Array(items)) => items.iter().filter_map(Value::as_str).collect(),
            _ => Vec::new(),
        }
    }
}
