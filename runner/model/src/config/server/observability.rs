//! The server's `log_format` setting and its `[traces]` table.

use hearth_templates::project::ConfigError;
use reqwest::Url;
use serde::Deserialize;

use super::variables::Variables;

/// How the server writes its own log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// Where traces are sent, and how many.
#[derive(Debug, PartialEq)]
pub struct TraceSettings {
    /// The collector's full OTLP/HTTP URL.
    pub url: String,
    /// The share of requests, from 0 to 1, that start a new trace. A request that is already in a trace is not counted.
    pub sample: f64,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [traces] table")]
pub struct TracesTable {
    endpoint: Option<String>,
    sample: Option<f64>,
}

impl TracesTable {
    /// Returns `None` if tracing is off.
    pub fn resolve(self, env: &mut Variables) -> Result<Option<TraceSettings>, ConfigError> {
        let endpoint = env.take("traces.endpoint")?.or(self.endpoint);
        let sample = env.take_number("traces.sample")?.or(self.sample);
        if sample.is_some_and(|share| endpoint.is_none() || !(0.0..=1.0).contains(&share)) {
            return Err(ConfigError("`traces.sample` is from 0 to 1, and needs `traces.endpoint` beside it".into()));
        }

        let Some(endpoint) = endpoint else { return Ok(None) };
        Ok(Some(TraceSettings { url: collector_url(&endpoint)?, sample: sample.unwrap_or(1.0) }))
    }
}

/// Checks `traces.endpoint`, and adds OTLP's usual path if it has none.
fn collector_url(endpoint: &str) -> Result<String, ConfigError> {
    let mut url = match Url::parse(endpoint) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => url,
        _ => {
            let cause = "`traces.endpoint` is a collector's OTLP/HTTP URL, such as \"http://localhost:4318\"";
            return Err(ConfigError(cause.into()));
        }
    };
    if url.path() == "/" {
        url.set_path("/v1/traces");
    }
    Ok(url.into())
}
