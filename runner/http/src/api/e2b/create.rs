//! Serves the control plane's routes that create sandboxes: from a template or a snapshot, or as forks of another.

use std::collections::BTreeMap;

use actix_web::{HttpRequest, HttpResponse};
use hearth_db::SnapshotKind;
use hearth_engine::Engine;
use hearth_engine::builds::BuildLog;
use hearth_engine::error::Code;
use hearth_engine::sandboxes::{Fork, NewSandbox};
use hearth_model::config::values::{Count, Cpus, Env};
use hearth_model::config::{AtEnd, TemplateRef, Term};
use serde::Deserialize;
use serde_json::{Value, json};

use super::describe::{SandboxDomain, describe_with_tokens};
use super::error::{Result, refuse_option};
use super::extract::{KeyHolder, OwnedSandbox};
use super::lifecycle::{TimeoutSeconds, term_millis};
use super::network::Network;
use super::templates::parse_template;
use crate::api::input::JsonBody;
use crate::api::sandboxes::check_labels;
use crate::audit::Audit;

const DEFAULT_TEMPLATE: &str = "base";
/// The user of E2B's own templates, whose home is `/home/user`. Code that was written for E2B expects this user.
const DEFAULT_USER: &str = "user";
const MIB: u64 = 1 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

/// The body of a request that creates a sandbox.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct CreateOptions {
    /// The name of a template, or the id or name of a snapshot.
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<TimeoutSeconds>,
    cpu_count: Option<Cpus>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<Count<64, { 1 << 20 }>>,
    /// Whether the sandbox is paused at its timeout, instead of being deleted.
    auto_pause: Option<bool>,
    /// Whether that pause saves the sandbox's memory as well as its files.
    auto_pause_memory: Option<bool>,
    /// Whether a request to the data plane resumes the sandbox while it is paused.
    auto_resume: Option<AutoResume>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<Env>,
    // Hearth cannot honour the remaining options. They are parsed so that the error can name them.
    secure: Option<bool>,
    paused_retention_seconds: Option<Value>,
    mcp: Option<Value>,
    iam: Option<Value>,
    volume_mounts: Option<Vec<Value>>,
}

impl CreateOptions {
    fn check(&self) -> Result<()> {
        refuse_option("secure: false", self.secure == Some(false))?;
        refuse_option("pausedRetentionSeconds", self.paused_retention_seconds.is_some())?;
        refuse_option("mcp", self.mcp.is_some())?;
        refuse_option("iam", self.iam.is_some())?;
        refuse_option("volumeMounts", self.volume_mounts.as_ref().is_some_and(|mounts| !mounts.is_empty()))?;
        Ok(check_labels("metadata", self.metadata.as_ref())?)
    }

    fn at_end_of_term(&self) -> AtEnd {
        if self.auto_pause != Some(true) {
            AtEnd::Delete
        } else if self.auto_pause_memory == Some(false) {
            AtEnd::KeepFiles
        } else {
            AtEnd::Suspend
        }
    }

    /// Returns the sandbox that these options ask for, which starts from `image`.
    fn into_new_sandbox(self, image: Image, engine: &Engine, org: &str) -> Result<NewSandbox> {
        let at_end = self.at_end_of_term();
        let renews_on_use = self.auto_resume.is_some_and(|auto_resume| auto_resume.enabled);
        let mut network = self.network.unwrap_or_default();
        if self.allow_internet_access == Some(false) {
            network.allow_internet_access = Some(false);
        }

        let mut new_sandbox = NewSandbox {
            env: self.env_vars.unwrap_or_default().0,
            memory: self.memory_mb.map(|count| count.0 as u64 * MIB),
            cpus: self.cpu_count.map(|cpus| cpus.0),
            labels: self.metadata,
            has_public_ports: network.allow_public_traffic.unwrap_or(true),
            rules: network.into_rules(engine, org)?,
            term: Some(Term::new(term_millis(self.timeout), at_end, renews_on_use)),
            default_user: Some(DEFAULT_USER),
            ..NewSandbox::default()
        };
        match image {
            Image::Template(template) => new_sandbox.template = Some(template),
            Image::Snapshot(name) => new_sandbox.snapshot = Some(name),
        }
        Ok(new_sandbox)
    }
}

