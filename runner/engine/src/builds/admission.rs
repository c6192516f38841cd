//! Decides when a build may run, and how much memory it gets.

use std::sync::Arc;
use std::time::Duration;

use hearth_fair::{FairSemaphore, Permit};
use hearth_model::config::DEFAULT_LIMITS;
use hearth_pool::{MemoryLease, QuotaCharge};
use tokio::time::timeout;

use super::Builds;
use super::build_log::BuildLog;
use super::job::{Job, Product};
use crate::error::{Code, Result};

/// What a build normally gets. Installers and compilers often need more memory than the program that they build.
const USUAL_MEMORY: u64 = 2 << 30;
/// The least memory with which a sandbox starts.
const MIN_MEMORY: u64 = 64 << 20;
const QUEUE_TIMEOUT: Duration = Duration::from_secs(3600);
/// Builds of built-in templates count against this name, which no org can have. Any org may need such a template, so
/// its build must not depend on another org's share.
const BUILTIN_ACCOUNT: &str = "_builtin";

/// A build's slot and its memory. Both are given back when this is dropped.
pub(super) struct Admission {
    /// The memory limit for the build's sandbox.
    pub memory_bytes: u64,
    pub memory: Arc<MemoryLease>,
    _slot: Permit,
}

impl Builds {
    /// Waits until the job may run. This is cancel safe.
    pub(super) async fn admit(&self, job: &Job, build_log: &BuildLog) -> Result<Admission> {
        let account = if let Product::Builtin = job.product { BUILTIN_ACCOUNT } else { &job.org };
        let slot = wait_for_slot(&self.build_slots, account, build_log).await?;
        let quota = self.services.orgs.quotas(account).memory;
        let memory_bytes = memory_limit(job.product, quota, self.services.memory_limit());
        let charge = QuotaCharge { org: account.into(), memory: memory_bytes };
        let memory = self.services.reserve_memory(charge, None).await;
        let memory = memory.map_err(|error| error.context("the build cannot start"))?;
        Ok(Admission { memory_bytes, memory, _slot: slot })
    }
}

/// Takes one of `slots`, and says so in the build's log if that means waiting.
pub(crate) async fn wait_for_slot(slots: &FairSemaphore, org: &str, build_log: &BuildLog) -> Result<Permit> {
    if let Some(permit) = slots.try_acquire(org) {
        return Ok(permit);
    }
    build_log.say("waiting for other builds").await;
    timeout(QUEUE_TIMEOUT, slots.acquire(org))
        .await
        .map_err(|_| Code::Overloaded.because("other builds have taken an hour; try again"))
}

/// Returns the memory limit for a build. `quota` is the org's `memory` quota, and `budget` is the host's
/// `limits.memory`.
fn memory_limit(product: Product, quota: Option<u64>, budget: u64) -> u64 {
    let quota = quota.unwrap_or(u64::MAX);
    let needed = match product {
        Product::Function { memory_bytes } => memory_bytes,
        Product::Template => quota.clamp(MIN_MEMORY, DEFAULT_LIMITS.memory_bytes),
        Product::Builtin => return USUAL_MEMORY,
    };
    // Half of the quota is left for the org's functions, which go on serving meanwhile.
    USUAL_MEMORY.min(quota / 2).max(needed).min(budget)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const SMALL_FUNCTION: Product = Product::Function { memory_bytes: 128 * MIB };

    #[test]
    fn a_build_has_2_gib_unless_its_function_has_more() {
        assert_eq!(memory_limit(SMALL_FUNCTION, None, u64::MAX), 2048 * MIB);
        assert_eq!(memory_limit(Product::Function { memory_bytes: 3000 * MIB }, None, u64::MAX), 3000 * MIB);
    }

    #[test]
    fn a_build_leaves_half_of_a_quota_to_the_orgs_functions() {
        assert_eq!(memory_limit(SMALL_FUNCTION, Some(1024 * MIB), u64::MAX), 512 * MIB);
    }

    #[test]
    fn a_templates_build_fits_a_small_quota() {
        assert_eq!(memory_limit(Product::Template, Some(256 * MIB), u64::MAX), 256 * MIB);
    }

    #[test]
    fn a_build_never_has_more_than_the_hosts_budget() {
        assert_eq!(memory_limit(Product::Function { memory_bytes: 1 << 40 }, None, 4096 * MIB), 4096 * MIB);
    }
}
