//! Writes an entry of the audit log for each request to a route that changes something.
//!
//! 1. [`audited`] marks a route with its action.
//! 2. The extractor that admits the caller writes the entry, before the handler runs.
//! 3. The handler may add to the entry through the extractor [`Audit`].
//! 4. The entry gets its outcome from the response. If the request was refused, the entry is removed.

use std::collections::BTreeMap;
use std::future::{Ready, ready};
use std::sync::Arc;

use actix_web::body::BoxBody;
use actix_web::dev::{Payload, ServiceRequest};
use actix_web::middleware::{Next, from_fn};
use actix_web::{FromRequest, HttpMessage, HttpRequest, HttpResponse, Route};
use hearth_db::{AuditEntry, AuditOutcome};
use hearth_engine::Engine;
use hearth_engine::audit::AuditLog;
use hearth_engine::error::{Code, ForwardTarget, Result};
use hearth_engine::sandboxes::SandboxHandle;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::auth::Identity;

/// No valid name is longer, so only the name in a request that is then refused is cut.
const MAX_TARGET_CHARS: usize = 512;
const MAX_FIELDS: usize = 32;
const MAX_FIELD_BYTES: usize = 64;

/// The action of the request's route, such as `secret.set`.
#[derive(Clone, Copy)]
struct Action(&'static str);

/// The request's entry, for as long as it has no outcome. On a route that is not audited, every method does nothing.
#[derive(Clone, Default)]
pub struct Audit(Arc<Mutex<Option<(AuditLog, AuditEntry)>>>);

/// Has each request to `route` recorded under `action`.
pub fn audited(route: Route, action: &'static str) -> Route {
    route.wrap(from_fn(move |request: ServiceRequest, next: Next<BoxBody>| async move {
        request.extensions_mut().insert(Action(action));
        request.extensions_mut().insert(Audit::default());
        let response = next.call(request).await?;
        let audit = Audit::of(response.request());
        match outcome_of(response.response()) {
            Some(outcome) => audit.finish(outcome).await,
            None => audit.discard().await,
        }
        Ok::<_, actix_web::Error>(response)
    }))
}

/// Returns `None` if the request has changed nothing here. The host that it is forwarded to writes an entry of its own.
fn outcome_of(response: &HttpResponse) -> Option<AuditOutcome> {
    if response.status().is_client_error() || response.extensions().contains::<ForwardTarget>() {
        None
    } else if response.status().is_success() {
        Some(AuditOutcome::Done)
    } else {
        Some(AuditOutcome::Failed)
    }
}

/// Writes the request's entry, if its route is audited. The request must be refused if this fails.
pub async fn begin(engine: &Engine, identity: &Identity, request: &HttpRequest) -> Result<()> {
    let Some(Action(action)) = request.extensions_mut().remove() else { return Ok(()) };
    let mut entry = AuditEntry::new(&identity.org, action, &target_in_path(request));
    entry.operator = identity.is_operator;
    if let Some(id) = &identity.key_id {
        entry.key = Some(id.clone());
        entry.key_name = engine.keys.find_by_id(id).await?.map(|key| key.name.clone());
    }
    engine.audit.begin(&entry).await?;
    *Audit::of(request).0.lock() = Some((engine.audit.clone(), entry));
    Ok(())
}

fn target_in_path(request: &HttpRequest) -> String {
    let parameters = request.match_info();
    let encoded = parameters.get("name").or(parameters.get("id")).unwrap_or_default();
    let name = percent_decode_str(encoded).decode_utf8_lossy();
    name.chars().filter(|character| !character.is_control()).take(MAX_TARGET_CHARS).collect()
}

impl Audit {
    pub fn of(request: &HttpRequest) -> Self {
        request.extensions().get().cloned().unwrap_or_default()
    }

    /// Takes the entry from the request, for a change that goes on after the response has begun. The caller has to
    /// finish it.
    pub fn take_from(request: &HttpRequest) -> Self {
        request.extensions_mut().remove().unwrap_or_default()
    }

    fn amend(&self, change: impl FnOnce(&mut AuditEntry)) {
        if let Some((_, entry)) = &mut *self.0.lock() {
            change(entry);
        }
    }

    /// Names the thing that is changed, where the path does not.
    pub fn set_target(&self, target: &str) {
        self.amend(|entry| entry.target = target.into());
    }

    /// Names the session that is changed, because its id says little once it is deleted. Any other sandbox has no name.
    pub fn set_session(&self, sandbox: &SandboxHandle) {
        self.amend(|entry| {
            let record = sandbox.record();
            let names = record.spec.function.as_ref().zip(record.session.as_ref());
            entry.session = names.map(|((function, _version), session)| format!("{function}/{session}"));
        });
    }

    /// Moves the entry to the log of the org that the operator is changing. Call this before the change, so that the org
    /// sees the entry even after a crash.
    pub async fn move_to_org(&self, org: &str) -> Result<()> {
        self.amend(|entry| entry.org = org.into());
        let open = self.0.lock().clone();
        match open {
            Some((log, entry)) => log.begin(&entry).await,
            None => Ok(()),
        }
    }

    /// Says that a part of the change has been made. If the rest is refused, the entry then stays, as a failed one.
    pub fn mark_partly_done(&self) {
        self.amend(|entry| entry.outcome = AuditOutcome::Failed);
    }

    /// Awaits a new sandbox, and names it in the entry. A creation outlasts a caller who hangs up, so this does too.
    pub async fn record_creation(
        self,
        create: impl Future<Output = Result<Arc<SandboxHandle>>> + 'static,
    ) -> Result<Arc<SandboxHandle>> {
        let task = actix_web::rt::spawn(async move {
            let sandbox = create.await?;
            self.set_target(&sandbox.id);
            self.finish(AuditOutcome::Done).await;
            Ok(sandbox)
        });
        task.await.map_err(|error| Code::Unavailable.because(error))?
    }

    pub fn add_created(&self, created: &str) {
        self.amend(|entry| entry.created.push(created.into()));
    }

    pub fn set_fields(&self, names: Vec<String>) {
        self.amend(|entry| entry.fields = names);
    }

    /// Records the names of the fields that a request's JSON body sets.
    pub fn set_fields_from(&self, json: &[u8]) {
        self.amend(|entry| entry.fields = field_names(json));
    }

    pub async fn finish(&self, outcome: AuditOutcome) {
        let open = self.0.lock().take();
        if let Some((log, entry)) = open {
            log.finish(&AuditEntry { outcome, ..entry }).await;
        }
    }

    async fn discard(&self) {
        let open = self.0.lock().take();
        match open {
            Some((log, entry)) if entry.outcome == AuditOutcome::Failed => log.finish(&entry).await,
            Some((log, entry)) => log.discard(&entry).await,
            None => {}
        }
    }
}

impl FromRequest for Audit {
    type Error = actix_web::Error;
    type Future = Ready<actix_web::Result<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(Ok(Self::of(request)))
    }
}

fn field_names(json: &[u8]) -> Vec<String> {
    let (json, _) = encoding_rs::UTF_8.decode_with_bom_removal(json);
    let mut fields: BTreeMap<String, Value> = serde_json::from_str(&json).unwrap_or_default();
    fields.retain(|name, value| {
        let is_unset = value.is_null() || value.as_object().is_some_and(|object| object.is_empty());
        !is_unset && name.len() <= MAX_FIELD_BYTES
    });
    fields.into_keys().take(MAX_FIELDS).collect()
}
