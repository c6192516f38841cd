//! Finds or fetches a `runsc` that can do the job.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail, ensure};
use hearth_templates::apt::Mirror;
use sha2::{Digest, Sha512};

use super::{CacheDir, Supply, download, on_path, progress};

/// Older builds write a checkpoint as one compressed stream, with no pages to compare.
const OLDEST: u32 = 20240701;
/// The build that Debian ships, and that Hearth is tested with.
const RELEASE: &str = "https://storage.googleapis.com/gvisor/releases/release/20240729";

/// From `PATH`, the cache folder or the data dir's last toolkit. Blocks, for a minute or so if it has to download.
pub fn gather(cache: &CacheDir, supply: &Supply) -> anyhow::Result<PathBuf> {
    let (installed, cached) = (on_path("runsc"), cache.0.join("runsc"));
    let mut candidates = installed.iter().cloned().chain([cached.clone()]).chain(supply.kept("runsc"));
    if let Some(found) = candidates.find(|path| check(path).is_ok()) {
        return Ok(found);
    }
    let unfit =
        installed.and_then(|path| check(&path).err()).map(|unfit| format!("the runsc on PATH will not do: {unfit}"));
    ensure!(supply.may_fetch, "{}; run `hearth setup`", unfit.as_deref().unwrap_or("runsc is not found"));
    unfit.inspect(|unfit| progress(unfit));
    cache.produce(cached, |path| check(path).is_ok(), fetch)
}

/// Returns the version, if it is new enough.
pub fn check(runsc: &Path) -> anyhow::Result<String> {
    let output =
        Command::new(runsc).arg("--version").output().with_context(|| format!("cannot run {}", runsc.display()))?;
    judge(&String::from_utf8_lossy(&output.stdout))
}

/// Takes `runsc version release-20240729.0`, and Debian's `runsc version 0.0~20240729.0`.
fn judge(output: &str) -> anyhow::Result<String> {
    let version = output.lines().next().and_then(|line| line.strip_prefix("runsc version ")).unwrap_or_default();
    let date = version.split(|c: char| !c.is_ascii_digit()).find(|digits| digits.len() == 8);
    match date.and_then(|date| date.parse::<u32>().ok()) {
        Some(OLDEST..) => Ok(version.into()),
        Some(_) => bail!("version {version} is older than 2024-07"),
        None => bail!("its version has no date, so it may be older than 2024-07"),
    }
}

/// Tries each source in turn. Call it on one of tokio's blocking threads.
fn fetch(scratch: &Path) -> anyhow::Result<PathBuf> {
    let mut failures = String::new();
    if let Some(mirror) = Mirror::configured() {
        // Debian 12 and earlier have a new enough build only in their backports.
        let mut suites = [mirror.suite.clone(), format!("{}-backports", mirror.suite)];
        suites.rotate_left(usize::from(["bullseye", "bookworm"].contains(&&*mirror.suite)));
        for suite in suites {
            progress(&format!("fetching runsc from Debian's {suite}"));
            let unpacked = mirror.unpack(&suite, "runsc", &scratch.join(&suite)).map(|root| root.join("usr/bin/runsc"));
            match unpacked.map_err(Into::into).and_then(|runsc| check(&runsc).map(|_| runsc)) {
                Ok(runsc) => return Ok(runsc),
                Err(error) => failures += &format!("\n- Debian's {suite}: {error:#}"),
            }
        }
    }
    progress("fetching runsc from gVisor's releases");
    let runsc = scratch.join("runsc");
    let url = format!("{RELEASE}/{}/runsc", std::env::consts::ARCH);
    match download(&url, &runsc).and_then(|()| check(&runsc)) {
        Ok(_) => Ok(runsc),
        Err(error) => bail!(
            "cannot get runsc; put one from 2024-07 or later on PATH. These failed:{failures}\n- gVisor's releases: {error:#}"
        ),
    }
}

/// Writes the program only if it matches the SHA-512 that is published beside it.
fn download(url: &str, target: &Path) -> anyhow::Result<()> {
    let (checksum, program) = (download::get(&format!("{url}.sha512"))?, download::get(url)?);
    ensure!(
        checksum.starts_with(hex::encode(Sha512::digest(&program)).as_bytes()),
        "{url} does not match its checksum"
    );
    fs::write(target, program)?;
    Ok(fs::set_permissions(target, Permissions::from_mode(0o755))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_builds_from_2024_07_on_will_do() {
        assert_eq!(judge("runsc version 0.0~20240729.0\nspec: 1.0.2-dev\n").unwrap(), "0.0~20240729.0");
        assert!(judge("runsc version release-20250113.0\n").is_ok());
        assert!(judge("runsc version 0.0~20221219.0\n").unwrap_err().to_string().contains("older than 2024-07"));
        assert!(judge("runsc version VERSION_MISSING\n").is_err());
    }

    /// Serves `program` with the checksum of `original`.
    fn release(program: &'static str, original: &'static str) -> String {
        let checksum = format!("{}  runsc\n", hex::encode(Sha512::digest(original)));
        download::serve(move |request| if request.contains(".sha512") { &checksum } else { program }.into()) + "/runsc"
    }

    #[tokio::test]
    async fn a_download_is_kept_only_if_its_checksum_matches() {
        crate::blocking(|| {
            let folder = tempfile::TempDir::new().unwrap();
            let target = folder.path().join("runsc");
            let error = download(&release("tampered", "genuine"), &target).unwrap_err();
            assert!(error.to_string().contains("does not match its checksum") && !target.exists(), "{error:#}");
            download(&release("genuine", "genuine"), &target).unwrap();
            assert_eq!(fs::read_to_string(target).unwrap(), "genuine");
        })
        .await;
    }
}
