//! Answers the gateway's questions about one sandbox: its rules, its secrets, and where to record each decision.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hearth_gateway::{Decision, Destination, EndSpan, Outcome, Policy, Rules, SandboxGateway, Secret, Tenant};
use hearth_link::message::Outbound;
use hearth_model::DEFAULT_ORG;
use hearth_pool::{Connections, OutboundActivity, Roots};
use hyper::Request;
use hyper::body::Incoming;

use super::context::{EgressContext, Purpose, VersionEgress};
use super::state::KeptSandboxEgress;
use crate::telemetry::logs::{NO_VERSION, Stream};
use crate::telemetry::traces;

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

    /// Returns the function's rules for this sandbox. These are the current version's, whatever version the sandbox
    /// runs. The exception is a pooled sandbox of a version that a deploy is still trying out, which gets its own.
    fn function_rules(&self, version: &VersionEgress, kept: Option<&KeptSandboxEgress>) -> Arc<Rules> {
        let follows_current = kept.is_some() || version.has_been_current.load(Ordering::Acquire);
        if follows_current && let Some(rules) = self.context.egress.function_rules(&version.function) {
            return rules;
        }
        version.rules.clone()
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
            Purpose::Version(version) => policy.function = Some(self.function_rules(version, kept.as_ref())),
            Purpose::Template => {}
            Purpose::Build { rules, .. } => {
                policy.sandbox = Some(rules.clone());
                // Package mirrors often have private addresses, and the default org is the operator's own.
                policy.reaches_private = org == DEFAULT_ORG;
            }
        }

        if let Some(kept) = kept {
            policy.sandbox = Some(kept.rules);
            policy.session = kept.session;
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
