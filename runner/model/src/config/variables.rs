//! Settings as environment variables.

use hearth_templates::project::ConfigError;
use serde::de::DeserializeOwned;

/// The `HEARTH_` variables, which are used up as they are read.
pub(super) struct Variables(pub Vec<(String, String)>);

impl Variables {
    fn name(key: &str) -> String {
        format!("HEARTH_{}", key.to_uppercase().replace('.', "__"))
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, ConfigError> {
        self.take_as(key, toml::Value::String)
    }

    pub fn take_number<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, ConfigError> {
        self.take_as(key, |text| {
            let decimal = text.trim().parse().map_or(text.clone().into(), toml::Value::Float);
            text.trim().parse().map_or(decimal, toml::Value::Integer)
        })
    }

    fn take_as<T: DeserializeOwned>(
        &mut self,
        key: &str,
        read: fn(String) -> toml::Value,
    ) -> Result<Option<T>, ConfigError> {
        let name = Self::name(key);
        let Some((_, text)) = self.0.extract_if(.., |(found, _)| *found == name).last() else { return Ok(None) };
        let value = T::deserialize(read(text));
        value.map(Some).map_err(|error| ConfigError(format!("{name}: {}", error.message())))
    }

    /// Names without `__` may be anyone's: Kubernetes sets `HEARTH_PORT` for a service called hearth.
    pub fn refuse_the_rest(self) -> Result<(), ConfigError> {
        for (name, _) in self.0 {
            let tables = ["CLUSTER", "FIRECRACKER", "GATEWAY", "LIMITS", "STORE", "TLS", "TRACES"].map(Self::name);
            let split = tables.iter().find_map(|table| Some((table, name.strip_prefix(&**table)?.strip_prefix('_')?)));
            if let Some((table, key)) = split.filter(|(_, key)| !key.starts_with('_')) {
                return Err(ConfigError(format!(
                    "{name} is not a setting; a table's key takes two underscores: {table}__{key}"
                )));
            } else if name.contains("__") {
                return Err(ConfigError(format!("{name} is not a setting; unset it")));
            }
        }
        Ok(())
    }
}
