//! Serves `/v1/audit`. The entries are written by [`crate::audit`].

use actix_web::{HttpRequest, HttpResponse};
use hearth_db::{AuditEntry, AuditFilter};
use hearth_engine::error::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::extract::{Caller, ReadyEngine};
use super::input::query;
use super::operation::Operation;
use super::paging::{List, page_size};

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /audit", list, "Lists who has changed what, newest first.")
            .query::<AuditQuery>()
            .returns::<List<AuditEntry>>(),
    ]
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(inline)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Function,
    Secret,
    Key,
    Org,
    Sandbox,
    Snapshot,
    Template,
    Subscription,
    Invocation,
    Node,
}

/// The query of the audit log.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct AuditQuery {
    /// Only changes to this kind of thing.
    kind: Option<Kind>,
    /// Only changes to the thing with this name or id. A session's name is `FUNCTION/SESSION`.
    target: Option<String>,
    /// Only changes by the key with this id.
    key: Option<String>,
    /// The org whose log to read. The default is the caller's own, and only the operator can name another.
    org: Option<String>,
    /// The `next` of the previous page.
    after: Option<String>,
    /// The most entries to return, from 1 to 1000.
    limit: Option<usize>,
}

async fn list(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let AuditQuery { kind, target, key, org, after, limit } = query(&request)?;
    let org = org.unwrap_or_else(|| caller.org.clone());
    caller.check_can_see(&engine, &org).await?;

    let size = page_size(limit)?;
    let kind = serde_json::json!(kind).as_str().map(Into::into);
    let entries = engine.audit.entries(&org, &AuditFilter { kind, target, key, before: after }, size + 1).await?;
    Ok(HttpResponse::Ok().json(List::page(entries, size, |entry| &entry.id)))
}
