//! Parses and applies the query of `GET /v1/sandboxes`.

use std::collections::BTreeMap;

use actix_web::HttpRequest;
use hearth_db::{RecordedState, SandboxRecord};
use hearth_engine::error::Result;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::api::input::{parse_query, query};
use crate::api::paging::{List, page_size};

/// Which sandboxes to list, and in which order.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SandboxFilter {
    function: Option<String>,
    session: Option<String>,
    state: Option<RecordedState>,
    /// A label that the sandbox must have, as `NAME` or `NAME=VALUE`. This parameter can be repeated.
    #[serde(default)]
    label: Vec<String>,
    /// The id of the sandbox whose copies to list.
    copy_of: Option<String>,
    /// Text that the sandbox's id, its session's name or one of its `NAME=VALUE` labels must contain, in any case.
    search: Option<String>,
    /// The field to sort by. The default is `id`.
    #[serde(default)]
    sort: SortField,
    /// Whether to list the greatest value of that field first.
    #[serde(default)]
    descending: bool,
    /// The `next` of the previous page.
    after: Option<String>,
    /// The most sandboxes to return, from 1 to 1000.
    limit: Option<usize>,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[schemars(inline)]
#[serde(rename_all = "snake_case")]
enum SortField {
    #[default]
    Id,
    Session,
    CreatedAt,
    ActiveAt,
}

impl SortField {
    /// Returns text that sorts as the field does, and that no other sandbox has. It is also the cursor of a page.
    fn cursor_of(self, record: &SandboxRecord) -> String {
        let id = &record.id;
        match self {
            Self::Id => id.clone(),
            // Hex keeps any name fit for a URL, and `-` sorts before its digits.
            Self::Session => {
                format!("{}-{id}", hex::encode(record.session.as_deref().unwrap_or_default().to_lowercase()))
            }
            Self::CreatedAt => format!("{:020}-{id}", record.created_at),
            Self::ActiveAt => format!("{:020}-{id}", record.active_at),
        }
    }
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

    /// Returns the page of `records` that the query asks for.
    pub fn page<'a>(&self, records: &'a [SandboxRecord]) -> Result<List<&'a SandboxRecord>> {
        let size = page_size(self.limit)?;
        let matching = records.iter().filter(|record| self.matches(record));
        let mut sorted: Vec<_> = matching.map(|record| (self.sort.cursor_of(record), record)).collect();
        let compare = |left: &String, right: &String| if self.descending { right.cmp(left) } else { left.cmp(right) };
        sorted.retain(|(cursor, _)| self.after.as_ref().is_none_or(|last| compare(cursor, last).is_gt()));
        sorted.sort_by(|(left, _), (right, _)| compare(left, right));

        let List { items, next } = List::page(sorted, size, |(cursor, _)| cursor);
        Ok(List { items: items.into_iter().map(|(_, record)| record).collect(), next })
    }

    fn matches(&self, record: &SandboxRecord) -> bool {
        let function = record.spec.function.as_ref().map(|(name, _version)| name);
        let labels = &record.spec.settings.labels;
        let source = record.spec.settings.copy_of.as_ref().map(|source| &source.sandbox);
        self.function.as_ref().is_none_or(|wanted| function == Some(wanted))
            && self.session.as_ref().is_none_or(|wanted| record.session.as_ref() == Some(wanted))
            && self.state.is_none_or(|wanted| record.state == wanted)
            && self.copy_of.as_ref().is_none_or(|wanted| source == Some(wanted))
            && self.search.as_ref().is_none_or(|wanted| mentions(record, &wanted.to_lowercase()))
            && self.label.iter().all(|wanted| has_label(labels, wanted))
    }
}

/// Returns whether the sandbox's id, name or labels contain `wanted`, which is in lower case.
fn mentions(record: &SandboxRecord, wanted: &str) -> bool {
    let contains_it = |text: &str| text.to_lowercase().contains(wanted);
    contains_it(&record.id)
        || record.session.as_deref().is_some_and(contains_it)
        || record.spec.settings.labels.iter().any(|(name, value)| contains_it(&format!("{name}={value}")))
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
