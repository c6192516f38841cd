//! What the gateway is told of a sandbox.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use futures_util::FutureExt;
use hearth_gateway::{Decision, Destination, EndSpan, Outcome, Policy, Rules, Secret, Tenant};
use hearth_link::message::Outbound;
use hearth_model::{DEFAULT_ORG, FunctionKey};
use hearth_pool::{ConnectionHandler, Roots};
use hyper::Request;
use hyper::body::Incoming;

use super::{Egress, Own};
use crate::telemetry::logs::Stream;
use crate::telemetry::{FunctionTelemetry, traces};

/// The credentials for package indexes that the gateway adds for a build.
#[derive(Clone, Default)]
pub struct Tokens {
    pub rules: Rules,
    /// By the names that the rules use.
    pub secrets: HashMap<String, Arc<Secret>>,
}

/// For all sandboxes of one version, of one org's template, or of one build.
pub struct EgressContext {
    egress: Arc<Egress>,
    org: String,
    version: Option<OfVersion>,
    /// For a build: its rules, and the only secrets that it has.
    build: Option<(Arc<Rules>, Tokens)>,
}

struct OfVersion {
    function: FunctionKey,
    number: i64,
    rules: Arc<Rules>,
    telemetry: Arc<FunctionTelemetry>,
    /// Until it has served, its pooled sandboxes are on trial, under its own rules and not the current version's.
    has_served: AtomicBool,
}

impl EgressContext {
    pub fn of_template(egress: Arc<Egress>, org: &str) -> Arc<Self> {
        Arc::new(Self { egress, org: org.into(), version: None, build: None })
    }

    pub fn of_build(egress: Arc<Egress>, org: &str, tokens: Tokens) -> Arc<Self> {
        Arc::new(Self { egress, org: org.into(), version: None, build: Some((Arc::new(tokens.rules.clone()), tokens)) })
    }

    pub fn of_version(
        egress: Arc<Egress>,
        function: &FunctionKey,
        number: i64,
        rules: &Rules,
        telemetry: Arc<FunctionTelemetry>,
    ) -> Arc<Self> {
        let version = OfVersion {
            function: function.clone(),
            number,
            rules: Arc::new(rules.clone()),
            telemetry,
            has_served: false.into(),
        };
        Arc::new(Self { egress, org: function.org.clone(), version: Some(version), build: None })
    }

    /// From now on, all of the function's sandboxes follow this version's rules.
    pub fn make_current(&self) {
        if let Some(version) = &self.version {
            self.egress.set_function(&version.function, version.rules.clone());
            version.has_served.store(true, Ordering::Release);
        }
    }
}

impl hearth_pool::Egress for EgressContext {
    fn roots(&self) -> &Roots {
        &self.egress.roots
    }

    fn connection_handler(self: Arc<Self>, sandbox: &str) -> ConnectionHandler {
        let gate = self.egress.gateway.for_sandbox(Bearer {
            pass: self.clone(),
            sandbox: sandbox.into(),
            own: self.egress.kept.read().get(sandbox).cloned(),
        });
        Box::new(move |outbound, stream| match outbound {
            Outbound::Proxy => gate.clone().serve_proxy(stream).boxed(),
            Outbound::Direct { host, port } => gate.clone().serve_direct(host, port, stream).boxed(),
        })
    }
}

struct Bearer {
    pass: Arc<EgressContext>,
    sandbox: String,
    /// For a connection that outlasts its sandbox by a moment.
    own: Option<Own>,
}

impl Bearer {
    fn own(&self) -> Option<Own> {
        self.pass.egress.kept.read().get(&self.sandbox).or(self.own.as_ref()).cloned()
    }
}

#[async_trait]
impl Tenant for Bearer {
    fn org(&self) -> &str {
        &self.pass.org
    }

    fn policy(&self) -> Policy {
        let EgressContext { egress, org, version, build } = &*self.pass;
        let own = self.own();
        let function = version.as_ref().map(|version| {
            let follows = own.is_some() || version.has_served.load(Ordering::Acquire);
            let current = egress.functions.read().get(&version.function).filter(|_| follows).cloned();
            current.unwrap_or_else(|| version.rules.clone())
        });
        let is_fenced = own.as_ref().is_some_and(|own| own.is_barred || !egress.host_lease.holds());
        let deny_all_reason = is_fenced.then_some("this host has lost its lease on the sandbox; try again");
        let (sandbox, session) = own.map_or((None, None), |own| (Some(own.rules), own.session));
        let sandbox = sandbox.or(build.as_ref().map(|(rules, _)| rules.clone()));
        // Package mirrors often have private addresses, and the default org is the operator's own.
        let reaches_private = build.is_some() && org == DEFAULT_ORG;
        Policy { org: Some(egress.orgs.rules(org)), function, sandbox, session, reaches_private, deny_all_reason }
    }

    async fn secret(&self, name: &str) -> Result<Arc<Secret>, String> {
        match &self.pass.build {
            Some((_, tokens)) => tokens.secrets.get(name).cloned().ok_or_else(|| "a build has no secrets".into()),
            None if let Some(sealed) = self.own().and_then(|own| own.secrets.get(name).cloned()) => {
                self.pass.egress.secrets.unseal_own(&self.pass.org, name, &sealed)
            }
            None => self.pass.egress.secrets.get(&self.pass.org, name).await,
        }
    }

    fn trace(&self, destination: &Destination, request: &mut Request<Incoming>) -> EndSpan {
        let span = traces::egress_span(&self.pass.org, &self.sandbox, destination, request);
        traces::inject(&span, request.headers_mut());
        Box::new(move |status| match status {
            Some(status) => traces::record_status(&span, status),
            None => traces::record_failure(&span, "upstream_failed"),
        })
    }

    fn record(&self, decision: Decision) {
        let EgressContext { egress, org, version, .. } = &*self.pass;
        let function = version.as_ref().map_or("", |version| &version.function.name);
        egress.decisions.with_label_values(&[org, function, decision.outcome.name()]).inc();
        let Some(OfVersion { number, telemetry, .. }) = version else {
            return egress.orgs_log(org).write_decision(0, &self.sandbox, decision);
        };
        // This is where its owner looks when a request has failed.
        if !matches!(decision.outcome, Outcome::Allowed | Outcome::Injected) && telemetry.may_warn() {
            let news = format!("{}: {}\n", decision.outcome.name(), decision.rule);
            telemetry.log.write(*number, &self.sandbox, Stream::Hearth, &[news.as_bytes()]);
        }
        telemetry.egress_log.write_decision(*number, &self.sandbox, decision);
    }
}
