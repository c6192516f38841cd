//! The server's `runtime` setting, and its `[gvisor]` and `[firecracker]` tables.

use std::path::{Path, PathBuf};

use hearth_templates::project::ConfigError;
use serde::Deserialize;

use super::flags::RuntimeChoice;
use super::variables::Variables;
use crate::config::values::is_http_url;

/// Which runtime isolates sandboxes, and where its files are.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RuntimeSettings {
    pub choice: RuntimeChoice,
    /// The cgroup that holds the sandboxes' cgroups, as `/proc/PID/cgroup` would name it. The default is the server's.
    pub cgroup: Option<PathBuf>,
    pub gvisor: GvisorSettings,
    pub firecracker: FirecrackerSettings,
}

/// Where gVisor's `runsc` comes from. With neither field, the server finds or downloads it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [gvisor] table")]
pub struct GvisorSettings {
    pub binary: Option<PathBuf>,
    pub release_url: Option<String>,
}

impl GvisorSettings {
    pub(super) fn resolve(self, env: &mut Variables, config_folder: &Path) -> Result<Self, ConfigError> {
        let binary = env.take_absolute_path("gvisor.binary", self.binary, config_folder)?;
        let release_url = env.take("gvisor.release_url")?.or(self.release_url);
        if release_url.as_deref().is_some_and(|url| !is_http_url(url)) {
            return Err(ConfigError(
                "`gvisor.release_url` is an http:// or https:// URL; a file goes in `gvisor.binary`".into(),
            ));
        }
        Ok(Self { binary, release_url })
    }
}

/// The files that microVMs need. The server finds or downloads any that is not named.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [firecracker] table")]
pub struct FirecrackerSettings {
    pub binary: Option<PathBuf>,
    pub jailer: Option<PathBuf>,
    pub kernel: Option<PathBuf>,
    /// The folder of the modules that belong to `kernel`.
    pub modules: Option<PathBuf>,
}

impl FirecrackerSettings {
    pub(super) fn resolve(self, env: &mut Variables, config_folder: &Path) -> Result<Self, ConfigError> {
        let resolved = Self {
            binary: env.take_absolute_path("firecracker.binary", self.binary, config_folder)?,
            jailer: env.take_absolute_path("firecracker.jailer", self.jailer, config_folder)?,
            kernel: env.take_absolute_path("firecracker.kernel", self.kernel, config_folder)?,
            modules: env.take_absolute_path("firecracker.modules", self.modules, config_folder)?,
        };
        if resolved.modules.is_some() && resolved.kernel.is_none() {
            return Err(ConfigError("`firecracker.modules` are those of `firecracker.kernel`; name that too".into()));
        }
        Ok(resolved)
    }
}
