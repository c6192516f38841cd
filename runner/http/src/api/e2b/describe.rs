//! Describes sandboxes and snapshots in the forms that E2B's control plane returns.

use std::collections::BTreeMap;
use std::future::{Ready, ready};

use actix_web::dev::Payload;
use actix_web::{FromRequest, HttpRequest};
use hearth_db::{SandboxRecord, SnapshotRecord};
use hearth_engine::Engine;
use hearth_model::config::{AtEnd, RoutingConfig};
use serde_json::{Value, json};

use super::error::{E2bError, Result};
use super::templates::shown_template;
use super::tokens::{access_token, traffic_token};
use crate::api::extract::listener_data;
use crate::route;

/// The version of envd that Hearth claims to be. The SDKs themselves refuse later features, such as metadata on files.
pub const ENVD_VERSION: &str = "0.5.7";
const MIB: u64 = 1 << 20;

/// The domain under which the caller can reach sandboxes. It includes the port to which the caller sent this request.
pub struct SandboxDomain(String);

impl SandboxDomain {
    fn of(request: &HttpRequest) -> Result<Self> {
        let domain = &listener_data::<RoutingConfig>(request)?.domain;
        let authority = route::authority(request.head()).unwrap_or_default();
        match authority.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok()) {
            Some(port) => Ok(Self(format!("{domain}:{port}"))),
            None => Ok(Self(domain.clone())),
        }
    }
}

impl FromRequest for SandboxDomain {
    type Error = E2bError;
    type Future = Ready<Result<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(Self::of(request))
    }
}

/// Formats milliseconds since the Unix epoch as RFC 3339. Unlike `/v1`, E2B keeps the fraction of a second.
pub fn precise_timestamp(millis: i64) -> String {
    jiff::Timestamp::from_millisecond(millis).unwrap_or_default().to_string()
}

/// Returns a sandbox's state in E2B's terms. A sandbox counts as running during its term, even while it is suspended.
pub fn state_of(record: &SandboxRecord) -> &'static str {
    if record.spec.settings.term.is_some_and(|term| term.is_over()) { "paused" } else { "running" }
}

/// Describes a sandbox for a list, which leaves out its tokens.
pub fn describe_sandbox(record: &SandboxRecord, domain: &SandboxDomain) -> Value {
    let settings = &record.spec.settings;
    let egress = &settings.rules.egress;
    let term = settings.term.unwrap_or_default();
    let on_timeout = if term.at_end == AtEnd::Delete { "kill" } else { "pause" };
    json!({
        "sandboxID": record.id,
        "templateID": shown_template(&settings.template),
        "alias": shown_template(&settings.template),
        "clientID": record.owner,
        "envdVersion": ENVD_VERSION,
        "domain": domain.0,
        "state": state_of(record),
        "startedAt": precise_timestamp(record.created_at),
        "endAt": precise_timestamp(term.ends_at.unwrap_or(record.active_at)),
        "expiresAt": null,
        "pausedRetentionSeconds": null,
        "cpuCount": settings.limits.cpus.ceil() as u64,
        "memoryMB": settings.limits.memory_bytes / MIB,
        "diskSizeMB": settings.limits.disk_bytes / MIB,
        "metadata": metadata(record),
        "volumeMounts": [],
        "allowInternetAccess": !egress.allow.0.is_empty(),
        "network": {"allowOut": egress.allow, "denyOut": egress.deny, "allowPublicTraffic": settings.has_public_ports},
        "lifecycle": {"onTimeout": on_timeout, "autoResume": term.renews_on_use},
    })
}

/// Returns the sandbox's labels, and its last recovery if it has had one. E2B's SDKs show their callers no header, and
/// know no field for that.
fn metadata(record: &SandboxRecord) -> BTreeMap<String, String> {
    let mut metadata = record.spec.settings.labels.clone();
    if let Some(recovery) = &record.notices.last_recovery {
        metadata.insert("hearth.recovered".into(), recovery.went_back_to.clone());
        metadata.insert("hearth.recovered_at".into(), precise_timestamp(recovery.at));
        metadata.insert("hearth.restarted".into(), recovery.restarted.to_string());
    }
    metadata
}

/// Describes a sandbox together with the tokens that open its data plane.
pub fn describe_with_tokens(engine: &Engine, record: &SandboxRecord, domain: &SandboxDomain) -> Value {
    let mut described = describe_sandbox(record, domain);
    described["envdAccessToken"] = access_token(engine, &record.id).into();
    // Even a sandbox with public ports has this token, because the SDKs send no other with their calls on contexts.
    described["trafficAccessToken"] = traffic_token(engine, &record.id).into();
    described
}

pub fn describe_snapshot(snapshot: &SnapshotRecord) -> Value {
    json!({"snapshotID": snapshot.object.id, "names": snapshot.name.as_slice()})
}
