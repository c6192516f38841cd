//! Chooses the `runsc` that sandboxes run on.
//!
//! If the machine has a runsc with gVisor's security fixes, that is used. Otherwise the current release is fetched.
//! Only if that fails is an older runsc used, such as Debian's, and the operator is then warned.

mod release;
#[cfg(test)]
mod tests;

use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use hearth_model::config::GvisorSettings;
use hearth_templates::apt::Mirror;

use super::cache_dir::CacheDir;
use super::progress::progress;
use super::search::{ProgramSearch, on_path};
use crate::storage::files_in;

/// The folder beside runsc that holds its helper programs, gVisor's kernel among them.
pub const HELPERS: &str = "gvisor-bin";
/// The oldest release that works. Older ones write a checkpoint as one compressed stream, with no pages to compare.
const OLDEST: u32 = 20240701;
/// From this release on, runsc starts no sandbox without its helper programs.
const NEEDS_HELPERS: u32 = 20260831;
/// In older releases, sandboxed code may take over gVisor's kernel (CVE-2026-95702). Raise this with each such fix.
const OLDEST_SAFE: u32 = 20260831;
/// The name that Debian's runsc has in the cache folder.
const DEBIANS_RUNSC: &str = "runsc";
const BUSY_RETRIES: usize = 100;
const BUSY_RETRY_EVERY: Duration = Duration::from_millis(10);

/// A runsc that can run Hearth's sandboxes.
#[derive(Debug, Clone)]
pub struct Runsc {
    pub path: PathBuf,
    pub version: String,
    /// The date in its version, as in 20240729.
    date: u32,
    /// Tells the operator how to get a current runsc. It is shown only if this one lacks security fixes.
    advice: String,
}

impl Runsc {
    /// Returns the runsc that the settings name, or else the best one to be had. A download takes a minute or so, so
    /// call this on one of tokio's blocking threads.
    pub fn find(cache: &CacheDir, settings: &GvisorSettings, search: &ProgramSearch) -> anyhow::Result<Self> {
        if let Some(named) = &settings.binary {
            let runsc = Self::at(named).context("cannot use `gvisor.binary`")?;
            return Ok(Self {
                advice: "Name a current one in `gvisor.binary`, or remove that setting".into(),
                ..runsc
            });
        }
        choose(on_path("runsc"), cache, settings.release_url.as_deref().unwrap_or(release::LATEST), search)
    }

    /// Fails unless the program at `path` can run Hearth's sandboxes.
    fn at(path: &Path) -> anyhow::Result<Self> {
        let output = ask_version(path).with_context(|| format!("cannot run {}", path.display()))?;
        let (version, date) = parse_version(&String::from_utf8_lossy(&output.stdout))?;
        ensure!(
            date < NEEDS_HELPERS || !helpers_of(path)?.is_empty(),
            "version {version} starts no sandbox without the folder {HELPERS} of its release beside it"
        );
        Ok(Self { path: path.into(), version, date, advice: "Run `hearth setup` to fetch the current release".into() })
    }

    fn is_safe(&self) -> bool {
        self.date >= OLDEST_SAFE
    }

    pub fn warning(&self) -> Option<String> {
        let Self { version, advice, .. } = self;
        (!self.is_safe()).then(|| format!("runsc {version} lacks security fixes of gVisor {OLDEST_SAFE}. {advice}"))
    }
}

/// Returns the name and the path of each helper program. If `runsc` is a symbolic link, this looks beside the link and
/// then beside its target, as runsc itself does.
pub fn helpers_of(runsc: &Path) -> io::Result<Vec<(String, PathBuf)>> {
    let folders = [runsc.with_file_name(HELPERS), runsc.canonicalize()?.with_file_name(HELPERS)];
    match folders.iter().find(|folder| folder.is_dir()) {
        Some(folder) => files_in(folder),
        None => Ok(Vec::new()),
    }
}

