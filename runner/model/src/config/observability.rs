//! The server's `log_format` and `[traces]`.

use hearth_templates::project::ConfigError;
use serde::Deserialize;

use super::variables::Variables;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [traces] table")]
pub(super) struct TracesTable {
    endpoint: Option<String>,
    sample: Option<f64>,
}

#[derive(Debug, PartialEq)]
pub struct TraceSettings {
    pub url: String,
    /// Of the requests that are in no trace yet.
    pub sample: f64,
}

impl TracesTable {
    pub(super) fn settle(self, env: &mut Variables) -> Result<Option<TraceSettings>, ConfigError> {
        let endpoint = env.take("traces.endpoint")?.or(self.endpoint);
        let sample = env.take_number("traces.sample")?.or(self.sample);
        if sample.is_some_and(|share| endpoint.is_none() || !(0.0..=1.0).contains(&share)) {
            return Err(ConfigError("`traces.sample` is from 0 to 1, and needs `traces.endpoint` beside it".into()));
        }
        let Some(endpoint) = endpoint else { return Ok(None) };
        let url = reqwest::Url::parse(&endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let mut url = url.ok_or(ConfigError(
            "`traces.endpoint` is a collector's OTLP/HTTP URL, such as \"http://localhost:4318\"".into(),
        ))?;
        if url.path() == "/" {
            url.set_path("/v1/traces");
        }
        Ok(Some(TraceSettings { url: url.into(), sample: sample.unwrap_or(1.0) }))
    }
}
