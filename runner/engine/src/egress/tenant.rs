//! Answers the gateway's questions about one sandbox: its rules, its secrets, and where to record each decision.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hearth_gateway::{
    Credential, Decision, Destination, EndSpan, Limit, Outcome, Policy, SandboxGateway, Secret, Tenant, Token,
};
use hearth_link::message::Outbound;
use hearth_model::DEFAULT_ORG;
use hearth_pool::{Connections, OutboundActivity, Roots};
use hyper::body::Incoming;
use hyper::header::HeaderValue;
use hyper::{HeaderMap, Request};

use super::context::{EgressContext, FunctionAccess, Purpose, VersionEgress};
use super::limits::Spender;
use super::state::{Egress, KeptSandboxEgress};
use crate::calls::{CALLER_HEADER, SandboxCaller};
use crate::minting::TokenRequest;
use crate::telemetry::logs::{NO_VERSION, Stream};
use crate::telemetry::traces;

/// The egress log has this in place of a sandbox's id for a callback.
const CALLBACK_SENDER: &str = "callback";
/// It has this for a request to a token service.
const TOKEN_SENDER: &str = "token";

impl Egress {
    /// Returns a gateway for one callback.
    pub(crate) fn for_callbacks(self: &Arc<Self>, org: &str) -> Arc<SandboxGateway> {
        self.for_server(org, CALLBACK_SENDER)
    }

    /// Returns a gateway for the server's own requests. It has the rights of a sandbox of the org that has no rules of
    /// its own. `sender` stands for it in the egress log.
    fn for_server(self: &Arc<Self>, org: &str, sender: &str) -> Arc<SandboxGateway> {
        let context = EgressContext::for_template(self.clone(), org);
        self.gateway.for_sandbox(SandboxTenant { context, sandbox: sender.into(), initial_settings: None })
    }
}

impl hearth_pool::Egress for EgressContext {
    fn roots(&self) -> &Roots {
        &self.egress.roots
    }

    fn connections_of(self: Arc<Self>, sandbox: &str) -> Box<dyn Connections> {
        let tenant = SandboxTenant {
            context: self.clone(),
            sandbox: sandbox.into(),
            initial_settings: self.egress.kept_sandbox(sandbox),
        };
        Box::new(GatewayConnections(self.egress.gateway.for_sandbox(tenant)))
    }
}

/// Hands one sandbox's connections to the gateway.
struct GatewayConnections(Arc<SandboxGateway>);

impl Connections for GatewayConnections {
    fn serve(&self, outbound: Outbound, stream: hearth_link::Stream) -> BoxFuture<'static, ()> {
        let gateway = self.0.clone();
        match outbound {
            Outbound::Proxy => gateway.serve_proxy(stream).boxed(),
            Outbound::Direct { host, port } => gateway.serve_direct(host, port, stream).boxed(),
        }
    }

    fn activity(&self) -> OutboundActivity {
        let activity = &self.0.activity;
        OutboundActivity { has_request_in_flight: activity.has_request_in_flight(), progress: activity.progress() }
    }
}

/// One sandbox, as the gateway sees it.
struct SandboxTenant {
    context: Arc<EgressContext>,
    /// The sandbox's id.
    sandbox: String,
    /// A kept sandbox's settings when this tenant was created. A connection can outlast its sandbox by a moment, and
    /// without these it would then be free of the sandbox's rules.
    initial_settings: Option<KeptSandboxEgress>,
}

impl SandboxTenant {
    /// Returns the sandbox's own settings, or `None` if it is not a kept sandbox.
    fn kept_settings(&self) -> Option<KeptSandboxEgress> {
        self.context.egress.kept_sandbox(&self.sandbox).or_else(|| self.initial_settings.clone())
    }

    /// Returns the function's rules and permissions for this sandbox. These are the current version's, whatever version
    /// the sandbox runs. The exception is a pooled sandbox of a version that a deploy is still trying out, which gets
    /// its own.
    fn function_access(&self, version: &VersionEgress, kept: Option<&KeptSandboxEgress>) -> FunctionAccess {
        let follows_current = kept.is_some() || version.has_been_current.load(Ordering::Acquire);
        if follows_current && let Some(access) = self.context.egress.function_access(&version.function) {
            return access;
        }
        version.access.clone()
    }

    fn token_request<'a>(
        &'a self,
        credential: &'a Credential,
        kept: Option<&'a KeptSandboxEgress>,
    ) -> TokenRequest<'a> {
        TokenRequest {
            org: &self.context.org,
            credential,
            session: kept.and_then(|kept| kept.first_session.as_deref()),
            repository: kept.and_then(|kept| kept.repository),
        }
    }
}

#[async_trait]
impl Tenant for SandboxTenant {
    fn org(&self) -> &str {
        &self.context.org
    }

