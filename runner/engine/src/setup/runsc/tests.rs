//! Each runsc here is a script that prints a version, and each release is served on loopback.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use sha2::{Digest, Sha512};
use tempfile::TempDir;

use super::*;
use crate::setup::download;

const DEBIAN: &str = "0.0~20240729.0";
const CURRENT: &str = "release-20990105.0";
const NEXT: &str = "release-20990112.0";
/// Nothing listens on this port.
const UNREACHABLE: &str = "http://127.0.0.1:1";
const SERVE: ProgramSearch = ProgramSearch { last_toolkit: None, may_fetch: true, wants_latest: false };
const SETUP: ProgramSearch = ProgramSearch { last_toolkit: None, may_fetch: true, wants_latest: true };

fn script(version: &str) -> String {
    format!("#!/bin/sh\necho runsc version {version}\n")
}

fn write_runsc(folder: &Path, version: &str) -> PathBuf {
    let path = folder.join("runsc");
    fs::create_dir_all(folder).unwrap();
    fs::write(&path, script(version)).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    path
}

fn write_release(folder: &Path, version: &str) -> PathBuf {
    fs::create_dir_all(folder.join(HELPERS)).unwrap();
    fs::write(folder.join(HELPERS).join("gvisor_sentry"), "").unwrap();
    write_runsc(folder, version)
}

fn archive_of(version: &str, names: &[&str]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for name in names {
        let mut header = tar::Header::new_gnu();
        header.set_size(script(version).len() as u64);
        header.set_mode(0o755);
        builder.append_data(&mut header, name, script(version).as_bytes()).unwrap();
    }
    zstd::encode_all(&builder.into_inner().unwrap()[..], 1).unwrap()
}

fn whole_archive(version: &str) -> Vec<u8> {
    archive_of(version, &["runsc", "containerd-shim-runsc-v1", "gvisor-bin/gvisor_sentry"])
}

/// Serves `archive`, with the checksum of `original`, at the paths that gVisor uses.
fn serve(archive: Vec<u8>, original: &[u8]) -> String {
    let checksum = format!("{}  gvisor.tar.zstd\n", hex::encode(Sha512::digest(original)));
    let path = format!("GET /{}/gvisor.tar.zstd", std::env::consts::ARCH);
    download::serve(move |request| match request.strip_prefix(&path) {
        Some(".sha512 HTTP/1.1") => checksum.clone().into(),
        Some(" HTTP/1.1") => archive.clone(),
        _ => b"<Error>NoSuchKey</Error>".into(),
    })
}

fn serve_release(version: &str) -> String {
    serve(whole_archive(version), &whole_archive(version))
}

/// A machine whose cache folder holds Debian's runsc.
struct Machine {
    root: TempDir,
    cache: CacheDir,
    on_path: Option<PathBuf>,
}

impl Machine {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        let cache = CacheDir(root.path().join("cache"));
        write_runsc(&cache.0, DEBIAN);
        Self { root, cache, on_path: None }
    }

    async fn choose(&self, release_url: &str, search: ProgramSearch) -> Runsc {
        let on_path = self.on_path.clone();
        let cache = self.cache.clone();
        let release_url = release_url.to_owned();
        crate::blocking(move || choose(on_path, &cache, &release_url, &search)).await.unwrap()
    }
}

#[test]
fn only_builds_from_2024_07_on_will_do() {
    assert_eq!(parse_version("runsc version 0.0~20240729.0\nspec: 1.0.2-dev\n").unwrap(), (DEBIAN.into(), 20240729));
    assert!(parse_version("runsc version release-20250113.0\n").is_ok());
    assert!(parse_version("runsc version 0.0~20221219.0\n").unwrap_err().to_string().contains("older than 2024-07"));
    assert!(parse_version("runsc version VERSION_MISSING\n").is_err());
}

