//! Decides whether an image that was taken on one host can be restored on another.

use serde::{Deserialize, Serialize};

use crate::cpu;

/// What an image depends on, apart from its layers. Fingerprints are stored with snapshots and in the database, so the
/// field names are part of a stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub runtime: String,
    /// A digest of the runtime's programs and the guest.
    pub build: String,
    pub architecture: String,
    pub cpu_features: Vec<String>,
    /// The CPU's model and the host's kernel series. Only a microVM's image, which holds KVM's state, depends on them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<String>,
}

impl Fingerprint {
    pub(crate) fn of_this_host(runtime: &str, build: String) -> Self {
        Self {
            runtime: runtime.into(),
            build,
            architecture: std::env::consts::ARCH.into(),
            cpu_features: cpu::features(),
            machine: None,
        }
    }

    /// Returns the reason why an image with this fingerprint cannot be restored on `host`, or `None` if it can be.
    pub fn mismatch(&self, host: &Fingerprint) -> Option<String> {
        if self.runtime != host.runtime || self.architecture != host.architecture {
            return Some(format!("it was taken by {} on {}", self.runtime, self.architecture));
        }
        if self.build != host.build {
            return Some(format!("it was taken by another build of {} or of the guest", self.runtime));
        }
        if let Some(needed) = &self.machine
            && let Some(found) = &host.machine
            && needed != found
        {
            return Some(format!("it was taken on {needed}, and this is {found}"));
        }
        let missing = self.cpu_features.iter().find(|feature| !host.cpu_features.contains(feature));
        missing.map(|feature| format!("it needs the CPU feature {feature}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_features(features: &[&str]) -> Fingerprint {
        Fingerprint {
            runtime: "gvisor".into(),
            build: "a".into(),
            architecture: "x86_64".into(),
            cpu_features: features.iter().map(|feature| feature.to_string()).collect(),
            machine: Some("one".into()),
        }
    }

    #[test]
    fn a_host_may_have_more_cpu_features_than_the_image() {
        let image = with_features(&["avx"]);
        assert_eq!(image.mismatch(&with_features(&["avx", "avx2"])), None);
    }

    #[test]
    fn an_image_needs_every_cpu_feature_that_it_was_taken_with() {
        let image = with_features(&["avx"]);
        assert_eq!(image.mismatch(&with_features(&["sse2"])).unwrap(), "it needs the CPU feature avx");
    }

    #[test]
    fn an_image_needs_the_build_that_took_it() {
        let image = with_features(&["avx"]);
        let host = Fingerprint { build: "b".into(), ..image.clone() };
        assert!(image.mismatch(&host).unwrap().contains("another build"));
    }

    #[test]
    fn an_image_needs_the_kind_of_machine_that_took_it() {
        let image = with_features(&["avx"]);
        let host = Fingerprint { machine: Some("another".into()), ..image.clone() };
        assert_eq!(image.mismatch(&host).unwrap(), "it was taken on one, and this is another");
    }
}
