//! Finds out what the copies of a base snapshot would share, if it were taken with the program running.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;

use hearth_link::hooks::{Finding, MAX_FINDINGS, MAX_TEXT_CHARACTERS};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::process::Pid;

use super::path_of;
use super::protocol::{FINDINGS_FILE, HARMLESS_FOLDER};
use crate::procfs;

const MAX_FINDINGS_BYTES: u64 = 64 << 10;
const DEVICES: [&str; 2] = ["/dev/random", "/dev/urandom"];

/// Shells, launchers and small tools. They need no hook, as they draw random values only to name temporary files.
const LAUNCHERS: &str = "ash bash cat catatonit dash doas dumb-init env flock gosu ksh mktemp nice nohup pnpm runuser sed \
                         setpriv setsid sh sleep stdbuf su su-exec sudo tail tee time timeout tini tini-static uv uvx \
                         xargs zsh";

/// Collects the hooks' reports. The hooks report for as long as this exists.
pub struct Monitor {
    findings: File,
    /// An inotify queue. It gets an event for each read of one of `DEVICES` and each change in `HARMLESS_FOLDER`, in
    /// the order in which they happen.
    events: OwnedFd,
}

impl Monitor {
    /// Creates the file and the folder that the hooks write to. Any user may write there, but only root may read.
    pub fn begin() -> io::Result<Self> {
        let findings = File::create_new(path_of(FINDINGS_FILE))?;
        findings.set_permissions(Permissions::from_mode(0o622))?;

        let harmless = path_of(HARMLESS_FOLDER);
        fs::create_dir(harmless)?;
        fs::set_permissions(harmless, Permissions::from_mode(0o733))?;

        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        inotify::add_watch(&events, harmless, WatchFlags::CREATE | WatchFlags::DELETE)?;
        for device in DEVICES {
            inotify::add_watch(&events, device, WatchFlags::ACCESS)?;
        }
        Ok(Self { findings, events })
    }

    /// Returns the findings so far. `reseeded` lists the processes that have shown that their hooks work. This consumes
    /// the reports, so a second call does not return them again.
    pub fn findings(&self, reseeded: &[Pid]) -> Vec<Finding> {
        let mut findings = Vec::new();
        let unhooked = procfs::processes().filter(|process| !reseeded.contains(process));
        if let Some(name) = unhooked.filter_map(procfs::program_name).find(|name| !is_launcher(name)) {
            findings.push(Finding::CannotReseed(shorten(&name)));
        }

        let mut reports = Vec::new();
        let _ = (&self.findings).take(MAX_FINDINGS_BYTES).read_to_end(&mut reports);
        findings.extend(String::from_utf8_lossy(&reports).lines().filter_map(parse_report));
        if self.has_read_a_device() {
            findings.push(Finding::ReadRandomDevice);
        }

        // A restore hook goes first, so that it is never cut off. The sort is stable, so the draws keep their order.
        findings.sort_by_key(|finding| *finding != Finding::RestoreHook);
        findings.truncate(MAX_FINDINGS);
        findings
    }

    /// Returns whether a process has read one of `DEVICES`. A read does not count while a hook has an entry, called a
    /// mark, in `HARMLESS_FOLDER`.
    fn has_read_a_device(&self) -> bool {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(&self.events, &mut buffer);
        let mut marks = 0;
        while let Ok(event) = events.next() {
            match event.events() {
                flags if flags.contains(ReadFlags::CREATE) => marks += 1,
                flags if flags.contains(ReadFlags::DELETE) => marks -= 1,
                flags if flags.contains(ReadFlags::ACCESS) && marks > 0 => {}
                // This is an unmarked read, or an event such as an overflow of the queue, which may hide one.
                _ => return true,
            }
        }
        false
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let _ = fs::remove_file(path_of(FINDINGS_FILE));
        let _ = fs::remove_dir(path_of(HARMLESS_FOLDER));
    }
}

fn is_launcher(name: &str) -> bool {
    LAUNCHERS.split_whitespace().any(|launcher| launcher == name)
}

fn shorten(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARACTERS).collect()
}

/// Parses one line of the findings file, which has the form `KIND TEXT`.
fn parse_report(line: &str) -> Option<Finding> {
    match line.split_once(' ')? {
        ("draw", site) => Some(Finding::Draw(shorten(site))),
        ("program", name) if !is_launcher(name) => Some(Finding::DrawByProgram(shorten(name))),
        ("generator", library) => Some(Finding::CannotReseed(shorten(library))),
        ("restore-hook", _) => Some(Finding::RestoreHook),
        _ => None,
    }
}
