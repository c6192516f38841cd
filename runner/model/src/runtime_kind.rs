//! The two runtimes that can run sandboxes.

use hearth_runtime::LAYER_IMAGE;
use serde::{Deserialize, Serialize};

/// Which runtime a server uses. A data dir records this, so the serialized names are a stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RuntimeKind {
    Gvisor,
    Firecracker,
}

impl RuntimeKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gvisor => "gvisor",
            Self::Firecracker => "firecracker",
        }
    }

    /// Returns the file in each layer that the runtime mounts, or `None` if it mounts the layer's folder.
    pub fn layer_image(self) -> Option<&'static str> {
        match self {
            Self::Gvisor => None,
            Self::Firecracker => Some(LAYER_IMAGE),
        }
    }
}
