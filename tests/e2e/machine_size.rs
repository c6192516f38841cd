//! A sandbox sees a machine of its own size. Firecracker's guests have kernels of their own, so this is about gVisor.

use serde_json::json;

use crate::*;

const MIB: u64 = 1 << 20;
/// Prints the memory in bytes by `/proc/meminfo` and by `sysinfo`, and then three counts of the cores.
const MEASURE: &str = "echo $(($(awk '/MemTotal/ {print $2}' /proc/meminfo) * 1024)) \
                       $(($(getconf _PHYS_PAGES) * $(getconf PAGESIZE))) \
                       $(nproc) $(grep -c ^processor /proc/cpuinfo) $(ls -d /sys/devices/system/cpu/cpu[0-9]* | wc -l)";

/// What `MEASURE` prints. No sandbox sees more cores than the host has.
fn machine(memory_mib: u64, cores: u32) -> String {
    let bytes = memory_mib * MIB;
    let cores = cores.min(rustix::thread::sched_getaffinity(None).unwrap().count());
    format!("{bytes} {bytes} {cores} {cores} {cores}\n")
}

/// The deploy boots one sandbox and restores another, which leaves a spare for the request.
fn assert_a_function_sees_its_limits(mut server: Server) {
    let program = format!("{PROBE_BEFORE_START}\n{PROBE}");
    let settings = "isolation = 'request'\npool.warm = 0\nmemory = '256MiB'\ncpus = 0.5";
    let folder = server.folder("probe", &[("main.py", &program), ("measure", MEASURE), ("hearth.toml", settings)]);
    server.start().deploy_folder(&folder).success();
    hearth_harness::eventually(|| server.spares(), |spares| spares.len() == 1);
    assert_eq!(server.eval("[AT_BOOT, sh('sh measure')]"), json!([machine(256, 2), machine(256, 2)]));
}

const PROBE_BEFORE_START: &str = "import subprocess; AT_BOOT = subprocess.check_output(['sh', 'measure'], text=True)";

#[test]
fn a_function_sees_its_own_limits_as_it_boots_and_in_a_copy() {
    assert_a_function_sees_its_limits(unstarted());
}

#[test]
fn a_function_sees_its_own_limits_under_an_ordinary_user() {
    let mut server = unstarted();
    server.drop_privileges();
    assert_a_function_sees_its_limits(server);
}

#[test]
fn a_sandbox_sees_its_own_limits_and_not_those_of_its_base_snapshot_or_of_a_spare() {
    let server = started();
    for (memory_mib, cpus, cores) in [(128, 1, 2), (768, 1, 2), (128, 3, 3)] {
        let sandbox = server.create(json!({"memory": format!("{memory_mib}MiB"), "cpus": cpus}));
        assert_eq!(server.run(&sandbox, MEASURE), machine(memory_mib, cores));
        hearth_harness::eventually(|| server.spares(), |spares| !spares.is_empty());
    }
}

#[test]
fn nodes_heap_fits_a_small_sandbox() {
    let server = started();
    let sandbox = server.create(json!({"template": "node", "memory": "256MiB"}));
    let limit = server.run(&sandbox, "node -p 'v8.getHeapStatistics().heap_size_limit'");
    assert!((64 * MIB..=128 * MIB).contains(&limit.trim().parse().unwrap()), "{limit}");
}
