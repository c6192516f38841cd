//! Takes packages from the machine's Debian mirror, without root and without installing them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use crate::tool;

pub(crate) const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The Debian mirror that apt on this machine uses, and the machine's own suite.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mirror {
    pub uri: String,
    pub suite: String,
}

impl Mirror {
    /// `None` if this is not Debian.
    pub fn configured() -> Option<Self> {
        let format = ["indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE) $(COMPONENT)"];
        let found = Self::choose(&fs::read_to_string("/etc/os-release").ok()?, &tool::lines("apt-get", &format).ok()?)?;
        // Cloud images name a list of mirrors, which no sandbox has.
        let list =
            found.uri.strip_prefix("mirror+file:").and_then(|path| fs::read_to_string(path.trim_end_matches('/')).ok());
        let first = list.iter().flat_map(|list| list.split_whitespace()).find(|word| word.starts_with("http"));
        Some(Self { uri: first.map_or(found.uri.clone(), Into::into), ..found })
    }

    fn choose(os_release: &str, sources: &[String]) -> Option<Self> {
        let field =
            |name| os_release.lines().find_map(|line| line.strip_prefix(name)).map(|text| text.trim_matches('"'));
        field("ID=").filter(|&id| id == "debian")?;
        let suite = field("VERSION_CODENAME=")?;
        let sources: Vec<_> = sources.iter().filter_map(|line| line.strip_suffix(" main")?.split_once(' ')).collect();
        let carries = |uri: &str, wanted: &str| sources.contains(&(uri, wanted));
        // Vendors name their own archives after the suite too, but those have no `-updates` beside them.
        let rank = |&&(uri, name): &&(&str, &str)| (!carries(uri, &format!("{name}-updates")), name != suite);
        let candidates =
            sources.iter().filter(|(_, name)| [suite, "stable", "testing", "unstable", "sid"].contains(name));
        candidates.min_by_key(rank).map(|(uri, _)| Self { uri: uri.to_string(), suite: suite.into() })
    }

    /// Unpacks `package` beneath the empty folder `scratch`, and returns the root of its files. apt checks the
    /// archive's signature and the package's checksum.
    pub fn unpack(&self, suite: &str, package: &str, scratch: &Path) -> io::Result<PathBuf> {
        self.unpack_with(suite, scratch, |_| Ok(package.into()))
    }

    /// Like `unpack`, for the package that a metapackage stands for.
    pub(crate) fn unpack_dependency(&self, suite: &str, metapackage: &str, scratch: &Path) -> io::Result<PathBuf> {
        self.unpack_with(suite, scratch, |mut apt_cache| {
            let mut found = None;
            apt_cache.args(["depends", metapackage]);
            tool::run(apt_cache, |line| {
                found = found.take().or(line.trim().strip_prefix("Depends: ").map(Into::into))
            })?;
            found.ok_or_else(|| io::Error::other(format!("{suite} has no {metapackage}")))
        })
    }

    /// `choose` names the package, and is given an `apt-cache` that knows the suite.
    fn unpack_with(
        &self,
        suite: &str,
        scratch: &Path,
        choose: impl FnOnce(Command) -> io::Result<String>,
    ) -> io::Result<PathBuf> {
        for folder in ["lists/partial", "cache", "none", "download"] {
            fs::create_dir_all(scratch.join(folder))?;
        }
        fs::write(scratch.join("sources.list"), format!("deb [signed-by={KEYRING}] {} {suite} main\n", self.uri))?;
        // The machine's hooks belong to its own package lists, and its pins to its own packages.
        let hooks =
            ["Pre-Invoke", "Post-Invoke", "Post-Invoke-Success"].map(|hook| format!("#clear APT::Update::{hook};\n"));
        fs::write(scratch.join("apt.conf"), hooks.concat() + "#clear APT::Default-Release;\n")?;
        fs::write(scratch.join("status"), "")?;
        let apt = |program: &str, arguments: &[&str]| {
            let mut command = Command::new(program);
            command.current_dir(scratch.join("download")).arg("-q").arg("-c").arg(scratch.join("apt.conf"));
            for (option, name) in [
                ("Dir::Etc::SourceList", "sources.list"),
                ("Dir::Etc::SourceParts", "none"),
                ("Dir::Etc::PreferencesParts", "none"),
                ("Dir::State::Lists", "lists"),
                ("Dir::State::Status", "status"),
                ("Dir::Cache", "cache"),
            ] {
                command.arg("-o").arg(format!("{option}={}", scratch.join(name).display()));
            }
            command.args(["-o", "Acquire::Languages=none", "-o", "APT::Update::Error-Mode=any"]).args(arguments);
            command
        };
        tool::run(apt("apt-get", &["update"]), |_| {})?;
        tool::run(apt("apt-get", &["download", &choose(apt("apt-cache", &[]))?]), |_| {})?;
        let deb =
            fs::read_dir(scratch.join("download"))?.next().ok_or_else(|| io::Error::other("apt fetched nothing"))??;
        let mut extract = Command::new("dpkg-deb");
        extract.arg("--extract").arg(deb.path()).arg(scratch.join("root"));
        tool::run(extract, |_| {}).map(|()| scratch.join("root"))
    }
}

/// The machine's proxy settings, for an apt that does not read its configuration.
pub(crate) fn proxy_settings() -> Vec<String> {
    let mut settings = tool::lines("apt-config", &["dump"]).unwrap_or_default();
    settings
        .retain(|line| ["http", "https"].iter().any(|scheme| line.starts_with(&format!("Acquire::{scheme}::Proxy"))));
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mirror_is_debians_own_and_not_a_vendors() {
        let sources = [
            "https://vendor.test/apt/ bookworm main",
            "http://mirror.test/security/ bookworm-security main",
            "http://mirror.test/debian/ bookworm main",
            "http://mirror.test/debian/ bookworm-updates main",
        ]
        .map(String::from);
        let found = Mirror::choose("ID=debian\nVERSION_CODENAME=bookworm\n", &sources);
        assert_eq!(found, Some(Mirror { uri: "http://mirror.test/debian/".into(), suite: "bookworm".into() }));
        assert_eq!(Mirror::choose("ID=ubuntu\nVERSION_CODENAME=bookworm\n", &sources), None);
    }
}
