//! Finds or fetches Firecracker, its jailer and a kernel.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail, ensure};
use hearth_model::config::FirecrackerSettings;
use hearth_runtime::firecracker::{FIRECRACKER, INITRAMFS, JAILER, KERNEL};
use hearth_templates::archive::{
    Bounds, Content, {self},
};
use hearth_templates::kernel;
use sha2::{Digest, Sha256};

use super::{CacheDir, Supply, download, on_path, progress};

/// The release that Hearth is tested with.
const PINNED: &str = "v1.16.1";
const PINNED_SHA256: &str = "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6";
const RELEASES: &str = "https://github.com/firecracker-microvm/firecracker/releases/download";
/// In a toolkit, so that it can be put together with a later guest.
const MODULES_ARCHIVE: &str = "modules.cpio";
const WAY_OUT: &str = "run `hearth setup --runtime firecracker`";

#[derive(Clone)]
pub struct Parts {
    pub firecracker: PathBuf,
    pub version: String,
    /// Only root has a use for it.
    jailer: Option<PathBuf>,
    pub kernel: PathBuf,
    /// A folder, or an archive from an earlier toolkit.
    modules: Option<PathBuf>,
}

/// Returns the version, unless it is known to be bad.
fn check(program: &Path) -> anyhow::Result<String> {
    let output = Command::new(program).arg("--version").output().context("it is not a program that can be run");
    let judged = output.and_then(|output| judge(&String::from_utf8_lossy(&output.stdout)));
    judged.with_context(|| format!("cannot use {}", program.display()))
}

/// Takes `Firecracker v1.16.1` and `Jailer v1.17.0-dev`.
fn judge(output: &str) -> anyhow::Result<String> {
    let version = output.split_whitespace().nth(1).unwrap_or_default();
    let numbers = version.trim_start_matches('v').split(['.', '-']).map_while(|part| part.parse::<u32>().ok());
    match numbers.take(3).collect::<Vec<_>>()[..] {
        [1, 16, 0] => bail!("in {version}, vsock can be dead after a restore; use {PINNED} or later"),
        [0, _, _] | [1, 0..=14, _] => bail!("in {version}, diff snapshots can be corrupt; use {PINNED} or later"),
        [_, _, _] => Ok(version.into()),
        _ => bail!("it does not tell a version of Firecracker"),
    }
}

impl Parts {
    /// The settings come first, then `PATH`, the cache folder and the data dir's last toolkit. Blocks.
    pub fn gather(cache: &CacheDir, settings: &FirecrackerSettings, supply: &Supply) -> anyhow::Result<Self> {
        let firecracker = Self::program(cache, settings, supply)?;
        let version = check(&firecracker)?;
        let jailer =
            rustix::process::geteuid().is_root().then(|| jailer(&firecracker, &version, settings)).transpose()?;
        let cached = cache.0.join("kernel");
        let (kernel, modules) = match (&settings.kernel, supply.kept(KERNEL)) {
            (Some(kernel), _) => (kernel.clone(), settings.modules.clone()),
            (None, Some(kept)) if !cached.exists() => (kept, supply.kept(MODULES_ARCHIVE)),
            (None, _) => {
                ensure!(supply.may_fetch || cached.exists(), "there is no kernel for microVMs; {WAY_OUT}");
                let fetch = |scratch: &Path| Ok(kernel::fetch(scratch, &progress)?);
                let folder = cache.produce(cached, Path::exists, fetch);
                let folder = folder.context("cannot get Debian's cloud kernel; name one in `firecracker.kernel`")?;
                (folder.join(kernel::IMAGE), Some(folder.join(kernel::MODULES_FOLDER)))
            }
        };
        Ok(Self { firecracker, version, jailer, kernel, modules })
    }