    fn policy(&self) -> Policy {
        let EgressContext { egress, org, purpose } = &*self.context;
        let kept = self.kept_settings();
        let mut policy = Policy {
            org: Some(egress.orgs.rules(org)),
            function: None,
            sandbox: None,
            session: None,
            reaches_private: false,
            deny_all_reason: None,
        };

        match purpose {
            Purpose::Version(version) => policy.function = Some(self.function_access(version, kept.as_ref()).rules),
            Purpose::Template => {}
            Purpose::Build { rules, .. } => {
                policy.sandbox = Some(rules.clone());
                // Package mirrors often have private addresses, and the default org is the operator's own.
                policy.reaches_private = org == DEFAULT_ORG;
            }
        }

        if let Some(kept) = kept {
            policy.sandbox = Some(kept.rules);
            policy.session = kept.first_session;
            // Another host may be running this sandbox by now, so this copy must not act on the outside world.
            if kept.is_blocked || !egress.host_lease.is_held() {
                policy.deny_all_reason = Some("this host has lost its lease on the sandbox; try again");
            }
        }
        policy
    }

    async fn secret(&self, name: &str) -> Result<Arc<Secret>, String> {
        let EgressContext { egress, org, purpose } = &*self.context;
        if let Purpose::Build { secrets, .. } = purpose {
            return secrets.get(name).cloned().ok_or_else(|| "a build has no secrets".into());
        }
        if let Some(kept) = self.kept_settings()
            && let Some(sealed) = kept.sealed_secrets.get(name)
        {
            return egress.secrets.unseal_sandbox_secret(org, name, sealed);
        }
        egress.secrets.for_sandbox(org, name).await
    }

    async fn token(
        &self,
        credential: &Credential,
        destination: &Destination,
        rejected: Option<&Arc<Token>>,
    ) -> Result<Arc<Token>, String> {
        let EgressContext { egress, org, .. } = &*self.context;
        let kept = self.kept_settings();
        let request = self.token_request(credential, kept.as_ref());
        egress.minter.token(request, destination, rejected, || egress.for_server(org, TOKEN_SENDER)).await
    }

    async fn last_token(&self, credential: &Credential) -> Option<Arc<Token>> {
        let kept = self.kept_settings();
        self.context.egress.minter.last_token(self.token_request(credential, kept.as_ref())).await
    }

    fn count_use(&self, credential: &Credential, limit: Limit) -> Result<(), Duration> {
        let EgressContext { egress, org, purpose } = &*self.context;
        let spender = match purpose {
            Purpose::Version(version) if self.kept_settings().is_none() => Spender::Pool(version.function.name.clone()),
            _ => Spender::KeptSandbox(self.sandbox.clone()),
        };
        egress.limit_counts.count(org, spender, credential.rule_id(), limit)
    }

    fn identify(&self, headers: &mut HeaderMap) -> Result<(), String> {
        let Purpose::Version(version) = &self.context.purpose else {
            return Err("only a function has `[permissions]`, so only its sandboxes may call hearth.internal".into());
        };
        let kept = self.kept_settings();
        let permissions = Arc::unwrap_or_clone(self.function_access(version, kept.as_ref()).permissions);
        let session = kept.and_then(|kept| kept.session);
        let function = version.function.name.clone();
        let chain =
            self.context.egress.open_calls.continue_chain(&self.sandbox, &function, session.as_deref(), headers);

        let caller = SandboxCaller { org: self.context.org.clone(), function, session, permissions, chain };
        let value = HeaderValue::try_from(serde_json::json!(caller).to_string()).map_err(|error| error.to_string())?;
        headers.insert(CALLER_HEADER, value);
        Ok(())
    }

    fn trace(&self, destination: &Destination, request: &mut Request<Incoming>) -> EndSpan {
        let span = traces::egress_span(&self.context.org, &self.sandbox, destination, request);
        traces::inject(&span, request.headers_mut());
        Box::new(move |status| match status {
            Some(status) => traces::record_status(&span, status),
            None => traces::record_failure(&span, "upstream_failed"),
        })
    }

    fn record(&self, decision: Decision) {
        let EgressContext { egress, org, purpose } = &*self.context;
        let outcome = decision.outcome.name();
        let Purpose::Version(VersionEgress { function, number, telemetry, .. }) = purpose else {
            let no_function = "";
            egress.decision_counts.with_label_values(&[org, no_function, outcome]).inc();
            egress.org_log(org).write_decision(NO_VERSION, &self.sandbox, decision);
            return;
        };
        egress.decision_counts.with_label_values(&[org, &function.name, outcome]).inc();

        // A failure also goes to the function's main log, because that is where its owner looks first.
        let has_failed = !matches!(decision.outcome, Outcome::Allowed | Outcome::Injected);
        if has_failed && telemetry.may_warn() {
            let line = format!("{outcome}: {}\n", decision.rule);
            telemetry.log.write(*number, &self.sandbox, Stream::Hearth, &[line.as_bytes()]);
        }
        telemetry.egress_log.write_decision(*number, &self.sandbox, decision);
    }
}
