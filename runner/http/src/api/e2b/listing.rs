//! Serves the control plane's lists of sandboxes and snapshots.
//!
//! E2B returns a page as a bare array. The header `X-Next-Token` holds the cursor from which the next page continues.

use actix_web::{HttpRequest, HttpResponse};
use hearth_db::{Retention, SandboxRecord, SnapshotRecord};
use hearth_engine::error::Code;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value;

use super::describe::{SandboxDomain, describe_sandbox, describe_snapshot, state_of};
use super::error::Result;
use super::extract::KeyHolder;
use super::templates::shown_template;
use crate::api::input::query;
use crate::api::paging::page_size;

const DEFAULT_PAGE_SIZE: usize = 100;
/// How many snapshots are read from the database at a time.
const SNAPSHOT_BATCH_SIZE: i64 = 1000;

/// Responds with the first `size` records. If there are more, the response has the cursor of the last record returned.
fn page_response<T>(
    records: &[T],
    size: usize,
    cursor_of: impl Fn(&T) -> String,
    describe: impl Fn(&T) -> Value,
) -> HttpResponse {
    let mut response = HttpResponse::Ok();
    let page = &records[..size.min(records.len())];
    if records.len() > size
        && let Some(last) = page.last()
    {
        response.insert_header(("x-next-token", cursor_of(last)));
    }
    response.json(Value::from_iter(page.iter().map(describe)))
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    #[default]
    Desc,
}

/// The query of the list of sandboxes.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct SandboxesQuery {
    /// The labels that a sandbox must have, written as a query of their own.
    metadata: String,
    state: Option<String>,
    template: Option<String>,
    started_after: Option<String>,
    order: Order,
    limit: Option<usize>,
    next_token: Option<String>,
}

/// The parsed conditions of a [`SandboxesQuery`].
struct Conditions<'a> {
    query: &'a SandboxesQuery,
    states: Vec<&'a str>,
    labels: Vec<(String, String)>,
    started_after: Option<jiff::Timestamp>,
}

impl<'a> Conditions<'a> {
    fn parse(query: &'a SandboxesQuery, default_states: &'a str) -> Result<Self> {
        let states: Vec<_> = query.state.as_deref().unwrap_or(default_states).split(',').collect();
        if !states.iter().all(|state| ["running", "paused"].contains(state)) {
            return Err(Code::Invalid.because("`state` is `running`, `paused`, or both with a comma").into());
        }
        let started_after = match &query.started_after {
            Some(time) => {
                Some(time.parse().map_err(|error| Code::Invalid.because(format!("`startedAfter`: {error}")))?)
            }
            None => None,
        };
        Ok(Self { query, states, labels: parse_metadata(&query.metadata), started_after })
    }

    fn matches(&self, record: &SandboxRecord) -> bool {
        let settings = &record.spec.settings;
        settings.term.is_some()
            && self.states.contains(&state_of(record))
            && self.labels.iter().all(|(name, value)| settings.labels.get(name) == Some(value))
            && self
                .query
                .template
                .as_ref()
                .is_none_or(|template| shown_template(template) == shown_template(&settings.template))
            && self.started_after.is_none_or(|time| record.created_at >= time.as_millisecond())
            && self.is_past_cursor(record)
    }

    /// Returns whether the sandbox comes after all those on the earlier pages.
    fn is_past_cursor(&self, record: &SandboxRecord) -> bool {
        let Some(last) = &self.query.next_token else { return true };
        match self.query.order {
            Order::Asc => sandbox_cursor(record) > *last,
            Order::Desc => sandbox_cursor(record) < *last,
        }
    }
}

/// Parses the `metadata` parameter. The SDKs percent-encode each name and value before they encode the pairs as a
/// query.
fn parse_metadata(metadata: &str) -> Vec<(String, String)> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    form_urlencoded::parse(metadata.as_bytes()).map(|(name, value)| (decode(&name), decode(&value))).collect()
}

/// Returns text by which sandboxes sort in the order of their creation.
fn sandbox_cursor(record: &SandboxRecord) -> String {
    format!("{:016}-{}", record.created_at, record.id)
}

/// Lists sandboxes. The route without `/v2` has no pages, and by default lists only the running sandboxes.
pub async fn list_sandboxes(
    KeyHolder { engine, org }: KeyHolder,
    domain: SandboxDomain,
    request: HttpRequest,
) -> Result<HttpResponse> {
    let is_v2 = request.path() != "/sandboxes";
    let query: SandboxesQuery = query(&request)?;
    let default_states = if is_v2 { "running,paused" } else { "running" };
    let conditions = Conditions::parse(&query, default_states)?;

    let mut records = engine.sandboxes.records(&org).await?;
    records.retain(|record| conditions.matches(record));
    records.sort_by_cached_key(sandbox_cursor);
    if query.order == Order::Desc {
        records.reverse();
    }

    let size = if is_v2 { page_size(query.limit.or(Some(DEFAULT_PAGE_SIZE)))? } else { records.len() };
    Ok(page_response(&records, size, sandbox_cursor, |record| describe_sandbox(record, &domain)))
}

/// The query of the list of snapshots.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct SnapshotsQuery {
    /// The id of the sandbox whose snapshots to list, or empty for all sandboxes.
    #[serde(rename = "sandboxID")]
    sandbox: String,
    /// The name or id of the only snapshot to list.
    name: Option<String>,
    limit: Option<usize>,
    /// The cursor of the previous page, or empty for the first page.
    next_token: String,
}

impl SnapshotsQuery {
    /// Returns whether to list a snapshot. E2B sees only the snapshots that a user took of a sandbox with a term.
    fn matches(&self, snapshot: &SnapshotRecord) -> bool {
        let is_called = |name: &String| snapshot.name.as_ref() == Some(name) || snapshot.object.id == *name;
        snapshot.retention == Retention::Named
            && snapshot.spec.settings.term.is_some()
            && self.name.as_ref().is_none_or(is_called)
    }
}

pub async fn list_snapshots(KeyHolder { engine, org }: KeyHolder, request: HttpRequest) -> Result<HttpResponse> {
    let query: SnapshotsQuery = query(&request)?;
    let size = page_size(query.limit.or(Some(DEFAULT_PAGE_SIZE)))?;

    // One snapshot more than the page holds is needed to know whether there is a next page.
    let mut snapshots = Vec::new();
    let mut after = query.next_token.clone();
    while snapshots.len() <= size {
        let batch = engine.sandboxes.snapshots(&org, &query.sandbox, &after, SNAPSHOT_BATCH_SIZE).await?;
        let Some(last) = batch.last() else { break };
        after = last.object.id.clone();
        snapshots.extend(batch.into_iter().filter(|snapshot| query.matches(snapshot)));
    }
    Ok(page_response(&snapshots, size, |snapshot| snapshot.object.id.clone(), describe_snapshot))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_is_decoded_twice() {
        assert_eq!(parse_metadata("a%2520b=c%2526d"), [("a b".into(), "c&d".into())]);
    }
}
