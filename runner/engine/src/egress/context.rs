//! Records what a group of sandboxes was launched for, which decides the egress rules and secrets that they get.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hearth_gateway::{Rules, Secret};
use hearth_model::FunctionKey;
use hearth_model::config::{Permissions, Settings};

use super::state::Egress;
use crate::telemetry::FunctionTelemetry;

/// The credentials for package indexes that the gateway adds for a build.
#[derive(Clone, Default)]
pub struct Tokens {
    pub rules: Rules,
    /// The secrets by the names that `rules` use.
    pub secrets: HashMap<String, Arc<Secret>>,
}

/// What all sandboxes of one version, of one org's template or of one build have in common.
pub struct EgressContext {
    pub(super) egress: Arc<Egress>,
    pub(super) org: String,
    pub(super) purpose: Purpose,
}

/// What the sandboxes of an [`EgressContext`] run.
pub(super) enum Purpose {
    Version(VersionEgress),
    /// A bare template, as in a sandbox that was created through the API. Only the org's rules apply to it.
    Template,
    /// A build, which can use no secrets but these.
    Build {
        rules: Arc<Rules>,
        secrets: HashMap<String, Arc<Secret>>,
    },
}

/// What a function's sandboxes may reach: outside Hearth, and at `hearth.internal`.
#[derive(Clone)]
pub(super) struct FunctionAccess {
    pub rules: Arc<Rules>,
    pub permissions: Arc<Permissions>,
}

/// The egress rules of one version of a function, and where its decisions are logged.
pub(super) struct VersionEgress {
    pub function: FunctionKey,
    pub number: i64,
    pub access: FunctionAccess,
    pub telemetry: Arc<FunctionTelemetry>,
    /// Whether this version has ever been the current one. Until then, a deploy is still trying it out.
    pub has_been_current: AtomicBool,
}

impl EgressContext {
    pub fn for_template(egress: Arc<Egress>, org: &str) -> Arc<Self> {
        Arc::new(Self { egress, org: org.into(), purpose: Purpose::Template })
    }

    pub fn for_build(egress: Arc<Egress>, org: &str, tokens: Tokens) -> Arc<Self> {
        let purpose = Purpose::Build { rules: Arc::new(tokens.rules), secrets: tokens.secrets };
        Arc::new(Self { egress, org: org.into(), purpose })
    }

    pub fn for_version(
        egress: Arc<Egress>,
        function: &FunctionKey,
        number: i64,
        settings: &Settings,
        telemetry: Arc<FunctionTelemetry>,
    ) -> Arc<Self> {
        let version = VersionEgress {
            function: function.clone(),
            number,
            access: FunctionAccess {
                rules: Arc::new(settings.rules.clone()),
                permissions: Arc::new(settings.permissions.clone()),
            },
            telemetry,
            has_been_current: false.into(),
        };
        Arc::new(Self { egress, org: function.org.clone(), purpose: Purpose::Version(version) })
    }

    /// Applies this version's rules to all of the function's sandboxes, including those that run an older version.
    pub fn make_current(&self) {
        if let Purpose::Version(version) = &self.purpose {
            self.egress.set_function_access(&version.function, version.access.clone());
            version.has_been_current.store(true, Ordering::Release);
        }
    }
}
