//! Chooses a Node project's package manager and its version, and knows its command lines.

use super::{PACKAGE_JSON, Package};
use crate::project::folder::{Folder, MAX_LOCK_FILE_SIZE};
use crate::project::plan::{Plan, Step};
use crate::project::text::ConfigError;

/// The folder with the manager's programs. It is on `PATH`, in the build and in the function.
const PROGRAMS: &str = "/opt/hearth/npm/bin";
pub const PNPM_WORKSPACE: &str = "pnpm-workspace.yaml";
/// The first of these that exists decides the manager, unless `packageManager` does.
pub const LOCK_FILES: [(&str, &str); 6] = [
    ("package-lock.json", "npm"),
    ("npm-shrinkwrap.json", "npm"),
    ("yarn.lock", "yarn"),
    ("pnpm-lock.yaml", "pnpm"),
    ("bun.lock", "bun"),
    ("bun.lockb", "bun"),
];

/// Installs the package `$1`. If `$2` is a digest such as `sha512.HEX`, then the file `$3` in the package must have it,
/// or without `$3` the whole package. That is how Corepack checks `packageManager`.
///
/// tar unpacks a package many times sooner than npm does, so npm only links its programs. That will not do for a package
/// that has its native code in optional dependencies.
const INSTALL_SCRIPT: &str = r#"cd "$(mktemp -d)"
archive=$(npm pack --loglevel=error "$1" | tail -n 1)
[ -f "$archive" ]
if [ -n "$2" ]; then
  digest=$(if [ -n "$3" ]; then tar -xOf "$archive" "$3"; else cat "$archive"; fi | "${2%%.*}sum")
  [ "${digest%% *}" = "${2#*.}" ] || { echo "$1 does not have the digest that packageManager gives" >&2; exit 1; }
fi
if tar -xOf "$archive" package/package.json | grep -q '"optionalDependencies"'; then
  npm install --global --prefix /opt/hearth/npm "./$archive"
else
  mkdir -p /opt/hearth/npm
  tar -xf "$archive" --no-same-owner -C /opt/hearth/npm
  npm install --global --prefix /opt/hearth/npm --ignore-scripts --install-links=false /opt/hearth/npm/package
fi"#;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Npm,
    Pnpm,
    YarnClassic,
    /// Yarn 2 and later, which is a different program with the same name.
    YarnBerry,
}

pub struct Manager {
    pub kind: Kind,
    /// A version or a range. `None` stands for the npm that comes with Node.
    version: Option<String>,
    /// The digest that follows the version in `packageManager`.
    digest: Option<String>,
    pub lock_file: Option<&'static str>,
    /// The file that names this manager.
    pub file: &'static str,
}

impl Manager {
    /// Goes by `packageManager`, or else by the lock file. Without either, the manager is npm.
    pub fn choose(folder: Folder<'_>, package: &Package) -> Result<Self, ConfigError> {
        let declared = package.json["packageManager"].as_str().map(|text| text.split_once('@').unwrap_or((text, "")));
        let mut locks = LOCK_FILES.into_iter().filter(|(file, _)| folder.has(file));
        let lock = locks.find(|(_, manager)| declared.is_none_or(|(name, _)| name == *manager));
        let lock_file = lock.map(|(file, _)| file);

        let has_pnpm_workspace = folder.has(PNPM_WORKSPACE);
        let (name, file) = match (declared, lock) {
            (Some((name, _)), _) => (name, PACKAGE_JSON),
            (None, Some((file, name))) => (name, file),
            (None, None) if has_pnpm_workspace => ("pnpm", PNPM_WORKSPACE),
            (None, None) => ("npm", PACKAGE_JSON),
        };
        if !["npm", "pnpm", "yarn"].contains(&name) {
            return Err(ConfigError(format!(
                "{file} is for {name:?}, and Hearth installs only with npm, pnpm or Yarn; use one of those, or set `build`"
            )));
        }

        let (version, digest) = match declared {
            Some((_, pinned)) => parse_pinned(pinned)?,
            None => (implied_version(folder, package, name)?, None),
        };
        let kind = match name {
            "npm" => Kind::Npm,
            "pnpm" => Kind::Pnpm,
            _ if version.as_ref().is_some_and(|version| version.split('.').next() == Some("1")) => Kind::YarnClassic,
            _ => Kind::YarnBerry,
        };
        Ok(Self { kind, version, digest, lock_file, file })
    }