    pub fn program(cache: &CacheDir, settings: &FirecrackerSettings, supply: &Supply) -> anyhow::Result<PathBuf> {
        if let Some(named) = &settings.binary {
            return Ok(named.clone());
        }
        let cached = cache.0.join(format!("{FIRECRACKER}-{PINNED}"));
        let installed = on_path(FIRECRACKER);
        let candidates = installed.iter().cloned().chain([cached.join(FIRECRACKER)]).chain(supply.kept(FIRECRACKER));
        if let Some(found) = candidates.into_iter().find(|program| check(program).is_ok()) {
            return Ok(found);
        }
        let lack = installed.and_then(|program| check(&program).err()).map(|unfit| format!("{unfit:#}"));
        let lack = lack.unwrap_or("there is no `firecracker` on PATH".into());
        ensure!(supply.may_fetch, "{lack}; {WAY_OUT}");
        progress(&format!("{lack}; fetching {PINNED} from its releases"));
        let url = format!("{RELEASES}/{PINNED}/firecracker-{PINNED}-x86_64.tgz");
        let folder = cache.produce(cached, Path::exists, |scratch| fetch(&url, PINNED_SHA256, scratch));
        Ok(folder
            .context("cannot get Firecracker; put it on PATH, or name it in `firecracker.binary`")?
            .join(FIRECRACKER))
    }

    /// Blocks.
    pub fn copy_to(&self, toolkit: &Path, guest: &[u8]) -> anyhow::Result<()> {
        fs::copy(&self.firecracker, toolkit.join(FIRECRACKER))?;
        if let Some(jailer) = &self.jailer {
            fs::copy(jailer, toolkit.join(JAILER))?;
        }
        let image = kernel::elf_image(&self.kernel);
        fs::write(
            toolkit.join(KERNEL),
            image.with_context(|| format!("cannot use the kernel {}", self.kernel.display()))?,
        )?;
        let modules = match self.modules.as_deref() {
            Some(archive) if archive.ends_with(MODULES_ARCHIVE) => fs::read(archive)?,
            folder => kernel::modules_archive(folder)
                .context("cannot read the kernel's modules; see `firecracker.modules`")?,
        };
        fs::write(toolkit.join(MODULES_ARCHIVE), &modules)?;
        Ok(fs::write(toolkit.join(INITRAMFS), kernel::initramfs(modules, guest))?)
    }
}

/// A release has it beside Firecracker, under a name of the same form.
fn jailer(firecracker: &Path, version: &str, settings: &FirecrackerSettings) -> anyhow::Result<PathBuf> {
    let name = firecracker.file_name().unwrap_or_default().to_string_lossy();
    let beside = firecracker.with_file_name(format!("{JAILER}{}", name.strip_prefix(FIRECRACKER).unwrap_or_default()));
    let jailer = settings.jailer.clone().or(Some(beside).filter(|path| path.is_file())).or_else(|| on_path(JAILER));
    let jailer = jailer.with_context(|| {
        format!(
            "root runs Firecracker only in its jailer; put `jailer` beside {}, or name it in `firecracker.jailer`",
            firecracker.display()
        )
    })?;
    let found = check(&jailer).context("name a jailer that works in `firecracker.jailer`")?;
    ensure!(found == version, "{} is {found} and Firecracker is {version}; use those of one release", jailer.display());
    Ok(jailer)
}

/// Returns a folder with both programs, only if the release matches its checksum.
fn fetch(url: &str, sha256: &str, scratch: &Path) -> anyhow::Result<PathBuf> {
    let release = download::get(url, download::RELEASE_TIMEOUT)?;
    ensure!(hex::encode(Sha256::digest(&release)) == sha256, "{url} does not match its checksum");
    let [packed, unpacked, programs] = ["packed", "unpacked", "programs"].map(|name| scratch.join(name));
    fs::write(&packed, release)?;
    archive::unpack(&packed, &unpacked, Content::Code { owner: 0 }, Bounds { bytes: 1 << 30, entries: 1000 })?;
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
    fn versions_with_known_faults_are_refused() {
        for good in ["v1.15.0", "v1.16.1", "v1.17.0-dev", "v2.0.0"] {
            assert_eq!(judge(&format!("Firecracker {good}\n\nmore")).unwrap(), good);
        }
        for (bad, cause) in [("v1.16.0", "vsock can be dead"), ("v1.14.4", "can be corrupt"), ("", "does not tell")] {
            assert!(judge(&format!("Firecracker {bad}")).unwrap_err().to_string().contains(cause), "{bad}");
        }
    }

    #[tokio::test]
    async fn a_release_is_unpacked_only_if_it_is_the_pinned_one() {
        let mut builder = tar::Builder::new(Vec::new());
        for name in [FIRECRACKER, JAILER] {
            let mut header = tar::Header::new_gnu();
            header.set_size(name.len() as u64);
            builder
                .append_data(&mut header, format!("release-v1.16.1-x86_64/{name}-v1.16.1-x86_64"), name.as_bytes())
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
