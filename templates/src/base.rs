//! The `base` template: a Debian root, made by mmdebstrap.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use serde::Deserialize;

use crate::apt::{
    Mirror, {self},
};
use crate::image::{Image, own_architecture};
use crate::{Progress, tool};

const RECIPE: &str = crate::RECIPES[0].1;
/// In a recipe, for this machine's own suite.
const HOST_SUITE: &str = "host";
/// For a machine without apt. It has bash, curl and Python.
const IMAGE: &str = "python:3.13-trixie";
/// On a machine that is not Debian. mmdebstrap then chooses the mirror.
pub(crate) const DEFAULT_SUITE: &str = "trixie";

const OPTIONS: [&str; 9] = [
    "--variant=essential",
    // As root this only gives it a mount namespace, so that an interrupted build leaves no mount.
    "--mode=unshare",
    "--format=tar",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-include=/usr/share/doc/*/copyright",
    "--dpkgopt=path-exclude=/usr/share/man/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    // mmdebstrap copies these from the host, and a mirror's address may hold a password.
    r#"--customize-hook=rm -f "$1/etc/resolv.conf" "$1/etc/hostname" "$1"/etc/apt/apt.conf.d/99*"#,
    r#"--customize-hook=sed -i 's|://[^/ ]*@|://|' "$1/etc/apt/sources.list""#,
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Recipe {
    debian: String,
    packages: Vec<String>,
}

/// The name to cache the built tar under. It changes with the recipe.
pub fn file_name() -> String {
    format!("base-{}.tar", &blake3::hash(format!("{RECIPE}{OPTIONS:?}{:?}", image()).as_bytes()).to_hex()[..12])
}

/// The image that stands in for the recipe, if one does.
pub fn image() -> Option<String> {
    let named = std::env::var("HEARTH_BASE_IMAGE").ok().filter(|image| !image.is_empty());
    // Not by `PATH`, so that a service and a shell agree on the template.
    named.or_else(|| (!Path::new("/usr/bin/apt-get").exists()).then(|| IMAGE.into()))
}

/// Builds the root as a tar in the empty folder `scratch`, and returns its path. Call it on a blocking thread of tokio's.
pub fn build(scratch: &Path, progress: Progress<'_>) -> io::Result<PathBuf> {
    let Some(image) = image() else {
        let recipe: Recipe = toml::from_str(RECIPE).map_err(io::Error::other)?;
        return bootstrap(&recipe.debian, &recipe.packages, scratch, progress);
    };
    progress(&format!("taking it from the image {image}"));
    let pull = async {
        Image::in_registry(&image, own_architecture()).await?.root(scratch, own_architecture(), progress).await
    };
    let pulled = tokio::runtime::Handle::current().block_on(pull);
    pulled.map_err(|error| {
        io::Error::other(format!("cannot use the image {image}: {error}. HEARTH_BASE_IMAGE names another"))
    })
}

/// A Debian root, as a tar in the empty folder `scratch`.
pub fn bootstrap(suite: &str, packages: &[String], scratch: &Path, progress: Progress<'_>) -> io::Result<PathBuf> {
    if let Some(lack) = missing_prerequisite() {
        return Err(io::Error::other(lack));
    }
    let mirror = Mirror::configured();
    // It runs under other user ids, which may not be allowed into this account's folders.
    let shared = tempfile::TempDir::with_prefix_in("hearth-mmdebstrap-", "/tmp")?;
    let mut command = Command::new("mmdebstrap");
    if let Some(mirror) = mirror.as_ref().filter(|_| !tool::is_on_path("mmdebstrap")) {
        progress("fetching mmdebstrap");
        let root = mirror.unpack(&mirror.suite, "mmdebstrap", &scratch.join("mmdebstrap"))?;
        for program in fs::read_dir(root.join("usr/bin"))? {
            let program = program?;
            fs::copy(program.path(), shared.path().join(program.file_name()))?;
        }
        fs::set_permissions(&shared, Permissions::from_mode(0o755))?;
        command.env("PATH", format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", shared.path().display()));
    }
    let tar = scratch.join("base.tar");
    command.current_dir("/").env_remove("TMPDIR");
    command.args(OPTIONS).arg(format!("--include=apt,{}", packages.join(",")));
    command.args(apt::proxy_settings().iter().map(|setting| format!("--aptopt={setting}")));
    let own_suite = mirror.as_ref().map_or(DEFAULT_SUITE, |mirror| &mirror.suite);
    command.arg(if suite == HOST_SUITE { own_suite } else { suite }).arg(&tar);
    command.args(mirror.map(|mirror| mirror.uri));
    let is_step = |text: &&str| text.ends_with("...");
    tool::run(command, |line| line.strip_prefix("I: ").filter(is_step).into_iter().for_each(progress))?;
    Ok(tar)
}

/// What only an administrator can supply, with the commands that do.
pub fn missing_prerequisite() -> Option<String> {
    if !tool::is_on_path("apt-get") {
        return Some("a Debian root is built with apt, which this machine lacks; use an `image`".into());
    }
    let is_root = rustix::process::geteuid().is_root();
    let has_interpreters =
        || tool::lines("perl", &["-MPod::Usage", "-e1"]).is_ok() && Path::new("/usr/bin/python3").exists();
    let lacks = [
        ("mmdebstrap", !(tool::is_on_path("mmdebstrap") || (Mirror::configured().is_some() && has_interpreters()))),
        ("debian-archive-keyring", !Path::new(apt::KEYRING).exists()),
        ("uidmap", !is_root && !tool::is_on_path("newuidmap")),
    ];
    let packages: Vec<_> = lacks.iter().filter(|(_, lacking)| *lacking).map(|(package, _)| *package).collect();
    let mut commands = Vec::new();
    if !packages.is_empty() {
        commands.push(format!("apt-get install -y {}", packages.join(" ")));
    }
    if !is_root && let Some(user) = tool::lines("id", &["-un"]).ok().and_then(|lines| lines.into_iter().next()) {
        let tables = ["/etc/subuid", "/etc/subgid"].map(|path| fs::read_to_string(path).unwrap_or_default());
        commands.extend(subordinate_ids_command(&user, &tables));
    }
    let sudo = if is_root { "" } else { "sudo " };
    let commands: String = commands.iter().map(|command| format!("\n    {sudo}{command}")).collect();
    (!commands.is_empty()).then(|| format!("building a Debian root needs this to be run once:{commands}"))
}

/// Installing packages needs more than one user id. Offers a range that nobody has yet.
fn subordinate_ids_command(user: &str, tables: &[String; 2]) -> Option<String> {
    if tables.iter().all(|table| table.lines().any(|line| line.split(':').next() == Some(user))) {
        return None;
    }
    let end = |line: &str| line.split(':').skip(1).map(|number| number.parse::<u64>().ok()).sum::<Option<u64>>();
    let first = tables.iter().flat_map(|table| table.lines().filter_map(end)).fold(100_000, u64::max);
    let range = format!("{first}-{}", first + 65_535);
    Some(format!("usermod --add-subuids {range} --add-subgids {range} {user}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_without_subordinate_ids_is_offered_a_free_range() {
        let tables = ["first:100000:65536\n".to_owned(), "first:100000:65536\n".to_owned()];
        assert_eq!(subordinate_ids_command("first", &tables), None);
        let command = subordinate_ids_command("second", &tables).unwrap();
        assert_eq!(command, "usermod --add-subuids 165536-231071 --add-subgids 165536-231071 second");
    }
}
