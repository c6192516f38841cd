//! Parses and applies the query of `GET /v1/sandboxes`.

use std::collections::BTreeMap;

use actix_web::HttpRequest;
use hearth_db::{RecordedState, SandboxRecord};
use hearth_engine::error::Result;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::api::input::{parse_query, query};

/// The conditions that a sandbox must meet to be listed.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SandboxFilter {
    function: Option<String>,
    session: Option<String>,
    state: Option<RecordedState>,
    /// A label that the sandbox must have, as `NAME` or `NAME=VALUE`. This parameter can be repeated.
    #[serde(default)]
    label: Vec<String>,
    /// The `next` of the previous page.
    after: Option<String>,
    /// The most sandboxes to return, from 1 to 1000.
    pub limit: Option<usize>,
}

impl SandboxFilter {
    /// Parses the request's query. actix's parser refuses a repeated parameter, so the labels are taken out first.
    pub fn of(request: &HttpRequest) -> Result<Self> {
        let mut labels = Vec::new();
        let mut others = form_urlencoded::Serializer::new(String::new());
        for (name, value) in query::<Vec<(String, String)>>(request)? {
            if name == "label" {
                labels.push(value);
            } else {
                others.append_pair(&name, &value);
            }
        }
        Ok(Self { label: labels, ..parse_query(&others.finish())? })
    }

    pub fn matches(&self, record: &SandboxRecord) -> bool {
        let function = record.spec.function.as_ref().map(|(name, _version)| name);
        let labels = &record.spec.settings.labels;
        self.function.as_ref().is_none_or(|wanted| function == Some(wanted))
            && self.session.as_ref().is_none_or(|wanted| record.session.as_ref() == Some(wanted))
            && self.state.is_none_or(|wanted| record.state == wanted)
            && self.after.as_ref().is_none_or(|last_id| record.id > *last_id)
            && self.label.iter().all(|wanted| has_label(labels, wanted))
    }
}

/// Returns whether `labels` has `wanted`, which is `NAME` or `NAME=VALUE`.
fn has_label(labels: &BTreeMap<String, String>, wanted: &str) -> bool {
    match wanted.split_once('=') {
        Some((name, value)) => labels.get(name).is_some_and(|found| found == value),
        None => labels.contains_key(wanted),
    }
}

#[cfg(test)]
mod tests {
    use actix_web::test::TestRequest;

    use super::*;

    fn parse(query: &str) -> Result<SandboxFilter> {
        SandboxFilter::of(&TestRequest::with_uri(&format!("/?{query}")).to_http_request())
    }

    #[test]
    fn only_the_label_parameter_can_be_repeated() {
        assert_eq!(parse("label=a&session=s&label=b=c").unwrap().label, ["a", "b=c"]);
        assert!(parse("session=s&session=t").is_err());
    }
}
