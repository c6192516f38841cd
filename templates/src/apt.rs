//! Downloads and unpacks packages from the machine's Debian mirror, without root and without installing them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use crate::tool;

pub(crate) const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
/// The names that apt's sources may use in place of a suite's code name.
const SUITE_ALIASES: [&str; 4] = ["stable", "testing", "unstable", "sid"];
/// Turns off the machine's hooks, which belong to its own package lists, and its default release.
const PRIVATE_APT_CONF: &str = "#clear APT::Update::Pre-Invoke;\n\
                                #clear APT::Update::Post-Invoke;\n\
                                #clear APT::Update::Post-Invoke-Success;\n\
                                #clear APT::Default-Release;\n";

/// The Debian mirror that apt on this machine uses, and the machine's own suite.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mirror {
    pub uri: String,
    pub suite: String,
}

impl Mirror {
    /// Returns this machine's mirror, or `None` if the machine does not run Debian.
    pub fn configured() -> Option<Self> {
        let os_release = fs::read_to_string("/etc/os-release").ok()?;
        let arguments = ["indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE) $(COMPONENT)"];
        let sources = tool::output_lines("apt-get", &arguments).ok()?;
        let mut mirror = Self::choose(&os_release, &sources)?;

        // Cloud images name a local file that lists mirrors. No sandbox has that file, so its first mirror is used.
        if let Some(path) = mirror.uri.strip_prefix("mirror+file:")
            && let Ok(list) = fs::read_to_string(path.trim_end_matches('/'))
            && let Some(first) = list.split_whitespace().find(|word| word.starts_with("http"))
        {
            mirror.uri = first.into();
        }
        Some(mirror)
    }

    /// Picks Debian's own archive from `sources`, whose lines are `URI SUITE COMPONENT`.
    fn choose(os_release: &str, sources: &[String]) -> Option<Self> {
        let os_field =
            |name| os_release.lines().find_map(|line| line.strip_prefix(name)).map(|text| text.trim_matches('"'));
        if os_field("ID=") != Some("debian") {
            return None;
        }
        let own_suite = os_field("VERSION_CODENAME=")?;

        let sources: Vec<_> = sources.iter().filter_map(|line| line.strip_suffix(" main")?.split_once(' ')).collect();
        let candidates = sources.iter().filter(|(_, suite)| *suite == own_suite || SUITE_ALIASES.contains(suite));
        let (uri, _) = candidates.min_by_key(|&&(uri, suite)| {
            // Vendors name their own archives after the suite too, but those have no `-updates` beside them.
            let lacks_updates = !sources.contains(&(uri, &format!("{suite}-updates")));
            let is_alias = suite != own_suite;
            (lacks_updates, is_alias)
        })?;
        Some(Self { uri: uri.to_string(), suite: own_suite.into() })
    }

    /// Unpacks `package` beneath the empty folder `scratch`, and returns the root of its files. apt checks the
    /// archive's signature and the package's checksum.
    pub fn unpack(&self, suite: &str, package: &str, scratch: &Path) -> io::Result<PathBuf> {
        PrivateApt::set_up(&self.uri, suite, scratch)?.unpack(package)
    }

    /// Like [`Self::unpack`], for the package that a metapackage stands for.
    pub(crate) fn unpack_dependency(&self, suite: &str, metapackage: &str, scratch: &Path) -> io::Result<PathBuf> {
        let apt = PrivateApt::set_up(&self.uri, suite, scratch)?;
        match apt.first_dependency(metapackage)? {
            Some(package) => apt.unpack(&package),
            None => Err(io::Error::other(format!("{suite} has no {metapackage}"))),
        }
    }
}

/// An apt that knows one suite of one mirror, and keeps all of its state in a folder of its own.
struct PrivateApt<'a> {
    folder: &'a Path,
}

impl<'a> PrivateApt<'a> {
    /// Writes the configuration into `folder`, and downloads the package lists.
    fn set_up(uri: &str, suite: &str, folder: &'a Path) -> io::Result<Self> {
        for subfolder in ["lists/partial", "cache", "none", "download"] {
            fs::create_dir_all(folder.join(subfolder))?;
        }
        fs::write(folder.join("sources.list"), format!("deb [signed-by={KEYRING}] {uri} {suite} main\n"))?;
        fs::write(folder.join("apt.conf"), PRIVATE_APT_CONF)?;
        fs::write(folder.join("status"), "")?;

        let apt = Self { folder };
        tool::run(apt.command("apt-get", &["update"]), |_| {})?;
        Ok(apt)
    }

    fn first_dependency(&self, package: &str) -> io::Result<Option<String>> {
        let mut found = None;
        tool::run(self.command("apt-cache", &["depends", package]), |line| {
            if found.is_none() {
                found = line.trim().strip_prefix("Depends: ").map(String::from);
            }
        })?;
        Ok(found)
    }

    /// Downloads and unpacks `package`, and returns the root of its files.
    fn unpack(&self, package: &str) -> io::Result<PathBuf> {
        tool::run(self.command("apt-get", &["download", package]), |_| {})?;
        let Some(deb) = fs::read_dir(self.folder.join("download"))?.next() else {
            return Err(io::Error::other("apt fetched nothing"));
        };

        let root = self.folder.join("root");
        let mut extract = Command::new("dpkg-deb");
        extract.arg("--extract").arg(deb?.path()).arg(&root);
        tool::run(extract, |_| {})?;
        Ok(root)
    }

    /// Returns a command that runs one of apt's programs on this private state, in the folder for downloads.
    fn command(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.folder.join("download")).arg("-q").arg("-c").arg(self.folder.join("apt.conf"));
        // `none` is an empty folder. It hides the machine's other sources, and the pins for its own packages.
        for (option, name) in [
            ("Dir::Etc::SourceList", "sources.list"),
            ("Dir::Etc::SourceParts", "none"),
            ("Dir::Etc::PreferencesParts", "none"),
            ("Dir::State::Lists", "lists"),
            ("Dir::State::Status", "status"),
            ("Dir::Cache", "cache"),
        ] {
            command.arg("-o").arg(format!("{option}={}", self.folder.join(name).display()));
        }
        command.args(["-o", "Acquire::Languages=none", "-o", "APT::Update::Error-Mode=any"]).args(arguments);
        command
    }
}

/// Returns the machine's proxy settings, to pass to an apt that does not read the machine's configuration.
pub(crate) fn proxy_settings() -> Vec<String> {
    let mut settings = tool::output_lines("apt-config", &["dump"]).unwrap_or_default();
    settings.retain(|line| line.starts_with("Acquire::http::Proxy") || line.starts_with("Acquire::https::Proxy"));
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCES: [&str; 4] = [
        "https://vendor.test/apt/ bookworm main",
        "http://mirror.test/security/ bookworm-security main",
        "http://mirror.test/debian/ bookworm main",
        "http://mirror.test/debian/ bookworm-updates main",
    ];

    #[test]
    fn the_mirror_is_debians_own_and_not_a_vendors() {
        let found = Mirror::choose("ID=debian\nVERSION_CODENAME=bookworm\n", &SOURCES.map(String::from));
        assert_eq!(found, Some(Mirror { uri: "http://mirror.test/debian/".into(), suite: "bookworm".into() }));
    }

    #[test]
    fn another_distribution_has_no_mirror() {
        assert_eq!(Mirror::choose("ID=ubuntu\nVERSION_CODENAME=bookworm\n", &SOURCES.map(String::from)), None);
    }
}
