//! Finds or fetches Firecracker, its jailer and a guest kernel.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail, ensure};
use hearth_model::config::FirecrackerSettings;
use hearth_runtime::firecracker::{FIRECRACKER, INITRAMFS, JAILER, KERNEL};
use hearth_templates::archive::{self, Bounds, Content};
use hearth_templates::kernel;
use sha2::{Digest, Sha256};

use super::cache_dir::CacheDir;
use super::download;
use super::progress::progress;
use super::search::{ProgramSearch, on_path};
use super::toolkit::{Source, Toolkit};

/// The release that Hearth fetches. `deploy/install-firecracker` names the same.
const PINNED: &str = "v1.16.2";
const PINNED_SHA256: &str = "32e3cdcd4081f91fe2b024a266f57dcb3b4e5fec5033e0cb22467ad7f7820bda";
const RELEASES_URL: &str = "https://github.com/firecracker-microvm/firecracker/releases/download";
const RELEASE_BOUNDS: Bounds = Bounds { bytes: 1 << 30, entries: 1000 };
/// A toolkit keeps the kernel's modules under this name, so that a later release can combine them with its own guest.
const MODULES_ARCHIVE: &str = "modules.cpio";
const RUN_SETUP: &str = "run `hearth setup --runtime firecracker`";

#[derive(Clone)]
pub struct FirecrackerPrograms {
    pub firecracker: PathBuf,
    pub version: String,
    /// This is `None` unless the server runs as root, as only root can use the jailer.
    jailer: Option<PathBuf>,
    pub kernel: PathBuf,
    /// The kernel's modules, as a folder or as the archive from an earlier toolkit.
    modules: Option<PathBuf>,
}

impl FirecrackerPrograms {
    /// Looks in the settings, and then in `PATH`, the cache folder and the data dir's last toolkit. What is missing is
    /// downloaded if `search` allows that. This function blocks.
    pub fn find(cache: &CacheDir, settings: &FirecrackerSettings, search: &ProgramSearch) -> anyhow::Result<Self> {
        let firecracker = find_firecracker(cache, settings, search)?;
        let version = usable_version(&firecracker)?;
        let is_root = rustix::process::geteuid().is_root();
        let jailer = if is_root { Some(find_jailer(&firecracker, &version, settings)?) } else { None };
        let (kernel, modules) = find_kernel(cache, settings, search)?;
        Ok(Self { firecracker, version, jailer, kernel, modules })
    }

    /// Returns a toolkit. The guest goes into the initramfs, together with the modules. This function blocks.
    pub fn toolkit(&self, guest: &[u8]) -> anyhow::Result<Toolkit> {
        let mut files = BTreeMap::from([(FIRECRACKER.into(), Source::CopyOf(self.firecracker.clone()))]);
        if let Some(jailer) = &self.jailer {
            files.insert(JAILER.into(), Source::CopyOf(jailer.clone()));
        }
        let image = kernel::elf_image(&self.kernel)
            .with_context(|| format!("cannot use the kernel {}", self.kernel.display()))?;
        files.insert(KERNEL.into(), Source::Data(image));

        let modules = match self.modules.as_deref() {
            Some(archive) if archive.ends_with(MODULES_ARCHIVE) => fs::read(archive)?,
            folder => kernel::modules_archive(folder)
                .context("cannot read the kernel's modules; see `firecracker.modules`")?,
        };
        files.insert(MODULES_ARCHIVE.into(), Source::Data(modules.clone()));
        files.insert(INITRAMFS.into(), Source::Data(kernel::initramfs(modules, guest)));
        Ok(Toolkit(files))
    }
}

