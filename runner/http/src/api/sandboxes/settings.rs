//! Checks the settings with which a caller creates or changes a sandbox, and converts them for the engine.

use std::collections::BTreeMap;

use hearth_engine::error::{Code, Result};
use hearth_engine::sandboxes::{Change, NewSandbox};
use hearth_gateway::Credential;
use hearth_model::config::values::{Cpus, Env, Size};
use hearth_model::config::{Durable, ListsChange, RulesChange, TemplateRef, Timer};
use schemars::JsonSchema;
use serde::Deserialize;

const MAX_LABELS: usize = 64;
/// The limit on a label's name and value together.
const MAX_LABEL_BYTES: usize = 1024;
const MIN_MEMORY_BYTES: u64 = 64 << 20;
const MIN_DISK_BYTES: u64 = 1 << 20;

/// A sandbox's settings. Only the timers, `durable`, `labels`, `egress` and `credentials` can be changed later.
#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "SandboxSettings")]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The template to start from.
    template: Option<TemplateRef>,
    /// The id or name of a snapshot to start from, instead of a template.
    snapshot: Option<String>,
    /// Environment variables for the sandbox's commands.
    env: Option<Env>,
    memory: Option<Size<MIN_MEMORY_BYTES>>,
    cpus: Option<Cpus>,
    disk: Option<Size<MIN_DISK_BYTES>>,
    pause_after: Option<Timer>,
    suspend_after: Option<Timer>,
    delete_after: Option<Timer>,
    checkpoint_every: Option<Timer>,
    /// What is saved before a caller gets an answer. The default is `files`.
    durable: Option<Durable>,
    /// Up to 64 labels of 1 KiB each, by which the list of sandboxes can be filtered.
    labels: Option<BTreeMap<String, String>>,
    egress: Option<ListsChange>,
    credentials: Option<Vec<Credential>>,
}

impl Settings {
    /// Checks the settings, and returns the sandbox that they ask for.
    pub fn into_new_sandbox(self) -> Result<NewSandbox> {
        check_labels("labels", self.labels.as_ref())?;
        if self.snapshot.as_ref().is_some_and(|name| name.contains('\0')) {
            return Err(Code::Invalid.because("no `snapshot` has a NUL in its name"));
        }
        Ok(NewSandbox {
            template: self.template,
            snapshot: self.snapshot,
            env: self.env.unwrap_or_default().0,
            memory: self.memory.map(|size| size.0),
            cpus: self.cpus.map(|cpus| cpus.0),
            disk: self.disk.map(|size| size.0),
            timers: [self.pause_after, self.suspend_after, self.delete_after, self.checkpoint_every],
            durable: self.durable,
            labels: self.labels,
            rules: RulesChange {
                lists: self.egress.unwrap_or_default(),
                credentials: self.credentials,
                own_secrets: None,
            },
            ..NewSandbox::default()
        })
    }

    /// Checks the settings, and returns them as a change to an existing sandbox.
    pub fn into_change(self) -> Result<Change> {
        let wanted = self.into_new_sandbox()?;
        let changes_origin = wanted.template.is_some() || wanted.snapshot.is_some();
        let changes_limits = wanted.memory.is_some() || wanted.cpus.is_some() || wanted.disk.is_some();
        if changes_origin || changes_limits || !wanted.env.is_empty() {
            return Err(Code::Invalid.because(
                "only the timers, `durable`, `labels`, `egress` and `credentials` can be changed; \
                 for the rest, start a sandbox from a snapshot",
            ));
        }
        Ok(Change::Settings {
            timers: wanted.timers,
            durable: wanted.durable,
            labels: wanted.labels,
            rules: wanted.rules.into(),
        })
    }
}

/// Fails if there are too many labels, or if one is malformed. `field` is the labels' name in the caller's request.
pub fn check_labels(field: &str, labels: Option<&BTreeMap<String, String>>) -> Result<()> {
    let Some(labels) = labels else { return Ok(()) };
    if labels.len() <= MAX_LABELS && labels.iter().all(|(name, value)| is_valid_label(name, value)) {
        return Ok(());
    }
    Err(Code::Invalid.because(format!(
        "`{field}` has up to {MAX_LABELS} entries of up to {MAX_LABEL_BYTES} bytes, and no name is empty or holds `=`"
    )))
}

fn is_valid_label(name: &str, value: &str) -> bool {
    // A filter is written `NAME=VALUE`, so it could never match a name that holds `=`.
    !name.is_empty() && !name.contains('=') && name.len() + value.len() <= MAX_LABEL_BYTES
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn change(settings: Value) -> Result<Change> {
        Settings::deserialize(settings).unwrap().into_change()
    }

    #[test]
    fn labels_and_timers_can_be_changed() {
        assert!(change(json!({"labels": {"a": "b"}, "pause_after": "1m"})).is_ok());
    }

    #[test]
    fn the_origin_limits_and_environment_cannot_be_changed() {
        for settings in [json!({"template": "base"}), json!({"cpus": 2}), json!({"env": {"A": "b"}})] {
            assert!(change(settings.clone()).is_err(), "{settings}");
        }
    }

    #[test]
    fn a_labels_name_cannot_hold_an_equals_sign() {
        assert!(change(json!({"labels": {"a=b": "c"}})).is_err());
    }
}
