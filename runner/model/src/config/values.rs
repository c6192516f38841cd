//! The kinds of value that settings and API requests take.
//!
//! Each type checks itself as it is deserialized, and its error shows an example of a right value.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use bytesize::ByteSize;
use hearth_pool::format_size;
use ipnet::IpNet;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Value;

const MAX_SIZE: u64 = 1 << 40;
const MAX_DURATION_MILLIS: u128 = 24 * 60 * 60 * 1000;

/// The signals of Linux, in the order of their numbers. The first is signal 1.
const SIGNAL_NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE", "ALRM", "TERM",
    "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO",
    "PWR", "SYS",
];

/// A number of bytes from `MIN` to 1 TiB, written with its unit.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct Size<const MIN: u64>(pub u64);

impl<const MIN: u64> TryFrom<Value> for Size<MIN> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let with_unit = value.as_str().filter(|text| text.ends_with(char::is_alphabetic));
        match with_unit.and_then(|text| text.trim().parse::<ByteSize>().ok()) {
            Some(ByteSize(bytes)) if (MIN..=MAX_SIZE).contains(&bytes) => Ok(Self(bytes)),
            Some(_) => Err(format!("{value} is out of range; it must be from {} to 1TiB", format_size(MIN))),
            None => Err(format!("{value} is not a size; write it with its unit, such as \"512MiB\"")),
        }
    }
}

/// A duration from 1 ms to a day, written with its unit.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct DurationSetting(pub Duration);

impl TryFrom<Value> for DurationSetting {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value.as_str().and_then(|text| humantime::parse_duration(text.trim()).ok()) {
            Some(duration) if (1..=MAX_DURATION_MILLIS).contains(&duration.as_millis()) => Ok(Self(duration)),
            Some(_) => Err(format!("{value} is out of range; it must be from 1ms to 24h")),
            None => Err(format!("{value} is not a duration; write it with its unit, such as \"60s\" or \"5m\"")),
        }
    }
}

/// A duration as in [`DurationSetting`], or zero.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct DurationOrZero(pub Duration);

impl TryFrom<Value> for DurationOrZero {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value.as_str().and_then(|text| humantime::parse_duration(text.trim()).ok()) {
            Some(duration) if duration.as_millis() <= MAX_DURATION_MILLIS => Ok(Self(duration)),
            Some(_) => Err(format!("{value} is out of range; it must be from 0s to 24h")),
            None => Err(format!("{value} is not a duration; write it with its unit, such as \"0s\" or \"5m\"")),
        }
    }
}

/// A whole number from `MIN` to `MAX`.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct Count<const MIN: usize, const MAX: usize>(pub usize);

impl<const MIN: usize, const MAX: usize> TryFrom<Value> for Count<MIN, MAX> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value.as_integer().map(usize::try_from) {
            Some(Ok(count)) if (MIN..=MAX).contains(&count) => Ok(Self(count)),
            _ => Err(format!("{value} is not a whole number from {MIN} to {MAX}")),
        }
    }
}

/// A number of CPUs, which may be a fraction.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct Cpus(pub f64);

impl Cpus {
    pub fn thousandths(self) -> u32 {
        (self.0 * 1000.0).round() as u32
    }
}

impl TryFrom<Value> for Cpus {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value.as_float().or(value.as_integer().map(|whole| whole as f64)) {
            Some(cpus @ 0.1..=256.0) => Ok(Self(cpus)),
            _ => Err(format!("{value} is not a number of CPUs from 0.1 to 256")),
        }
    }
}

/// A path, with an optional query, that Hearth calls on a function.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct RequestPath(pub String);

impl Default for RequestPath {
    fn default() -> Self {
        Self("/".into())
    }
}

impl TryFrom<String> for RequestPath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if !text.starts_with('/') || !text.is_ascii() || text.parse::<hyper::Uri>().is_err() {
            return Err(format!(
                "{text:?} is not a path; it must start with / and be URL-encoded, such as \"/health\""
            ));
        }
        Ok(Self(text))
    }
}

/// The value of an environment variable. It may be written as a string, a whole number or a boolean.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Value")]
pub struct EnvValue(pub String);

impl TryFrom<Value> for EnvValue {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::String(text) if text.contains('\0') => Err("a variable cannot hold a NUL character"),
            Value::String(text) => Ok(Self(text)),
            Value::Integer(_) | Value::Boolean(_) => Ok(Self(value.to_string())),
            // A decimal needs quotes too, or `3.10` would arrive as `3.1`.
            _ => Err("a variable's value is text; put it in quotes"),
        }
    }
}

/// A table of environment variables.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, EnvValue>")]
pub struct Env(pub BTreeMap<String, String>);

impl TryFrom<BTreeMap<String, EnvValue>> for Env {
    type Error = &'static str;

    fn try_from(variables: BTreeMap<String, EnvValue>) -> Result<Self, Self::Error> {
        for name in variables.keys() {
            check_variable_name(name)?;
        }
        Ok(Self(variables.into_iter().map(|(name, value)| (name, value.0)).collect()))
    }
}

pub(super) fn check_variable_name(name: &str) -> Result<(), &'static str> {
    if name.is_empty() || name.contains(['=', '\0']) {
        return Err("a variable's name cannot be empty or hold `=`");
    }
    Ok(())
}

/// A signal, written as its number, or as its name with or without `SIG`.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct SignalNumber(pub i32);

impl TryFrom<Value> for SignalNumber {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let given_name = value.as_str().unwrap_or_default().to_uppercase();
        for (number, name) in (1..).zip(SIGNAL_NAMES) {
            if given_name.trim_start_matches("SIG") == name || value.as_integer() == Some(i64::from(number)) {
                return Ok(Self(number));
            }
        }
        Err(format!("{value} is not a signal; give one such as \"TERM\" or 15"))
    }
}

/// A list, written as an array or as one string with commas. An environment variable can hold only the second form.
#[derive(Deserialize)]
#[serde(try_from = "Value", bound = "T: DeserializeOwned")]
pub(super) struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: DeserializeOwned> TryFrom<Value> for List<T> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let array = match value {
            Value::String(text) => {
                let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
                Value::Array(items.map(Value::from).collect())
            }
            other => other,
        };
        array.try_into().map(Self).map_err(|error| error.message().into())
    }
}

/// A range of IP addresses in CIDR notation, or a single address.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct IpRange(pub IpNet);

impl TryFrom<String> for IpRange {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if let Ok(range) = text.trim().parse() {
            return Ok(Self(range));
        }
        match text.trim().parse::<IpAddr>() {
            Ok(address) => Ok(Self(address.into())),
            Err(_) => Err(format!("{text:?} is not an address or a range, such as \"10.0.0.0/8\"")),
        }
    }
}

pub(super) fn is_http_url(text: &str) -> bool {
    text.starts_with("http://") || text.starts_with("https://")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_given_by_name_or_by_number() {
        for value in [Value::from("term"), Value::from("SIGTERM"), Value::from(15)] {
            assert_eq!(SignalNumber::try_from(value).unwrap().0, 15);
        }
    }

    #[test]
    fn an_unknown_signal_is_refused() {
        for value in [Value::from("SIG"), Value::from(0), Value::from(32)] {
            assert!(SignalNumber::try_from(value).is_err());
        }
    }
}
