//! A sandbox sees a machine of its own size. Firecracker's guests have kernels of their own, so this is about gVisor.

use hearth_harness::eventually;
use serde_json::json;

use crate::*;

const MIB: u64 = 1 << 20;
/// Prints the memory in bytes by `/proc/meminfo` and by `sysinfo`, and then three counts of the cores.
const MEASURE: &str = "echo $(($(awk '/MemTotal/ {print $2}' /proc/meminfo) * 1024)) \
                       $(($(getconf _PHYS_PAGES) * $(getconf PAGESIZE))) \
                       $(nproc) $(grep -c ^processor /proc/cpuinfo) $(ls -d /sys/devices/system/cpu/cpu[0-9]* | wc -l)";
/// A first line for the probe, which measures the machine before the base snapshot is taken.
const MEASURE_AT_BOOT: &str = "import subprocess; AT_BOOT = subprocess.check_output(['sh', 'measure'], text=True)";

/// Returns what `MEASURE` prints on a machine of this size. No sandbox sees more cores than the host has.
fn machine(memory_mib: u64, cores: u32) -> String {
    let bytes = memory_mib * MIB;
    let cores = cores.min(rustix::thread::sched_getaffinity(None).unwrap().count());
    format!("{bytes} {bytes} {cores} {cores} {cores}\n")
}

fn assert_a_function_sees_its_limits(mut server: Server) {
    let program = format!("{MEASURE_AT_BOOT}\n{PROBE}");
    let settings = "isolation = 'request'\npool.warm = 0\nmemory = '256MiB'\ncpus = 0.5";
    let folder = server.folder("probe", &[("main.py", &program), ("measure", MEASURE), ("hearth.toml", settings)]);
    server.start().deploy_folder(&folder).success();

    // The deploy boots one sandbox and restores another, which leaves a spare for the request.
    eventually(|| server.spares(), |spares| spares.len() == 1);
    assert_eq!(server.eval("[AT_BOOT, sh('sh measure')]"), json!([machine(256, 2), machine(256, 2)]));
}

#[test]
fn a_function_sees_its_own_limits_from_its_boot_on() {
    assert_a_function_sees_its_limits(unstarted());
}

#[test]
fn a_function_sees_its_own_limits_under_an_ordinary_user() {
    let mut server = unstarted();
    server.drop_privileges();
    assert_a_function_sees_its_limits(server);
}

#[test]
fn a_sandbox_sees_its_own_limits_whichever_base_snapshot_or_spare_it_came_from() {
    let server = started();
    for (memory_mib, cpus, cores) in [(128, 1, 2), (768, 1, 2), (128, 3, 3)] {
        let sandbox = server.create_temporary(json!({"memory": format!("{memory_mib}MiB"), "cpus": cpus}));
        assert_eq!(server.run(&sandbox, MEASURE), machine(memory_mib, cores));
        // The next sandbox should start in the spare that this one has left.
        eventually(|| server.spares(), |spares| !spares.is_empty());
    }
}

#[test]
fn nodes_heap_fits_a_small_sandbox() {
    let server = started();
    let sandbox = server.create_temporary(json!({"template": "node", "memory": "256MiB"}));
    let limit = server.run(&sandbox, "node -p 'v8.getHeapStatistics().heap_size_limit'");
    assert!((64 * MIB..=128 * MIB).contains(&limit.trim().parse().unwrap()), "{limit}");
}
