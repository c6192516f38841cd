//! `/v1/snapshots`.

use actix_web::{HttpRequest, HttpResponse};
use hearth_db::{Keeping, Kind, SnapshotRecord};
use hearth_engine::error::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::operation::Operation;
use super::{List, Readiness, admit, in_path, page, page_size, query, timestamp};

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /snapshots", list, "Lists the snapshots").query::<Filter>().gives::<List<Snapshot>>(),
        Operation::new("GET /snapshots/{id}", show, "A snapshot, by its id or its name").gives::<Snapshot>(),
        Operation::new("DELETE /snapshots/{id}", remove, "Deletes one that a user took"),
    ]
}

#[derive(Serialize, JsonSchema)]
pub struct Snapshot {
    id: String,
    kind: Kind,
    name: Option<String>,
    automatic: bool,
    sandbox: String,
    function: Option<String>,
    parent: Option<String>,
    logical_bytes: i64,
    /// What it added to the store.
    stored_bytes: i64,
    created_at: String,
}

pub fn describe(snapshot: &SnapshotRecord) -> Snapshot {
    Snapshot {
        id: snapshot.object.id.clone(),
        kind: snapshot.kind,
        name: snapshot.name.clone(),
        automatic: snapshot.keeping != Keeping::Named,
        sandbox: snapshot.sandbox.clone(),
        function: snapshot.lineage.function.as_ref().map(|(name, _)| name.clone()),
        parent: snapshot.parent.clone(),
        logical_bytes: snapshot.logical_bytes,
        stored_bytes: snapshot.stored_bytes,
        created_at: timestamp(snapshot.created_at),
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Filter {
    sandbox: String,
    after: String,
    limit: Option<usize>,
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let Filter { sandbox, after, limit } = query(&request)?;
    let size = page_size(limit)?;
    let snapshots = engine.sandboxes.snapshots(&caller.org, &sandbox, &after, size as i64 + 1).await?;
    Ok(page(snapshots.iter().map(describe).collect(), size, |snapshot| &snapshot.id))
}

async fn show(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    Ok(HttpResponse::Ok().json(describe(&engine.sandboxes.snapshot(&caller.org, in_path(&request, "id")).await?)))
}

async fn remove(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    engine.sandboxes.delete_snapshot(&caller.org, in_path(&request, "id")).await?;
    Ok(HttpResponse::NoContent().finish())
}
