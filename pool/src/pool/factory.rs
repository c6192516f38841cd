//! This module defines where a pool gets its sandboxes. The runner implements the trait for each version of a function,
//! and for each template.

use std::sync::Arc;

use async_trait::async_trait;

use super::config::PoolConfig;
use super::state::Cut;
use crate::budget::QuotaCharge;
use crate::sandbox::{EndReason, Sandbox};
use crate::startup::StartError;

/// How a factory started a sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// The sandbox is a copy of a base snapshot.
    Restore,
    /// The sandbox was booted from its layers.
    Boot,
}

/// A maker of identical sandboxes.
#[async_trait]
pub trait SandboxFactory: Send + Sync + 'static {
    fn pool_config(&self) -> PoolConfig;

    /// Returns what each sandbox counts against its org's quota.
    fn quota_charge(&self) -> QuotaCharge;

    /// Starts a sandbox that is ready for requests. A failure must leave no sandbox behind.
    async fn start(self: Arc<Self>) -> Result<(Sandbox, Origin), StartError>;

    /// Reports that the sandbox with this id has ended without being told to.
    fn on_exit(&self, sandbox: &str, reason: &EndReason);

    /// Reports that the sandbox with this id was stopped although it may still have had work to do.
    fn on_cut(&self, _sandbox: &str, _cut: Cut) {}
}
