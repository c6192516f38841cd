//! Reads the server's settings from environment variables. The key `store.url` is the variable `HEARTH_STORE__URL`.

use std::path::{Path, PathBuf};

use hearth_templates::project::ConfigError;
use serde::de::DeserializeOwned;
use toml::Value;

/// For these tables, a variable with one underscore in place of two is refused with advice.
const TABLES: [&str; 8] = ["cluster", "firecracker", "gateway", "gvisor", "limits", "store", "tls", "traces"];

/// The names and values of the `HEARTH_` variables. Reading a variable removes it, so that any misspelt ones remain.
pub struct Variables(Vec<(String, String)>);

impl Variables {
    /// Keeps the `HEARTH_` variables among `all`. An empty variable counts as unset.
    pub fn new(all: impl Iterator<Item = (String, String)>) -> Self {
        Self(all.filter(|(name, value)| name.starts_with("HEARTH_") && !value.is_empty()).collect())
    }

    /// Reads this process's environment, and skips any variable that is not UTF-8.
    pub fn of_this_process() -> Self {
        let all = std::env::vars_os();
        Self::new(all.filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?))))
    }

    /// Removes the variable for `key`, and parses it as if it were a TOML string.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, ConfigError> {
        self.take_as(key, Value::String)
    }

    /// Like [`Self::take`], for a setting that TOML writes as a number.
    pub fn take_number<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, ConfigError> {
        self.take_as(key, |text| {
            if let Ok(integer) = text.trim().parse() {
                Value::Integer(integer)
            } else if let Ok(float) = text.trim().parse() {
                Value::Float(float)
            } else {
                // `T` refuses this with its own message.
                Value::String(text)
            }
        })
    }

    /// Returns the path in the variable for `key`, or else the path `in_file`, which is relative to `config_folder`.
    pub fn take_path(
        &mut self,
        key: &str,
        in_file: Option<PathBuf>,
        config_folder: &Path,
    ) -> Result<Option<PathBuf>, ConfigError> {
        Ok(self.take(key)?.or(in_file.map(|path| config_folder.join(path))))
    }

    /// Like [`Self::take_path`], but makes the path independent of the current folder.
    pub fn take_absolute_path(
        &mut self,
        key: &str,
        in_file: Option<PathBuf>,
        config_folder: &Path,
    ) -> Result<Option<PathBuf>, ConfigError> {
        let path = self.take_path(key, in_file, config_folder)?;
        Ok(path.map(|path| std::path::absolute(&path).unwrap_or(path)))
    }

    /// Fails if a variable that was never read looks like a setting.
    ///
    /// Other names without `__` pass, because they may be anyone's: Kubernetes sets `HEARTH_PORT` for a service that is
    /// called hearth.
    pub fn refuse_unused(self) -> Result<(), ConfigError> {
        for (name, _) in self.0 {
            for table in TABLES.map(variable_name) {
                if let Some(key) = name.strip_prefix(&format!("{table}_"))
                    && !key.starts_with('_')
                {
                    return Err(ConfigError(format!(
                        "{name} is not a setting; a table's key takes two underscores: {table}__{key}"
                    )));
                }
            }
            if name.contains("__") {
                return Err(ConfigError(format!("{name} is not a setting; unset it")));
            }
        }
        Ok(())
    }

    fn take_as<T: DeserializeOwned>(
        &mut self,
        key: &str,
        to_toml: fn(String) -> Value,
    ) -> Result<Option<T>, ConfigError> {
        let name = variable_name(key);
        let Some((_, text)) = self.0.extract_if(.., |(found, _)| *found == name).last() else { return Ok(None) };
        match T::deserialize(to_toml(text)) {
            Ok(value) => Ok(Some(value)),
            Err(error) => Err(ConfigError(format!("{name}: {}", error.message()))),
        }
    }
}

fn variable_name(key: &str) -> String {
    format!("HEARTH_{}", key.to_uppercase().replace('.', "__"))
}
