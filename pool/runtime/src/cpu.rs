//! The host's CPU, as far as a snapshot depends on it.

pub fn features() -> Vec<String> {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let line = info.lines().find(|line| line.starts_with("flags") || line.starts_with("Features"));
    let listed = line.and_then(|line| line.split_once(':')).map_or("", |(_, listed)| listed);
    let mut features: Vec<String> = listed.split_whitespace().map(Into::into).collect();
    features.sort();
    features
}