/// Returns the program that the settings name, or else the first one whose version has no known fault. If there is
/// none, Firecracker is downloaded if `search` allows that.
pub fn find_firecracker(
    cache: &CacheDir,
    settings: &FirecrackerSettings,
    search: &ProgramSearch,
) -> anyhow::Result<PathBuf> {
    if let Some(named) = &settings.binary {
        return Ok(named.clone());
    }
    let cached = cache.0.join(format!("{FIRECRACKER}-{PINNED}"));
    let installed = on_path(FIRECRACKER);
    let candidates = [installed.clone(), Some(cached.join(FIRECRACKER)), search.in_last_toolkit(FIRECRACKER)];
    if let Some(found) = candidates.into_iter().flatten().find(|program| usable_version(program).is_ok()) {
        return Ok(found);
    }

    let problem = match installed.as_deref().map(usable_version) {
        Some(Err(error)) => format!("{error:#}"),
        _ => "there is no `firecracker` on PATH".into(),
    };
    ensure!(search.may_fetch, "{problem}; {RUN_SETUP}");
    progress(&format!("{problem}; fetching {PINNED} from its releases"));
    let url = format!("{RELEASES_URL}/{PINNED}/firecracker-{PINNED}-x86_64.tgz");
    let folder = cache
        .get_or_make(cached, Path::exists, |scratch| fetch(&url, PINNED_SHA256, scratch))
        .context("cannot get Firecracker; put it on PATH, or name it in `firecracker.binary`")?;
    Ok(folder.join(FIRECRACKER))
}

/// Returns the jailer that belongs with `firecracker`. A release has it in the same folder, with the same suffix.
fn find_jailer(firecracker: &Path, version: &str, settings: &FirecrackerSettings) -> anyhow::Result<PathBuf> {
    let name = firecracker.file_name().unwrap_or_default().to_string_lossy();
    let suffix = name.strip_prefix(FIRECRACKER).unwrap_or_default();
    let beside = Some(firecracker.with_file_name(format!("{JAILER}{suffix}"))).filter(|path| path.is_file());
    let Some(jailer) = settings.jailer.clone().or(beside).or_else(|| on_path(JAILER)) else {
        bail!(
            "root runs Firecracker only in its jailer; put `jailer` beside {}, or name it in `firecracker.jailer`",
            firecracker.display()
        );
    };
    let found = usable_version(&jailer).context("name a jailer that works in `firecracker.jailer`")?;
    ensure!(found == version, "{} is {found} and Firecracker is {version}; use those of one release", jailer.display());
    Ok(jailer)
}

/// Returns the guest's kernel and its modules. Unless the settings name a kernel, that is Debian's cloud kernel.
fn find_kernel(
    cache: &CacheDir,
    settings: &FirecrackerSettings,
    search: &ProgramSearch,
) -> anyhow::Result<(PathBuf, Option<PathBuf>)> {
    if let Some(kernel) = &settings.kernel {
        return Ok((kernel.clone(), settings.modules.clone()));
    }
    let cached = cache.0.join("kernel");
    if !cached.exists() {
        if let Some(kernel) = search.in_last_toolkit(KERNEL) {
            return Ok((kernel, search.in_last_toolkit(MODULES_ARCHIVE)));
        }
        ensure!(search.may_fetch, "there is no kernel for microVMs; {RUN_SETUP}");
    }
    let folder = cache
        .get_or_make(cached, Path::exists, |scratch| Ok(kernel::fetch(scratch, &progress)?))
        .context("cannot get Debian's cloud kernel; name one in `firecracker.kernel`")?;
    Ok((folder.join(kernel::IMAGE), Some(folder.join(kernel::MODULES_FOLDER))))
}

/// Asks Firecracker or its jailer for its version, and fails if that has a known fault.
fn usable_version(program: &Path) -> anyhow::Result<String> {
    let cannot_use = || format!("cannot use {}", program.display());
    let output = Command::new(program).arg("--version").output();
    let output = output.context("it is not a program that can be run").with_context(cannot_use)?;
    parse_version(&String::from_utf8_lossy(&output.stdout)).with_context(cannot_use)
}