    pub fn program(&self) -> &'static str {
        match self.kind {
            Kind::Npm => "npm",
            Kind::Pnpm => "pnpm",
            Kind::YarnClassic | Kind::YarnBerry => "yarn",
        }
    }

    /// Returns the program's name, with its version if the project decides that.
    pub fn description(&self) -> String {
        match &self.version {
            Some(version) => format!("{} {version}", self.program()),
            None => self.program().into(),
        }
    }

    /// Adds the step that installs the manager itself, unless it comes with Node.
    pub fn add_setup(&self, plan: &mut Plan) {
        let Some(version) = &self.version else { return };
        let (package, digested_file) = match self.kind {
            Kind::YarnBerry => ("@yarnpkg/cli-dist", "package/bin/yarn.js"),
            _ => (self.program(), ""),
        };
        let digest = self.digest.as_deref().unwrap_or_default();
        let arguments = [&format!("{package}@{version}"), digest, digested_file];
        let title = format!("install {}", self.description());
        plan.dependencies.push(Step::shell_script(title, INSTALL_SCRIPT, &arguments));
        plan.path_folders.push(PROGRAMS);
    }

    /// Returns the shell line that installs the dependencies. It fails if the lock file is stale.
    pub fn install_line(&self, includes_dev: bool) -> String {
        let is_locked = self.lock_file.is_some();
        let (command, production_flag) = match self.kind {
            Kind::Npm if is_locked => ("npm ci", " --omit=dev"),
            Kind::Npm => ("npm install", " --omit=dev"),
            Kind::Pnpm if is_locked => ("pnpm install --frozen-lockfile", " --prod"),
            Kind::Pnpm => ("pnpm install", " --prod"),
            Kind::YarnClassic if is_locked => ("yarn install --frozen-lockfile", " --production"),
            Kind::YarnClassic => ("yarn install", " --production"),
            // Only a plugin can make it leave packages out.
            Kind::YarnBerry if is_locked => ("yarn install --immutable", ""),
            Kind::YarnBerry => ("yarn install", ""),
        };
        // Caches go in /tmp, so that the layer does not keep them. Yarn Berry runs packages from its cache.
        let cache_flags = match self.kind {
            Kind::Pnpm => " --store-dir /tmp/pnpm --config.cache-dir=/tmp/pnpm-cache --package-import-method copy",
            Kind::YarnClassic => " --cache-folder /tmp/yarn",
            Kind::Npm | Kind::YarnBerry => "",
        };
        format!("{command}{}{cache_flags}", if includes_dev { "" } else { production_flag })
    }
}

/// Splits what follows the `@` of `packageManager` into a version and a digest.
fn parse_pinned(pinned: &str) -> Result<(Option<String>, Option<String>), ConfigError> {
    let (version, digest) = match pinned.split_once('+') {
        Some((version, digest)) => (version, Some(digest)),
        None => (pinned, None),
    };
    let is_digest =
        |digest: &str| ["sha1.", "sha224.", "sha256.", "sha512."].iter().any(|kind| digest.starts_with(kind));
    if version.parse::<nodejs_semver::Version>().is_err() || !digest.is_none_or(is_digest) {
        let cause = "`packageManager` in package.json must be a name and an exact version, such as \"pnpm@10.4.1\"";
        return Err(ConfigError(cause.into()));
    }
    Ok((Some(version.into()), digest.map(String::from)))
}

/// Returns the version of the manager `name` for a project that has no `packageManager`.
fn implied_version(folder: Folder<'_>, package: &Package, name: &str) -> Result<Option<String>, ConfigError> {
    let read = |file| Ok(folder.read_up_to(file, MAX_LOCK_FILE_SIZE)?.map(|text| text.content).unwrap_or_default());
    let version = match name {
        "pnpm" => match package.json["engines"]["pnpm"].as_str() {
            // An open range would bring the newest pnpm, which may not read the lock file.
            Some(range) if range.starts_with(|c: char| c.is_ascii_digit() || "^~".contains(c)) => range,
            _ => pnpm_version(&read("pnpm-lock.yaml")?, &read(PNPM_WORKSPACE)?),
        },
        "yarn" => yarn_version(&read("yarn.lock")?),
        _ => return Ok(None),
    };
    Ok(Some(version.into()))
}

/// Returns the major version of the pnpm that wrote these files.
fn pnpm_version(lock: &str, workspace: &str) -> &'static str {
    let format = lock.lines().find_map(|line| line.strip_prefix("lockfileVersion:")).unwrap_or_default();
    // pnpm 9 and 10 write the same lock file, but only 10 reads settings from the workspace file.
    let mut keys = workspace.lines().filter(|line| line.starts_with(|c: char| c.is_ascii_alphabetic()));
    let has_settings = keys.any(|line| !line.starts_with("packages") && !line.starts_with("catalog"));
    match format.trim_matches([' ', '\'', '"']).split('.').next() {
        Some("5") => "7",
        Some("6") => "8",
        _ if has_settings => "10",
        _ => "9",
    }
}

/// Returns the major version of the Yarn that wrote this lock file.
fn yarn_version(lock: &str) -> &'static str {
    let Some((_, metadata)) = lock.split_once("\n__metadata:\n") else { return "1" };
    match metadata.lines().next().and_then(|line| line.trim().strip_prefix("version: ")) {
        Some("4") => "2",
        Some("5" | "6") => "3",
        _ => "4",
    }
}