#[tokio::test]
async fn an_old_runsc_in_the_cache_or_on_path_gives_way_to_the_current_release() {
    let mut machine = Machine::new();
    machine.on_path = Some(write_runsc(&machine.root.path().join("bin"), DEBIAN));
    let runsc = machine.choose(&serve_release(CURRENT), SERVE).await;
    assert_eq!((&*runsc.version, runsc.warning()), (CURRENT, None));
}

#[tokio::test]
async fn a_release_comes_with_its_helper_programs() {
    let machine = Machine::new();
    let runsc = machine.choose(&serve_release(CURRENT), SERVE).await;
    let helper = runsc.path.with_file_name("gvisor-bin/gvisor_sentry");
    assert_ne!(helper.metadata().unwrap().permissions().mode() & 0o100, 0);
}

#[tokio::test]
async fn the_old_runsc_is_used_with_a_warning_if_the_release_is_out_of_reach() {
    let runsc = Machine::new().choose(UNREACHABLE, SERVE).await;
    let warning = runsc.warning().unwrap();
    assert_eq!(runsc.version, DEBIAN);
    assert!(warning.contains("lacks security fixes") && warning.contains(UNREACHABLE), "{warning}");
}

#[tokio::test]
async fn a_release_that_does_not_match_its_checksum_is_not_kept() {
    let machine = Machine::new();
    let runsc = machine.choose(&serve(whole_archive(NEXT), &whole_archive(CURRENT)), SERVE).await;
    assert!(runsc.warning().is_some_and(|warning| warning.contains("does not match its checksum")), "{runsc:?}");
    assert!(release::cached(&machine.cache).is_empty());
}

#[tokio::test]
async fn a_release_without_helper_programs_is_not_kept() {
    let machine = Machine::new();
    let archive = archive_of(CURRENT, &["runsc"]);
    let runsc = machine.choose(&serve(archive.clone(), &archive), SERVE).await;
    assert!(runsc.warning().is_some_and(|warning| warning.contains("it has no gvisor-bin")), "{runsc:?}");
    assert!(release::cached(&machine.cache).is_empty());
}

#[tokio::test]
async fn a_runsc_that_lacks_its_helper_programs_is_not_preferred_to_one_that_works() {
    let mut machine = Machine::new();
    machine.on_path = Some(write_runsc(&machine.root.path().join("bin"), CURRENT));
    assert_eq!(machine.choose(UNREACHABLE, SERVE).await.version, DEBIAN);
}

#[tokio::test]
async fn a_safe_release_on_path_is_used_as_it_is() {
    let mut machine = Machine::new();
    machine.on_path = Some(write_release(&machine.root.path().join("bin"), CURRENT));
    assert_eq!(machine.choose(&serve_release(NEXT), SETUP).await.version, CURRENT);
}

#[tokio::test]
async fn a_data_dirs_own_copy_is_preferred_to_an_older_runsc() {
    let machine = Machine::new();
    let toolkit = machine.root.path().join("toolkit");
    write_release(&toolkit, CURRENT);
    assert_eq!(
        machine.choose(UNREACHABLE, ProgramSearch { last_toolkit: Some(toolkit), ..SERVE }).await.version,
        CURRENT
    );
}

#[tokio::test]
async fn only_setup_replaces_a_safe_release_with_a_newer_one() {
    let machine = Machine::new();
    machine.choose(&serve_release(CURRENT), SERVE).await;
    assert_eq!(machine.choose(&serve_release(NEXT), SERVE).await.version, CURRENT);
    assert_eq!(machine.choose(&serve_release(NEXT), SETUP).await.version, NEXT);
    assert_eq!(release::cached(&machine.cache).len(), 1);
}

#[tokio::test]
async fn a_damaged_release_in_the_cache_is_fetched_again() {
    let machine = Machine::new();
    let url = serve_release(CURRENT);
    fs::remove_dir_all(machine.choose(&url, SERVE).await.path.with_file_name(HELPERS)).unwrap();
    assert_eq!(machine.choose(&url, SERVE).await.version, CURRENT);
}
