//! Serves `/v1/snapshots`, which lists, shows and deletes snapshots. The route that takes one is in `sandboxes`.

use actix_web::{HttpRequest, HttpResponse};
use hearth_db::{Retention, SnapshotKind, SnapshotRecord};
use hearth_engine::error::{Code, Result};
use hearth_model::clock::rfc3339;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::extract::{Caller, ReadyEngine};
use super::input::{path_param, query};
use super::operation::Operation;
use super::output::no_content;
use super::paging::{List, page_size};

const MAX_NAME_BYTES: usize = 128;
/// How many hex digits follow `snap-` in a snapshot's id.
const ID_DIGITS: usize = 16;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /snapshots", list, "Lists snapshots.")
            .query::<SnapshotFilter>()
            .returns::<List<SnapshotInfo>>(),
        Operation::new("GET /snapshots/{id}", show, "Returns a snapshot, by its id or its name.")
            .returns::<SnapshotInfo>(),
        Operation::new("DELETE /snapshots/{id}", remove, "Deletes a named snapshot, or one from before an upgrade.")
            .audited("snapshot.delete"),
    ]
}

/// The saved state of a sandbox.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Snapshot")]
pub struct SnapshotInfo {
    id: String,
    kind: SnapshotKind,
    name: Option<String>,
    /// Whether Hearth took the snapshot by itself, for example to suspend the sandbox.
    automatic: bool,
    /// The id of the sandbox that the snapshot was taken of.
    sandbox: String,
    function: Option<String>,
    parent: Option<String>,
    logical_bytes: i64,
    /// How much the snapshot added to the store.
    stored_bytes: i64,
    created_at: String,
}

pub fn describe(snapshot: &SnapshotRecord) -> SnapshotInfo {
    SnapshotInfo {
        id: snapshot.object.id.clone(),
        kind: snapshot.kind,
        name: snapshot.name.clone(),
        automatic: snapshot.retention != Retention::Named,
        sandbox: snapshot.sandbox.clone(),
        function: snapshot.spec.function.as_ref().map(|(name, _version)| name.clone()),
        parent: snapshot.parent.clone(),
        logical_bytes: snapshot.logical_bytes,
        stored_bytes: snapshot.stored_bytes,
        created_at: rfc3339(snapshot.created_at),
    }
}

/// Fails if a new snapshot cannot have this name. A name is used in place of an id, so it must not look like one.
pub fn check_name(name: Option<&str>) -> Result<()> {
    let Some(name) = name else { return Ok(()) };
    let is_well_formed = (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:@".contains(&byte));
    if is_well_formed && !looks_like_an_id(name) {
        return Ok(());
    }
    Err(Code::Invalid.because(format!(
        "a snapshot's `name` is up to {MAX_NAME_BYTES} letters, digits and `-_.:@`, \
         with no dot first, and not in the form of an id"
    )))
}

fn looks_like_an_id(name: &str) -> bool {
    name.strip_prefix("snap-").is_some_and(|digits| digits.len() == ID_DIGITS && hex::decode(digits).is_ok())
}

/// The query of the list of snapshots.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct SnapshotFilter {
    /// The id of the sandbox whose snapshots to list.
    sandbox: String,
    /// The `next` of the previous page.
    after: String,
    /// The most snapshots to return, from 1 to 1000.
    limit: Option<usize>,
}

async fn list(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let SnapshotFilter { sandbox, after, limit } = query(&request)?;
    let size = page_size(limit)?;
    let records = engine.sandboxes.snapshots(&caller.org, &sandbox, &after, size as i64 + 1).await?;
    let snapshots: Vec<_> = records.iter().map(describe).collect();
    Ok(HttpResponse::Ok().json(List::page(snapshots, size, |snapshot| &snapshot.id)))
}

async fn show(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let snapshot = engine.sandboxes.snapshot(&caller.org, path_param(&request, "id")).await?;
    Ok(HttpResponse::Ok().json(describe(&snapshot)))
}

async fn remove(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    engine.sandboxes.delete_snapshot(&caller.org, path_param(&request, "id")).await?;
    Ok(no_content())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_have_the_form_of_an_id() {
        assert!(check_name(Some("snap-0123456789abcdef")).is_err());
        assert!(check_name(Some("snap-before-upgrade")).is_ok());
    }

    #[test]
    fn a_name_has_to_be_usable_as_a_segment_of_a_path() {
        for name in ["", "..", "a/b", "a b"] {
            assert!(check_name(Some(name)).is_err(), "{name}");
        }
    }
}