/// What a `templateID` names. E2B does not tell templates and snapshots apart.
enum Image {
    Template(TemplateRef),
    Snapshot(String),
}

/// Looks up a `templateID`. If a template and a snapshot have the same name, the template wins.
async fn find_image(engine: &Engine, org: &str, name: &str) -> Result<Image> {
    let template = parse_template(name);
    let is_snapshot = !name.contains('\0') && engine.sandboxes.snapshot(org, name).await.is_ok();
    if !is_snapshot {
        let template = template.map_err(|error| error.context("`templateID`"))?;
        return Ok(Image::Template(template));
    }

    if let Ok(template) = template
        && engine.builds.find(org, &template, &BuildLog::default()).await.is_ok()
    {
        return Ok(Image::Template(template));
    }
    Ok(Image::Snapshot(name.into()))
}

pub async fn create(
    KeyHolder { engine, org }: KeyHolder,
    domain: SandboxDomain,
    request: HttpRequest,
    body: JsonBody<CreateOptions>,
) -> Result<HttpResponse> {
    let options = body.read().await?;
    options.check()?;
    let name = options.template.clone().unwrap_or_else(|| DEFAULT_TEMPLATE.into());
    let image = find_image(&engine, &org, &name).await?;
    let new_sandbox = options.into_new_sandbox(image, &engine, &org)?;

    let create = async {
        if let Some(template) = &new_sandbox.template {
            engine.sandboxes.await_template(&org, template).await?;
        }
        let sandboxes = engine.sandboxes.clone();
        let idempotency_key = request.headers().get("idempotency-key").cloned();
        let start = async move {
            match idempotency_key {
                Some(key) => sandboxes.create_once(&org, key.as_bytes(), new_sandbox).await,
                None => sandboxes.create(&org, new_sandbox).await,
            }
        };
        Audit::of(&request).record_creation(start).await
    };
    match create.await {
        Ok(sandbox) => {
            engine.sandboxes.log_event(&sandbox, &format!("created from {name}"));
            Ok(HttpResponse::Created().json(describe_with_tokens(&engine, &sandbox.record(), &domain)))
        }
        // The engine's advice is about `hearth.toml`, which a user of E2B's SDKs does not have.
        Err(error) if error.code() == Code::UnknownTemplate => {
            let advice = "`hearth template list` shows the templates, and `Template.build` makes one";
            Err(Code::NotFound.because(format!("there is no template or snapshot {name:?}; {advice}")).into())
        }
        Err(error) => Err(error.into()),
    }
}

/// The body of a request that forks a sandbox.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ForkRequest {
    count: Option<Count<1, 100>>,
    timeout: Option<TimeoutSeconds>,
}

/// Creates copies of a sandbox. Each copy gets a term of its own, which ends in the same way as the parent's.
pub async fn fork(
    OwnedSandbox { engine, sandbox, term }: OwnedSandbox,
    domain: SandboxDomain,
    audit: Audit,
    body: JsonBody<ForkRequest>,
) -> Result<HttpResponse> {
    let ForkRequest { count, timeout } = body.read().await?;
    let fork = Fork {
        kind: SnapshotKind::Full,
        count: count.map_or(1, |count| count.0),
        session: None,
        term: Some(Term::new(term_millis(timeout), term.at_end, term.renews_on_use)),
    };
    let children = engine.sandboxes.fork(sandbox, fork).await?;

    let mut results = Vec::new();
    for child in children {
        audit.add_created(&child.id);
        results.push(json!({"sandbox": describe_with_tokens(&engine, &child.record(), &domain)}));
    }
    Ok(HttpResponse::Created().json(results))
}
