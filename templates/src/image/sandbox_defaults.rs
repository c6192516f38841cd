//! What a template gives only to the sandboxes that belong to no function. These types are stored as JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::manifest::is_default;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SandboxDefaults {
    pub memory_bytes: Option<u64>,
    /// Thousandths of a CPU.
    pub millicpus: Option<u32>,
    pub disk_bytes: Option<u64>,
    /// How many unused sandboxes each host keeps ready, from its start on.
    pub warm: Option<usize>,
    /// Whether the account `user` has `sudo`.
    pub sudo: Option<bool>,
    pub start: Option<Start>,
    /// Variables that the start command and the steps of E2B's builds get, and other commands do not.
    #[serde(skip_serializing_if = "is_default")]
    pub build_env: BTreeMap<String, String>,
}

/// A command that is running, or has run, in every sandbox by the time that its creator gets it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Start {
    pub command: Vec<String>,
    /// A command that exits with 0 once the sandbox is ready. It may be empty.
    pub ready: Vec<String>,
    /// The user of both commands, if that is not the template's.
    pub user: Option<String>,
    /// Whether sandboxes are copies of one in which the command is running. With `None` they are, unless the
    /// command has drawn random values, which copies would share.
    pub is_in_snapshot: Option<bool>,
}

impl SandboxDefaults {
    /// Returns these defaults, with the `inherited` ones wherever they have none. A warm pool is not inherited.
    pub fn on_top_of(self, inherited: &Self) -> Self {
        Self {
            memory_bytes: self.memory_bytes.or(inherited.memory_bytes),
            millicpus: self.millicpus.or(inherited.millicpus),
            disk_bytes: self.disk_bytes.or(inherited.disk_bytes),
            warm: self.warm,
            sudo: self.sudo.or(inherited.sudo),
            start: self.start.or_else(|| inherited.start.clone()),
            build_env: inherited.build_env.clone().into_iter().chain(self.build_env).collect(),
        }
    }
}
