//! `/v1/snapshots`.

use actix_web::{HttpRequest, HttpResponse, web};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Readiness, admit, in_path, page, page_size, query, resource, timestamp};
use crate::db::{Keeping, SnapshotRecord};
use crate::error::Result;

pub fn routes(routes: &mut web::ServiceConfig) {
    routes.service(resource("/snapshots").get(list)).service(resource("/snapshots/{id}").get(show).delete(remove));
}

pub fn describe(snapshot: &SnapshotRecord) -> Value {
    json!({
        "id": snapshot.object.id,
        "kind": snapshot.kind,
        "name": snapshot.name,
        "automatic": snapshot.keeping != Keeping::Named,
        "sandbox": snapshot.sandbox,
        "function": snapshot.lineage.function.as_ref().map(|(name, _)| name),
        "parent": snapshot.parent,
        "logical_bytes": snapshot.logical_bytes,
        "stored_bytes": snapshot.stored_bytes,
        "created_at": timestamp(snapshot.created_at),
    })
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Options {
        sandbox: String,
        after: String,
        limit: Option<usize>,
    }
    let (app, caller) = admit(&readiness, &request).await?;
    let Options { sandbox, after, limit } = query(&request)?;
    let size = page_size(limit)?;
    let snapshots = app.functions.services.db.snapshots(&caller.org, &sandbox, &after, size as i64 + 1).await?;
    Ok(page(snapshots.iter().map(describe).collect(), size))
}

async fn show(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (app, caller) = admit(&readiness, &request).await?;
    Ok(HttpResponse::Ok().json(describe(&app.sandboxes.snapshot(&caller.org, in_path(&request, "id")).await?)))
}

async fn remove(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (app, caller) = admit(&readiness, &request).await?;
    app.sandboxes.delete_snapshot(&caller.org, in_path(&request, "id")).await?;
    Ok(HttpResponse::NoContent().finish())
}
