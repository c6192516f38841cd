//! Finds out what the copies of a base snapshot would share, if it were taken with the program running.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;

use hearth_link::hooks::{Finding, MAX_FINDINGS, MAX_TEXT_CHARACTERS};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::process::Pid;

use super::path_of;
use super::protocol::FINDINGS_FILE;
use crate::procfs;

const MAX_FINDINGS_BYTES: u64 = 64 << 10;
const DEVICES: [&str; 2] = ["/dev/random", "/dev/urandom"];

/// Shells, launchers and small tools. They need no hook, and their own draws are names of temporary files.
const LAUNCHERS: &str = "ash bash cat catatonit dash doas dumb-init env flock gosu ksh mktemp nice nohup pnpm runuser sed \
                         setpriv setsid sh sleep stdbuf su su-exec sudo tail tee time timeout tini tini-static uv uvx \
                         xargs zsh";

/// The hooks report for as long as this exists.
pub struct Monitor {
    findings: File,
    /// It has an event once any process has read one of `DEVICES`.
    device_reads: OwnedFd,
}

impl Monitor {
    pub fn begin() -> io::Result<Self> {
        let findings = File::create_new(path_of(FINDINGS_FILE))?;
        findings.set_permissions(Permissions::from_mode(0o622))?;
        let device_reads = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        for device in DEVICES {
            inotify::add_watch(&device_reads, device, WatchFlags::ACCESS | WatchFlags::ONESHOT)?;
        }
        Ok(Self { findings, device_reads })
    }

    /// `reseeded` are the processes that have shown that their hooks work.
    pub fn findings(&self, reseeded: &[Pid]) -> Vec<Finding> {
        let unhooked = procfs::processes().filter(|process| !reseeded.contains(process));
        let unhooked = unhooked.filter_map(procfs::program_name).filter(|name| !is_launcher(name));
        let mut findings: Vec<_> = unhooked.map(|name| Finding::CannotReseed(shorten(&name))).take(1).collect();

        let mut reports = Vec::new();
        let _ = (&self.findings).take(MAX_FINDINGS_BYTES).read_to_end(&mut reports);
        findings.extend(String::from_utf8_lossy(&reports).lines().filter_map(parse_report));
        if rustix::io::read(&self.device_reads, &mut [0; 256]).is_ok() {
            findings.push(Finding::ReadRandomDevice);
        }
        // The sort is stable, so the first draw stays first.
        findings.sort_by_key(|finding| *finding != Finding::RestoreHook);
        findings.truncate(MAX_FINDINGS);
        findings
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let _ = fs::remove_file(path_of(FINDINGS_FILE));
    }
}

fn is_launcher(name: &str) -> bool {
    LAUNCHERS.split_whitespace().any(|launcher| launcher == name)
}

fn shorten(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARACTERS).collect()
}

fn parse_report(line: &str) -> Option<Finding> {
    match line.split_once(' ')? {
        ("draw", site) => Some(Finding::Draw(shorten(site))),
        ("program", name) if !is_launcher(name) => Some(Finding::DrawByProgram(shorten(name))),
        ("generator", library) => Some(Finding::CannotReseed(shorten(library))),
        ("restore-hook", _) => Some(Finding::RestoreHook),
        _ => None,
    }
}
