//! Describes the host's CPU, as far as an image depends on it. The results are stored in fingerprints.

use std::path::Path;

/// Returns the names of the CPU's features, sorted.
pub fn features() -> Vec<String> {
    // The field is called `flags` on x86-64 and `Features` on ARM64.
    let mut features: Vec<String> = cpuinfo_field(&["flags", "Features"]).split_whitespace().map(Into::into).collect();
    features.sort();
    if test_hides_a_feature() {
        features.pop();
    }
    features
}

/// Describes the CPU's model and the kernel's series. The CPU state that KVM saves differs by model and between kernel
/// series, but not between updates of one series.
pub fn machine() -> String {
    let vendor = cpuinfo_field(&["vendor_id"]);
    let family = cpuinfo_field(&["cpu family"]);
    let model = cpuinfo_field(&["model"]);
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let series: Vec<_> = release.split(['.', '-']).take(2).collect();
    format!("{vendor} family {family} model {model} under Linux {}", series.join("."))
}

/// Returns whether a test has set the fail point that simulates a cluster host with an older CPU. Only a debug build
/// has fail points.
fn test_hides_a_feature() -> bool {
    if !cfg!(debug_assertions) {
        return false;
    }
    std::env::var_os("HEARTH_FAIL_POINTS").is_some_and(|folder| Path::new(&folder).join("feeble-cpu").exists())
}

/// Returns the value of the first field in `/proc/cpuinfo` that has one of these names, or an empty string.
fn cpuinfo_field(names: &[&str]) -> String {
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    for line in cpuinfo.lines() {
        if let Some((name, value)) = line.split_once(':')
            && names.contains(&name.trim())
        {
            return value.trim().into();
        }
    }
    String::new()
}
