//! A credential's `limit`, such as "1000/h".

use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

const FORM: &str = "`limit` is a number of requests for a period of 1s to 31d, such as \"1000/h\" or \"50/10m\"";
const MAX_PERIOD: Duration = Duration::from_secs(31 * 24 * 3600);

/// How many requests may get a credential in each period.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limit {
    pub requests: u64,
    pub period: Duration,
}

impl Limit {
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        Self::try_parse(text).ok_or(FORM)
    }

    fn try_parse(text: &str) -> Option<Self> {
        let (requests, period) = text.split_once('/')?;
        let requests = requests.trim().parse().ok().filter(|&requests| requests > 0)?;
        let period = period.trim();
        // humantime reads `M` as a month, and a person who writes it probably means a minute.
        if period.ends_with('M') {
            return None;
        }
        let count = if period.starts_with(char::is_alphabetic) { "1" } else { "" };
        let period = humantime::parse_duration(&format!("{count}{period}")).ok()?;
        (Duration::from_secs(1)..=MAX_PERIOD).contains(&period).then_some(Self { requests, period })
    }
}

/// Reads the text of a limit. People often write a bare number, so the error shows the form.
pub(super) fn deserialize_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Option::deserialize(deserializer).map_err(|_| D::Error::custom(FORM))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_is_a_unit_or_a_duration() {
        for (text, seconds) in [("5/h", 3600), ("5 / minute", 60), ("5/10m", 600), ("5/day", 86_400)] {
            assert_eq!(Limit::parse(text), Ok(Limit { requests: 5, period: Duration::from_secs(seconds) }), "{text}");
        }
    }

    #[test]
    fn a_limit_that_is_unclear_or_out_of_range_is_refused() {
        for text in ["5", "0/h", "-1/h", "5/", "5/M", "5/1ms", "5/year"] {
            assert!(Limit::parse(text).is_err(), "{text}");
        }
    }
}
