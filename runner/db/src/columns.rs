//! Converts between Rust values and the text columns that store them.

use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::any::AnyRow;
use sqlx::{Result, Row};

pub(crate) fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| sqlx::Error::Encode(error.into()))
}

/// Reads a column that was written with [`to_json`].
pub(crate) fn json_column<T: DeserializeOwned>(row: &AnyRow, column: &str) -> Result<T> {
    let text: String = row.try_get(column)?;
    serde_json::from_str(&text).map_err(|error| sqlx::Error::Decode(error.into()))
}

/// Returns the serde name of a unit variant, which is how enums are stored. Any other value gives an empty string.
pub(crate) fn enum_name(variant: impl Serialize) -> String {
    match serde_json::to_value(variant) {
        Ok(serde_json::Value::String(name)) => name,
        _ => String::new(),
    }
}

/// Reads a column that was written with [`enum_name`].
pub(crate) fn enum_column<T: DeserializeOwned>(row: &AnyRow, column: &str) -> Result<T> {
    let name: String = row.try_get(column)?;
    serde_json::from_value(name.into()).map_err(|error| sqlx::Error::Decode(error.into()))
}
