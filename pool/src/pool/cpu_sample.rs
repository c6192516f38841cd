//! This module samples the host's CPU for a pool that is deciding whether to grow.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::state::CpuSample;
use crate::sandbox::Sandbox;

/// How long a sample takes. The kernel counts idle time in steps of 10 ms.
pub(super) const SAMPLE_TIME: Duration = Duration::from_millis(200);

/// Measures what share of `cores` is free, and what share `sandboxes` use.
pub(super) async fn take(sandboxes: Vec<Arc<Sandbox>>, cores: usize) -> CpuSample {
    let meters: Vec<_> = sandboxes.into_iter().filter_map(|sandbox| sandbox.cpu_meter()).collect();
    let began = Instant::now();
    let idle_before = hearth_runtime::idle_cpu_time();
    let server_before = hearth_runtime::server_cpu_time();
    let used_before: Vec<_> = meters.iter().map(|meter| meter.used()).collect();

    sleep(SAMPLE_TIME).await;

    // A sandbox that has ended meanwhile reads as zero.
    let used = meters.iter().zip(used_before).map(|(meter, before)| meter.used().saturating_sub(before)).sum();
    let idle = hearth_runtime::idle_cpu_time().saturating_sub(idle_before);
    let share = |time: Duration| time.div_duration_f64(began.elapsed() * cores as u32).min(1.0);
    // In a container with a CPU quota, `cores` is that quota, and idle cores beyond it are of no use.
    let server = hearth_runtime::server_cpu_time().saturating_sub(server_before);
    CpuSample { free_share: share(idle).min(1.0 - share(used + server)), own_share: share(used) }
}
