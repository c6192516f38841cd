//! The JSON documents that describe an image, with only the fields that Hearth reads. The OCI image specification
//! defines them.

use std::collections::BTreeMap;
use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::platform::{Platform, wrong_platform};
use super::sandbox_defaults::SandboxDefaults;

pub const MAX_DOCUMENT_BYTES: u64 = 4 << 20;

/// Parses a document. `kind` names it in the error message.
pub fn parse_document<T: DeserializeOwned>(bytes: &[u8], kind: &str) -> io::Result<T> {
    serde_json::from_slice(bytes).map_err(|error| io::Error::other(format!("its {kind} is not an image's: {error}")))
}

/// A reference to a manifest, a configuration or a layer.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Descriptor {
    /// This is a file's path in Docker's older archives, and is empty if the document lacks the reference.
    pub digest: String,
    /// This is 0 in Docker's older archives, which state no sizes.
    pub size: u64,
    pub platform: Option<Platform>,
}

/// Either a manifest, which has `config` and `layers`, or an index, which lists `manifests` for several platforms.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Manifest {
    pub manifests: Vec<Descriptor>,
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

impl Manifest {
    pub fn is_index(&self) -> bool {
        !self.manifests.is_empty()
    }

    /// Returns this index's entry for Linux on `architecture`. An entry that names no platform may suit any.
    pub fn choose_for(&self, architecture: &str) -> io::Result<Descriptor> {
        let may_suit =
            |entry: &&Descriptor| entry.platform.as_ref().is_none_or(|platform| platform.is_linux_on(architecture));
        let mut candidates: Vec<_> = self.manifests.iter().filter(may_suit).collect();
        // An image with several tags is listed once for each.
        candidates.dedup_by(|one, other| one.digest == other.digest);

        match candidates.as_slice() {
            [] => Err(wrong_platform(&self.platform_names().join(", "), architecture)),
            [first, _, ..] if first.platform.is_none() => {
                Err(io::Error::other("it holds several images; save only one"))
            }
            [first, ..] => Ok(Descriptor::clone(first)),
        }
    }

    fn platform_names(&self) -> Vec<String> {
        let platforms = self.manifests.iter().filter_map(|entry| entry.platform.as_ref());
        // Docker lists a build's attestations under this name.
        platforms.map(Platform::name).filter(|name| name != "unknown/unknown").collect()
    }
}

/// An image's configuration.
#[derive(Deserialize)]
pub struct Config {
    #[serde(flatten)]
    pub platform: Platform,
    pub config: Option<Process>,
    pub rootfs: Rootfs,
}

/// How a container of the image is started.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Process {
    /// Each variable as `NAME=VALUE`.
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    shell: Option<Vec<String>>,
    on_build: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub struct Rootfs {
    /// The digest of each layer's uncompressed tar.
    pub diff_ids: Option<Vec<String>>,
}

/// What a template gives its functions and sandboxes, unless they say otherwise. This is stored as JSON.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Defaults {
    pub env: BTreeMap<String, String>,
    pub workdir: Option<String>,
    pub user: Option<String>,
    pub command: Vec<String>,
    /// How many of the command's first words are its `ENTRYPOINT`.
    #[serde(skip_serializing_if = "is_default")]
    pub entrypoint_words: usize,
    /// What a Dockerfile runs its shell lines with, if that is not `/bin/sh -c`.
    #[serde(skip_serializing_if = "is_default")]
    pub shell: Vec<String>,
    /// The first port that a Dockerfile exposes.
    #[serde(skip_serializing_if = "is_default")]
    pub port: Option<u16>,
    /// Whether the image has `ONBUILD` instructions.
    #[serde(skip_serializing_if = "is_default")]
    pub has_build_triggers: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub sandbox: SandboxDefaults,
}

/// A field that has its default is left out of the JSON, from which releases' ids are derived.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl From<Process> for Defaults {
    fn from(process: Process) -> Self {
        let variables = process.env.iter().flatten().filter_map(|variable| variable.split_once('='));
        Self {
            env: variables.map(|(name, value)| (name.into(), value.into())).collect(),
            workdir: process.working_dir.filter(|folder| !folder.is_empty()),
            user: process.user.filter(|user| !user.is_empty()),
            entrypoint_words: process.entrypoint.as_ref().map_or(0, Vec::len),
            shell: process.shell.unwrap_or_default(),
            port: None,
            sandbox: SandboxDefaults::default(),
            has_build_triggers: process.on_build.is_some_and(|triggers| !triggers.is_empty()),
            command: [process.entrypoint.unwrap_or_default(), process.cmd.unwrap_or_default()].concat(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn index() -> Manifest {
        let entry =
            |os, architecture| json!({"digest": architecture, "platform": {"os": os, "architecture": architecture}});
        let entries = [entry("linux", "arm64"), entry("unknown", "unknown"), entry("linux", "amd64")];
        serde_json::from_value(json!({"manifests": entries})).unwrap()
    }

    #[test]
    fn an_index_gives_the_entry_for_the_architecture() {
        assert_eq!(index().choose_for("amd64").unwrap().digest, "amd64");
    }

    #[test]
    fn an_index_without_the_architecture_names_the_ones_that_it_has() {
        let error = index().choose_for("riscv64").err().unwrap().to_string();
        assert!(error.starts_with("it is for linux/arm64, linux/amd64, and"), "{error}");
    }
}
