//! How orgs, functions and stored objects are identified.

/// The operator's own org, which every server has.
pub const DEFAULT_ORG: &str = "default";

/// Identifies a function. A function's name is unique only within its org.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FunctionKey {
    pub org: String,
    pub name: String,
}

/// Returns `prefix`, a hyphen and 16 random hex digits.
pub fn new_id(prefix: &str) -> String {
    format!("{prefix}-{:016x}", rand::random::<u64>())
}