/// Reads output such as `Firecracker v1.16.1` or `Jailer v1.17.0-dev`, and fails for a version with a known fault.
fn parse_version(output: &str) -> anyhow::Result<String> {
    let version = output.split_whitespace().nth(1).unwrap_or_default();
    let numbers = version.trim_start_matches('v').split(['.', '-']).map_while(|part| part.parse::<u32>().ok());
    match numbers.take(3).collect::<Vec<_>>()[..] {
        [1, 16, 0] => bail!("in {version}, vsock can be dead after a restore; use {PINNED} or later"),
        [0, _, _] | [1, 0..=15, _] => {
            bail!(
                "{version} does not save the register IA32_XSS, so a guest can fault after a restore; use {PINNED} or later"
            )
        }
        [_, _, _] => Ok(version.into()),
        _ => bail!("it does not tell a version of Firecracker"),
    }
}

/// Downloads a release, checks it against `sha256`, and returns a folder with Firecracker and its jailer.
fn fetch(url: &str, sha256: &str, scratch: &Path) -> anyhow::Result<PathBuf> {
    let release = download::get(url, download::RELEASE_TIMEOUT)?;
    ensure!(hex::encode(Sha256::digest(&release)) == sha256, "{url} does not match its checksum");
    let packed = scratch.join("packed");
    let unpacked = scratch.join("unpacked");
    let programs = scratch.join("programs");
    fs::write(&packed, release)?;
    archive::unpack(&packed, &unpacked, Content::Code { owner: 0 }, RELEASE_BOUNDS)?;
    fs::create_dir(&programs)?;
    for name in [FIRECRACKER, JAILER] {
        fs::rename(unpacked.join(format!("release-{PINNED}-x86_64/{name}-{PINNED}-x86_64")), programs.join(name))?;
        fs::File::open(programs.join(name))?.sync_all()?;
    }
    Ok(programs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_without_known_faults_are_accepted() {
        for good in ["v1.16.1", "v1.16.2", "v1.17.0-dev", "v2.0.0"] {
            assert_eq!(parse_version(&format!("Firecracker {good}\n\nmore")).unwrap(), good);
        }
    }

    #[test]
    fn versions_with_known_faults_are_refused() {
        for (bad, cause) in [("v1.16.0", "vsock can be dead"), ("v1.15.1", "IA32_XSS"), ("", "does not tell")] {
            assert!(parse_version(&format!("Firecracker {bad}")).unwrap_err().to_string().contains(cause), "{bad}");
        }
    }

    #[test]
    fn the_container_image_gets_the_pinned_release() {
        let script = include_str!("../../../../deploy/install-firecracker");
        assert!(script.contains(&format!("\nversion={PINNED}\n")) && script.contains(PINNED_SHA256));
        assert!(include_str!("../../../../deploy/Dockerfile").contains("RUN install-firecracker /usr/local/bin"));
    }

    #[tokio::test]
    async fn a_release_is_unpacked_only_if_it_is_the_pinned_one() {
        let mut builder = tar::Builder::new(Vec::new());
        for name in [FIRECRACKER, JAILER] {
            let mut header = tar::Header::new_gnu();
            header.set_size(name.len() as u64);
            builder
                .append_data(&mut header, format!("release-{PINNED}-x86_64/{name}-{PINNED}-x86_64"), name.as_bytes())
                .unwrap();
        }
        let release = builder.into_inner().unwrap();
        let genuine = hex::encode(Sha256::digest(&release));
        let url = download::serve(move |_| release.clone());
        crate::blocking(move || {
            let scratch = tempfile::TempDir::new().unwrap();
            assert!(fetch(&url, PINNED_SHA256, scratch.path()).unwrap_err().to_string().contains("does not match"));
            assert_eq!(fs::read(fetch(&url, &genuine, scratch.path()).unwrap().join(JAILER)).unwrap(), b"jailer");
        })
        .await;
    }
}
