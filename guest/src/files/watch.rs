//! Reports the changes in a folder, using inotify.
//!
//! The host either streams the changes of a [`Watcher`], or adds one to [`Watchers`] and polls it by its id.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use hearth_link::paths::{Change, ChangeKind, Watch};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::content;
use crate::error::Context;

const MAX_WATCHERS: usize = 64;
/// The most folders that one recursive watcher covers.
const MAX_FOLDERS: usize = 8192;
/// About how many changes one call returns. The kernel keeps the rest until the next call.
const MAX_CHANGES_PER_CALL: usize = 10_000;

/// The inotify events that are watched, each with the change that it is reported as.
const EVENT_KINDS: [(ReadFlags, ChangeKind); 6] = [
    (ReadFlags::CREATE, ChangeKind::Created),
    (ReadFlags::MOVED_TO, ChangeKind::Created),
    (ReadFlags::MODIFY, ChangeKind::Written),
    (ReadFlags::DELETE, ChangeKind::Removed),
    (ReadFlags::MOVED_FROM, ChangeKind::MovedAway),
    (ReadFlags::ATTRIB, ChangeKind::Attributes),
];

/// Watches one folder, and optionally all folders beneath it.
pub struct Watcher {
    inotify: OwnedFd,
    top: PathBuf,
    is_recursive: bool,
    /// The watched folders by watch descriptor. The paths are relative to `top`.
    folders: HashMap<i32, PathBuf>,
    /// The cookie of the last event on an upload's temporary file. inotify gives both halves of a rename the same
    /// cookie, so this identifies the rename that completes the upload.
    upload_cookie: Option<u32>,
}

impl Watcher {
    pub fn new(watch: &Watch) -> io::Result<Self> {
        let mut watcher = Self {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
            top: watch.path.clone().into(),
            is_recursive: watch.is_recursive,
            folders: HashMap::new(),
            upload_cookie: None,
        };
        let step = format!("watch {}", watch.path);
        // This fails unless the path is a folder.
        fs::read_dir(&watcher.top).context(&step)?;
        watcher.add_folder(PathBuf::new(), &mut |_| {}).context(&step)?;
        Ok(watcher)
    }

