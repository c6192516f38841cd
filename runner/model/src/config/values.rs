//! The kinds of value that settings take. Each refuses a wrong one with an example of a right one.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use bytesize::ByteSize;
use hearth_pool::format_size;
use ipnet::IpNet;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Value;

/// Bytes, from `MIN` to 1 TiB.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct Size<const MIN: u64>(pub u64);

impl<const MIN: u64> TryFrom<Value> for Size<MIN> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let with_unit = value.as_str().filter(|text| text.ends_with(char::is_alphabetic));
        match with_unit.and_then(|text| text.trim().parse::<ByteSize>().ok()) {
            Some(ByteSize(bytes)) if (MIN..=1 << 40).contains(&bytes) => Ok(Self(bytes)),
            Some(_) => Err(format!("{value} is out of range; it must be from {} to 1TiB", format_size(MIN))),
            None => Err(format!("{value} is not a size; write it with its unit, such as \"512MiB\"")),
        }
    }
}

/// From 1 ms to a day.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct Span(pub Duration);

impl TryFrom<Value> for Span {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value.as_str().and_then(|text| humantime::parse_duration(text.trim()).ok()) {
            Some(span) if (1..=86_400_000).contains(&span.as_millis()) => Ok(Self(span)),
            Some(_) => Err(format!("{value} is out of range; it must be from 1ms to 24h")),
            None => Err(format!("{value} is not a duration; write it with its unit, such as \"60s\" or \"5m\"")),
        }
    }
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct Count<const MIN: usize, const MAX: usize>(pub usize);

impl<const MIN: usize, const MAX: usize> TryFrom<Value> for Count<MIN, MAX> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let count = value.as_integer().and_then(|count| usize::try_from(count).ok());
        let count = count.filter(|count| (MIN..=MAX).contains(count));
        count.map(Self).ok_or_else(|| format!("{value} is not a whole number from {MIN} to {MAX}"))
    }
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct Cpus(pub f64);

impl TryFrom<Value> for Cpus {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let cpus = value.as_float().or(value.as_integer().map(|whole| whole as f64));
        let cpus = cpus.filter(|cpus| (0.1..=256.0).contains(cpus));
        cpus.map(Self).ok_or_else(|| format!("{value} is not a number of CPUs from 0.1 to 256"))
    }
}

/// A path, with an optional query, that Hearth calls on the function.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Target(pub String);

impl TryFrom<String> for Target {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.starts_with('/') && text.is_ascii() && text.parse::<hyper::Uri>().is_ok() {
            true => Ok(Self(text)),
            false => {
                Err(format!("{text:?} is not a path; it must start with / and be URL-encoded, such as \"/health\""))
            }
        }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Value")]
pub struct EnvValue(pub String);

impl TryFrom<Value> for EnvValue {
    type Error = &'static str;

    /// A decimal needs quotes, or `3.10` would arrive as `3.1`.
    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::String(text) if text.contains('\0') => Err("a variable cannot hold a NUL character"),
            Value::String(text) => Ok(Self(text)),
            Value::Integer(_) | Value::Boolean(_) => Ok(Self(value.to_string())),
            _ => Err("a variable's value is text; put it in quotes"),
        }
    }
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, EnvValue>")]
pub struct Env(pub BTreeMap<String, String>);

impl TryFrom<BTreeMap<String, EnvValue>> for Env {
    type Error = &'static str;

    fn try_from(variables: BTreeMap<String, EnvValue>) -> Result<Self, Self::Error> {
        if variables.keys().any(|name| name.is_empty() || name.contains(['=', '\0'])) {
            return Err("a variable's name cannot be empty or hold `=`");
        }
        Ok(Self(variables.into_iter().map(|(name, value)| (name, value.0)).collect()))
    }
}

/// From a number, or a name with or without `SIG`.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct SignalNumber(pub i32);

impl TryFrom<Value> for SignalNumber {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
        let name = value.as_str().unwrap_or_default().to_uppercase();
        let mut signals = NAMES.split(' ').zip(1..);
        let found = signals.find(|&(known, number)| {
            known == name.trim_start_matches("SIG") || value.as_integer() == Some(number.into())
        });
        found
            .map(|(_, number)| Self(number))
            .ok_or_else(|| format!("{value} is not a signal; give one such as \"TERM\" or 15"))
    }
}

/// A list, or one text with commas, as a variable must have it.
#[derive(Deserialize)]
#[serde(try_from = "Value", bound = "T: DeserializeOwned")]
pub struct List<T>(pub Vec<T>);

impl<T: DeserializeOwned> TryFrom<Value> for List<T> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let list = match value {
            Value::String(text) => {
                Vec::from_iter(text.split(',').map(str::trim).filter(|item| !item.is_empty())).into()
            }
            other => other,
        };
        list.try_into().map(Self).map_err(|error| error.message().into())
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Range(pub IpNet);

impl TryFrom<String> for Range {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let range = text.trim().parse().ok().or_else(|| text.trim().parse::<IpAddr>().ok().map(IpNet::from));
        range.map(Self).ok_or_else(|| format!("{text:?} is not an address or a range, such as \"10.0.0.0/8\""))
    }
}