/// Picks a runsc as the module's comment describes. `installed` is the one on `PATH`.
fn choose(
    installed: Option<PathBuf>,
    cache: &CacheDir,
    release_url: &str,
    search: &ProgramSearch,
) -> anyhow::Result<Runsc> {
    let mut candidates = Vec::new();
    let mut problem = "runsc is not found".to_owned();
    match installed.as_deref().map(Runsc::at) {
        Some(Ok(runsc)) if runsc.is_safe() => return Ok(runsc),
        Some(Ok(runsc)) => candidates.push(runsc),
        Some(Err(error)) => {
            problem = format!("the runsc on PATH will not do: {error:#}");
            if search.may_fetch {
                progress(&problem);
            }
        }
        None => {}
    }

    let releases = release::cached(cache).into_iter().map(|folder| folder.join("runsc"));
    let others = releases.chain([cache.0.join(DEBIANS_RUNSC)]).chain(search.in_last_toolkit("runsc"));
    candidates.extend(others.filter_map(|path| Runsc::at(&path).ok()));
    let at_hand = newest(candidates);
    if !search.may_fetch || (at_hand.as_ref().is_some_and(Runsc::is_safe) && !search.wants_latest) {
        return at_hand.with_context(|| format!("{problem}; run `hearth setup`"));
    }

    match release::fetch(cache, release_url) {
        Ok(runsc) => Ok(Runsc { advice: "Name a current release in `gvisor.release_url`".into(), ..runsc }),
        Err(error) => fall_back(at_hand, cache, &format!("gVisor's current release could not be fetched: {error:#}")),
    }
}

/// Returns the best runsc on the machine, or else Debian's. `failure` says why the current release is not used.
fn fall_back(at_hand: Option<Runsc>, cache: &CacheDir, failure: &str) -> anyhow::Result<Runsc> {
    let way_out = format!("Put a release's `runsc` and `{HELPERS}` on PATH, or name a mirror in `gvisor.release_url`");
    let fallback = match at_hand {
        Some(runsc) => runsc,
        None => {
            let fetched =
                cache.get_or_make(cache.0.join(DEBIANS_RUNSC), |path| Runsc::at(path).is_ok(), fetch_from_debian);
            fetched.and_then(|path| Runsc::at(&path)).map_err(|error| {
                anyhow::anyhow!("cannot get runsc. {way_out}.\n- {failure}\n- Debian's could not either: {error:#}")
            })?
        }
    };
    if fallback.is_safe() {
        progress(&format!("keeping runsc {}, as {failure}", fallback.version));
    }
    Ok(Runsc { advice: format!("It is used because {failure}. {way_out}"), ..fallback })
}

/// Returns the newest candidate. Of several with the same date, the first wins.
fn newest(candidates: Vec<Runsc>) -> Option<Runsc> {
    candidates.into_iter().min_by_key(|runsc| std::cmp::Reverse(runsc.date))
}

/// Runs `runsc --version`, and retries for up to a second if the file is busy. A program that was just written cannot
/// run while a child that another thread has forked still holds the descriptor which it was written through.
fn ask_version(runsc: &Path) -> io::Result<Output> {
    let ask = || Command::new(runsc).arg("--version").output();
    for _ in 0..BUSY_RETRIES {
        match ask() {
            Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy => {
                std::thread::sleep(BUSY_RETRY_EVERY);
            }
            outcome => return outcome,
        }
    }
    ask()
}

/// Returns the version and its date, from `runsc version release-20240729.0` or from Debian's
/// `runsc version 0.0~20240729.0`.
fn parse_version(output: &str) -> anyhow::Result<(String, u32)> {
    let version = output.lines().next().and_then(|line| line.strip_prefix("runsc version ")).unwrap_or_default();
    let date = version.split(|c: char| !c.is_ascii_digit()).find(|digits| digits.len() == 8);
    match date.and_then(|date| date.parse::<u32>().ok()) {
        Some(date @ OLDEST..) => Ok((version.into(), date)),
        Some(_) => bail!("version {version} is older than 2024-07"),
        None => bail!("its version has no date, so it may be older than 2024-07"),
    }
}

/// Unpacks Debian's package of runsc into `scratch`, and returns the program's path.
fn fetch_from_debian(scratch: &Path) -> anyhow::Result<PathBuf> {
    let mirror = Mirror::configured().context("this machine has no Debian mirror")?;
    let mut suites = [mirror.suite.clone(), format!("{}-backports", mirror.suite)];
    // Debian 12 and earlier have a new enough build only in their backports.
    if ["bullseye", "bookworm"].contains(&mirror.suite.as_str()) {
        suites.reverse();
    }
    let mut failures = Vec::new();
    for suite in suites {
        progress(&format!("fetching runsc from Debian's {suite}"));
        let unpacked = mirror.unpack(&suite, "runsc", &scratch.join(&suite));
        match unpacked.map_err(Into::into).and_then(|root| Runsc::at(&root.join("usr/bin/runsc"))) {
            Ok(runsc) => return Ok(runsc.path),
            Err(error) => failures.push(format!("{suite}: {error:#}")),
        }
    }
    bail!("{}", failures.join("; "))
}
