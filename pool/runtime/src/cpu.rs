//! The host's CPU, as far as a snapshot depends on it.

fn field(names: &[&str]) -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let found = info.lines().filter_map(|line| line.split_once(':')).find(|(name, _)| names.contains(&name.trim()));
    found.map_or("", |(_, value)| value.trim()).into()
}

pub fn features() -> Vec<String> {
    let mut features: Vec<String> = field(&["flags", "Features"]).split_whitespace().map(Into::into).collect();
    features.sort();
    // For tests of a cluster whose hosts differ.
    let switches = std::env::var_os("HEARTH_FAIL_POINTS").filter(|_| cfg!(debug_assertions));
    if switches.is_some_and(|folder| std::path::Path::new(&folder).join("feeble-cpu").exists()) {
        features.pop();
    }
    features
}

/// KVM's state of a CPU differs by model and between kernel series, but not between updates of one series.
pub fn machine() -> String {
    let [vendor, family, model] = ["vendor_id", "cpu family", "model"].map(|name| field(&[name]));
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let series: Vec<_> = release.split(['.', '-']).take(2).collect();
    format!("{vendor} family {family} model {model} under Linux {}", series.join("."))
}
