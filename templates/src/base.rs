//! Builds the root filesystem of the `base` template: a Debian system that mmdebstrap installs, or a stand-in image on
//! a machine without apt.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use serde::Deserialize;

use crate::apt::Mirror;
use crate::image::{Image, own_architecture};
use crate::{Progress, apt, tool};

const RECIPE: &str = crate::builtin::BUILTINS[0].recipe;
/// The word that stands for this machine's own suite in a recipe.
const HOST_SUITE: &str = "host";
/// The image that replaces the recipe on a machine without apt. It has bash, curl and Python.
const STAND_IN_IMAGE: &str = "python:3.13-trixie";
/// The suite that is used on a machine that is not Debian. mmdebstrap then chooses the mirror.
pub(crate) const DEFAULT_SUITE: &str = "trixie";
/// By convention, subordinate user and group ids start here, and each user gets a range of this length.
const FIRST_SUBORDINATE_ID: u64 = 100_000;
const SUBORDINATE_ID_COUNT: u64 = 65_536;

/// The options that mmdebstrap always gets. They are hashed into [`file_name`].
const MMDEBSTRAP_OPTIONS: [&str; 12] = [
    "--variant=essential",
    // For root, this only gives mmdebstrap a mount namespace, so that an interrupted build leaves no mount.
    "--mode=unshare",
    "--format=tar",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-include=/usr/share/doc/*/copyright",
    "--dpkgopt=path-exclude=/usr/share/man/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    // Many programs expect this locale. The package that it is compiled from is six times as large, so it is removed.
    "--include=locales",
    r#"--customize-hook=chroot "$1" localedef --no-archive -i en_US -f UTF-8 en_US.UTF-8"#,
    r#"--customize-hook=chroot "$1" dpkg --purge locales libc-l10n"#,
    // mmdebstrap copies these from the host, and a mirror's address may hold a password.
    r#"--customize-hook=rm -f "$1/etc/resolv.conf" "$1/etc/hostname" "$1"/etc/apt/apt.conf.d/99*"#,
    r#"--customize-hook=sed -i 's|://[^/ ]*@|://|' "$1/etc/apt/sources.list""#,
];

/// The keys that `base.toml` uses.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BaseRecipe {
    debian: String,
    packages: Vec<String>,
}

/// Returns the name to cache the built tar under. The name changes with the recipe, mmdebstrap's options and the
/// stand-in image.
pub fn file_name() -> String {
    let inputs = format!("{RECIPE}{MMDEBSTRAP_OPTIONS:?}{:?}", image());
    format!("base-{}.tar", &blake3::hash(inputs.as_bytes()).to_hex()[..12])
}

/// Returns the image that replaces the recipe on this machine, or `None` if the recipe is built.
pub fn image() -> Option<String> {
    if let Ok(image) = std::env::var("HEARTH_BASE_IMAGE")
        && !image.is_empty()
    {
        return Some(image);
    }
    // `PATH` is not searched, so that a service and a shell agree on the template.
    let has_apt = Path::new("/usr/bin/apt-get").exists();
    if has_apt { None } else { Some(STAND_IN_IMAGE.into()) }
}

/// Builds the root as a tar in the empty folder `scratch`, and returns the tar's path. Call this on one of tokio's
/// blocking threads.
pub fn build(scratch: &Path, progress: Progress<'_>) -> io::Result<PathBuf> {
    let Some(image) = image() else {
        let recipe: BaseRecipe = toml::from_str(RECIPE).map_err(io::Error::other)?;
        return bootstrap(&recipe.debian, &recipe.packages, scratch, progress);
    };

    progress(&format!("taking it from the image {image}"));
    let pull = async {
        let image = Image::in_registry(&image, crate::image::Login::OwnAccount, own_architecture()).await?;
        image.root(scratch, own_architecture(), progress).await
    };
    tokio::runtime::Handle::current().block_on(pull).map_err(|error| {
        io::Error::other(format!("cannot use the image {image}: {error}. HEARTH_BASE_IMAGE names another"))
    })
}

/// Installs Debian's `suite` with `packages` into a tar in the empty folder `scratch`, and returns the tar's path.
pub fn bootstrap(suite: &str, packages: &[String], scratch: &Path, progress: Progress<'_>) -> io::Result<PathBuf> {
    if let Some(advice) = missing_prerequisite() {
        return Err(io::Error::other(advice));
    }
    let mirror = Mirror::configured();
    let mut command = Command::new("mmdebstrap");

    // mmdebstrap runs under other user ids, which may not be allowed into this account's folders.
    let shared_folder = tempfile::TempDir::with_prefix_in("hearth-mmdebstrap-", "/tmp")?;
    if let Some(mirror) = &mirror
        && !tool::is_on_path("mmdebstrap")
    {
        progress("fetching mmdebstrap");
        fetch_mmdebstrap(mirror, scratch, shared_folder.path())?;
        command.env("PATH", format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", shared_folder.path().display()));
    }

    let suite = match (suite, &mirror) {
        (HOST_SUITE, Some(mirror)) => &mirror.suite,
        (HOST_SUITE, None) => DEFAULT_SUITE,
        (named, _) => named,
    };
    let tar = scratch.join("base.tar");
    command.current_dir("/").env_remove("TMPDIR");
    command.args(MMDEBSTRAP_OPTIONS).arg(format!("--include=apt,{}", packages.join(",")));
    command.args(apt::proxy_settings().iter().map(|setting| format!("--aptopt={setting}")));
    command.arg(suite).arg(&tar);
    if let Some(mirror) = &mirror {
        command.arg(&mirror.uri);
    }

    tool::run(command, |line| {
        // mmdebstrap announces each step with a line such as "I: installing essential packages...".
        if let Some(step) = line.strip_prefix("I: ")
            && step.ends_with("...")
        {
            progress(step);
        }
    })?;
    Ok(tar)
}

/// Downloads mmdebstrap's package, and copies its programs into `target`, where any user can run them.
fn fetch_mmdebstrap(mirror: &Mirror, scratch: &Path, target: &Path) -> io::Result<()> {
    let package = mirror.unpack(&mirror.suite, "mmdebstrap", &scratch.join("mmdebstrap"))?;
    for program in fs::read_dir(package.join("usr/bin"))? {
        let program = program?;
        fs::copy(program.path(), target.join(program.file_name()))?;
    }
    fs::set_permissions(target, Permissions::from_mode(0o755))
}

/// Returns a message with the commands that an administrator must run before [`bootstrap`] can work, or `None` if
/// nothing is missing. On a machine without apt no command helps, and the message says so.
pub fn missing_prerequisite() -> Option<String> {
    if !tool::is_on_path("apt-get") {
        return Some("a Debian root is built with apt, which this machine lacks; use an `image`".into());
    }
    let is_root = rustix::process::geteuid().is_root();

    let mut packages = Vec::new();
    if !tool::is_on_path("mmdebstrap") && !can_run_fetched_mmdebstrap() {
        packages.push("mmdebstrap");
    }
    if !Path::new(apt::KEYRING).exists() {
        packages.push("debian-archive-keyring");
    }
    if !is_root && !tool::is_on_path("newuidmap") {
        packages.push("uidmap");
    }

    let mut commands = Vec::new();
    if !packages.is_empty() {
        commands.push(format!("apt-get install -y {}", packages.join(" ")));
    }
    if !is_root && let Some(user) = current_user_name() {
        let tables = ["/etc/subuid", "/etc/subgid"].map(|path| fs::read_to_string(path).unwrap_or_default());
        commands.extend(subordinate_ids_command(&user, &tables));
    }
    if commands.is_empty() {
        return None;
    }

    let sudo = if is_root { "" } else { "sudo " };
    let lines: String = commands.iter().map(|command| format!("\n    {sudo}{command}")).collect();
    Some(format!("building a Debian root needs this to be run once:{lines}"))
}

/// Returns whether there is a mirror to fetch mmdebstrap from, and the interpreters that its programs need.
fn can_run_fetched_mmdebstrap() -> bool {
    Mirror::configured().is_some()
        && tool::output_lines("perl", &["-MPod::Usage", "-e1"]).is_ok()
        && Path::new("/usr/bin/python3").exists()
}

fn current_user_name() -> Option<String> {
    tool::output_lines("id", &["-un"]).ok()?.into_iter().next()
}

/// Returns the command that gives `user` a free range of subordinate ids, or `None` if the user has them already.
/// Installing packages needs more than one user id.
///
/// `tables` are the contents of `/etc/subuid` and `/etc/subgid`, whose lines are `USER:FIRST:COUNT`.
fn subordinate_ids_command(user: &str, tables: &[String; 2]) -> Option<String> {
    let lists_user = |table: &String| table.lines().any(|line| line.split(':').next() == Some(user));
    if tables.iter().all(lists_user) {
        return None;
    }

    let end_of_range = |line: &str| {
        let mut fields = line.split(':').skip(1);
        let first: u64 = fields.next()?.parse().ok()?;
        let count: u64 = fields.next()?.parse().ok()?;
        Some(first + count)
    };
    let ends = tables.iter().flat_map(|table| table.lines().filter_map(end_of_range));
    let first_free = ends.fold(FIRST_SUBORDINATE_ID, u64::max);
    let range = format!("{first_free}-{}", first_free + SUBORDINATE_ID_COUNT - 1);
    Some(format!("usermod --add-subuids {range} --add-subgids {range} {user}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tables() -> [String; 2] {
        ["first:100000:65536\n".into(), "first:100000:65536\n".into()]
    }

    #[test]
    fn a_user_with_subordinate_ids_needs_no_command() {
        assert_eq!(subordinate_ids_command("first", &tables()), None);
    }

    #[test]
    fn a_user_without_subordinate_ids_is_offered_a_free_range() {
        let command = subordinate_ids_command("second", &tables()).unwrap();
        assert_eq!(command, "usermod --add-subuids 165536-231071 --add-subgids 165536-231071 second");
    }
}