    /// Starts to watch `folder`. A recursive watcher also watches the folders beneath it, and calls `on_found` with the
    /// path of everything that it finds there.
    fn add_folder(&mut self, folder: PathBuf, on_found: &mut dyn FnMut(&Path)) -> io::Result<()> {
        let flags = EVENT_KINDS.iter().map(|(flag, _)| WatchFlags::from_bits_retain(flag.bits())).collect();
        let mut pending = vec![folder];
        while let Some(folder) = pending.pop() {
            if self.folders.len() == MAX_FOLDERS {
                return Err(io::Error::other(format!("it has more than {MAX_FOLDERS} folders; watch a smaller one")));
            }
            let absolute_path = self.top.join(&folder);
            let descriptor = match inotify::add_watch(&self.inotify, &absolute_path, flags) {
                // The folder has been removed meanwhile.
                Err(Errno::NOENT) => continue,
                added => added?,
            };

            if self.is_recursive
                && let Ok(entries) = fs::read_dir(&absolute_path)
            {
                for entry in entries.flatten() {
                    let path = folder.join(entry.file_name());
                    on_found(&path);
                    if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                        pending.push(path);
                    }
                }
            }
            self.folders.insert(descriptor, folder);
        }
        Ok(())
    }

    /// Stops watching `folder` and the folders beneath it.
    fn remove_folder(&mut self, folder: &Path) {
        for (descriptor, _) in self.folders.extract_if(|_, watched| watched.starts_with(folder)) {
            let _ = inotify::remove_watch(&self.inotify, descriptor);
        }
    }

    /// Waits until there is at least one change, and returns the changes.
    pub async fn next_changes(&mut self) -> io::Result<Vec<Change>> {
        // SAFETY: an `OwnedFd` stays open, and refers to the same file, for as long as it lives.
        let inotify = unsafe { AsyncFd::register_with_interest(self.inotify.try_clone()?, Interest::READABLE) }?;
        let take_some = |_: &_| {
            let changes = self.take_changes()?;
            if changes.is_empty() { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(changes) }
        };
        inotify.async_io(Interest::READABLE, take_some).await
    }

    /// Returns the changes since the last call, without waiting.
    fn take_changes(&mut self) -> io::Result<Vec<Change>> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(self.inotify.try_clone()?, &mut buffer);
        let mut changes = Vec::new();
        // Events that are already in the buffer would be lost, so they are handled even past the limit.
        while changes.len() < MAX_CHANGES_PER_CALL || !reader.is_buffer_empty() {
            match reader.next() {
                Ok(event) => self.handle_event(&event, &mut changes)?,
                Err(Errno::AGAIN) => break,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(changes)
    }

    /// Adds the changes that `event` stands for to `changes`, and keeps the set of watched folders up to date.
    fn handle_event(&mut self, event: &inotify::Event<'_>, changes: &mut Vec<Change>) -> io::Result<()> {
        let flags = event.events();
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(io::Error::other("there were too many changes, and some are lost; ask more often"));
        }
        if flags.contains(ReadFlags::IGNORED) {
            // The kernel has removed this watch, as it does when the folder is deleted.
            self.folders.remove(&event.wd());
        }

        let Some(folder) = self.folders.get(&event.wd()) else { return Ok(()) };
        let Some(name) = event.file_name() else { return Ok(()) };
        let name = name.to_string_lossy();
        if content::is_partial_upload(&name) {
            self.upload_cookie = Some(event.cookie());
            return Ok(());
        }
        let path = folder.join(&*name);

        let mut report = |path: &Path, kind| changes.push(Change { name: path.to_string_lossy().into(), kind });
        for (flag, kind) in EVENT_KINDS {
            if flags.contains(flag) {
                report(&path, kind);
            }
        }
        // To the kernel an upload is a rename, but to the user it is a write.
        if flags.contains(ReadFlags::MOVED_TO) && self.upload_cookie.take() == Some(event.cookie()) {
            report(&path, ChangeKind::Written);
        }

        if self.is_recursive && flags.contains(ReadFlags::ISDIR) {
            if flags.contains(ReadFlags::MOVED_FROM) {
                self.remove_folder(&path);
            } else if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
                // The new folder may have been filled before it was watched.
                let top = self.top.clone();
                self.add_folder(path, &mut |found| {
                    report(found, ChangeKind::Created);
                    let has_content = top.join(found).metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
                    if has_content && flags.contains(ReadFlags::CREATE) {
                        report(found, ChangeKind::Written);
                    }
                })?;
            }
        }
        Ok(())
    }
}

/// The watchers that the host polls. They outlive streams and incarnations.
#[derive(Default)]
pub struct Watchers {
    by_id: RefCell<HashMap<u32, Watcher>>,
    last_id: Cell<u32>,
}

impl Watchers {
    /// Starts a watcher, and returns its id.
    pub fn add(&self, watch: &Watch) -> io::Result<u32> {
        if self.by_id.borrow().len() == MAX_WATCHERS {
            return Err(io::Error::other(format!("the sandbox has {MAX_WATCHERS} watchers already; stop one")));
        }
        let id = self.last_id.get().wrapping_add(1);
        self.last_id.set(id);
        self.by_id.borrow_mut().insert(id, Watcher::new(watch)?);
        Ok(id)
    }

    /// Returns the changes that a watcher has seen since the last call.
    pub fn take_changes(&self, id: u32) -> io::Result<Vec<Change>> {
        self.by_id.borrow_mut().get_mut(&id).ok_or_else(no_such_watcher)?.take_changes()
    }

    pub fn remove(&self, id: u32) -> io::Result<()> {
        self.by_id.borrow_mut().remove(&id).ok_or_else(no_such_watcher)?;
        Ok(())
    }
}

fn no_such_watcher() -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, "there is no such watcher")
}
