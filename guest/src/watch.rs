//! Changes in a folder, from inotify.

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

use crate::{Step, files};

const MAX_WATCHERS: usize = 64;
const MAX_FOLDERS: usize = 8192;
/// The rest stay with the kernel until the next call.
const CHANGES_AT_ONCE: usize = 10_000;

const KINDS: [(ReadFlags, ChangeKind); 6] = [
    (ReadFlags::CREATE, ChangeKind::Created),
    (ReadFlags::MOVED_TO, ChangeKind::Created),
    (ReadFlags::MODIFY, ChangeKind::Written),
    (ReadFlags::DELETE, ChangeKind::Removed),
    (ReadFlags::MOVED_FROM, ChangeKind::MovedAway),
    (ReadFlags::ATTRIB, ChangeKind::Attributes),
];

pub struct Watcher {
    inotify: OwnedFd,
    top: PathBuf,
    is_recursive: bool,
    /// From the top, by watch descriptor.
    folders: HashMap<i32, PathBuf>,
    /// The cookie of the rename that ends an upload.
    upload: Option<u32>,
}

impl Watcher {
    pub fn new(watch: &Watch) -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let top = watch.path.clone().into();
        let mut watcher =
            Self { inotify, top, is_recursive: watch.is_recursive, folders: HashMap::new(), upload: None };
        let entered = fs::read_dir(&watcher.top).and_then(|_| watcher.enter(PathBuf::new(), &mut |_| {}));
        entered.step(&format!("watch {}", watch.path)).map(|()| watcher)
    }

    /// `found` hears of all that is beneath it.
    fn enter(&mut self, folder: PathBuf, found: &mut dyn FnMut(&Path)) -> io::Result<()> {
        let flags = KINDS.iter().map(|(flag, _)| WatchFlags::from_bits_retain(flag.bits())).collect();
        let mut pending = vec![folder];
        while let Some(folder) = pending.pop() {
            if self.folders.len() == MAX_FOLDERS {
                return Err(io::Error::other(format!("it has more than {MAX_FOLDERS} folders; watch a smaller one")));
            }
            let descriptor = match inotify::add_watch(&self.inotify, self.top.join(&folder), flags) {
                Err(Errno::NOENT) => continue,
                added => added?,
            };
            let entries = self.is_recursive.then(|| fs::read_dir(self.top.join(&folder)).ok()).flatten();
            for entry in entries.into_iter().flatten().flatten() {
                let name = folder.join(entry.file_name());
                found(&name);
                pending.extend(entry.file_type().is_ok_and(|kind| kind.is_dir()).then_some(name));
            }
            self.folders.insert(descriptor, folder);
        }
        Ok(())
    }

    /// Waits for at least one.
    pub async fn next_changes(&mut self) -> io::Result<Vec<Change>> {
        // SAFETY: an `OwnedFd` is open, and the same descriptor, for as long as it lives.
        let watched = unsafe { AsyncFd::register_with_interest(self.inotify.try_clone()?, Interest::READABLE) }?;
        let take =
            |_: &_| Some(self.take_changes()?).filter(|all| !all.is_empty()).ok_or(io::ErrorKind::WouldBlock.into());
        watched.async_io(Interest::READABLE, take).await
    }

    fn take_changes(&mut self) -> io::Result<Vec<Change>> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let inotify = self.inotify.try_clone()?;
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let mut changes = Vec::new();
        while changes.len() < CHANGES_AT_ONCE || !reader.is_buffer_empty() {
            match reader.next() {
                Ok(event) => self.note(&event, &mut changes)?,
                Err(Errno::AGAIN) => break,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(changes)
    }

    fn note(&mut self, event: &inotify::Event<'_>, changes: &mut Vec<Change>) -> io::Result<()> {
        let flags = event.events();
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(io::Error::other("there were too many changes, and some are lost; ask more often"));
        } else if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&event.wd());
        }
        let Some((folder, name)) = self.folders.get(&event.wd()).zip(event.file_name()) else { return Ok(()) };
        let name = name.to_string_lossy();
        if files::is_unfinished(&name) {
            self.upload = Some(event.cookie());
            return Ok(());
        }
        let path = folder.join(&*name);
        let mut tell = |path: &Path, kind| changes.push(Change { name: path.to_string_lossy().into(), kind });
        KINDS.iter().filter(|(flag, _)| flags.contains(*flag)).for_each(|(_, kind)| tell(&path, *kind));
        if flags.contains(ReadFlags::MOVED_TO) && self.upload.take() == Some(event.cookie()) {
            tell(&path, ChangeKind::Written);
        }
        if self.is_recursive && flags.contains(ReadFlags::ISDIR) {
            if flags.contains(ReadFlags::MOVED_FROM) {
                for (descriptor, _) in self.folders.extract_if(|_, folder| folder.starts_with(&path)) {
                    let _ = inotify::remove_watch(&self.inotify, descriptor);
                }
            } else if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
                // It may have been filled before it was watched.
                self.enter(path, &mut |found| tell(found, ChangeKind::Created))?;
            }
        }
        Ok(())
    }
}

/// Those that the host asks from time to time.
#[derive(Default)]
pub struct Watchers {
    all: RefCell<HashMap<u32, Watcher>>,
    last_id: Cell<u32>,
}

impl Watchers {
    pub fn add(&self, watch: &Watch) -> io::Result<u32> {
        if self.all.borrow().len() == MAX_WATCHERS {
            return Err(io::Error::other(format!("the sandbox has {MAX_WATCHERS} watchers already; stop one")));
        }
        self.last_id.update(|id| id.wrapping_add(1));
        self.all.borrow_mut().insert(self.last_id.get(), Watcher::new(watch)?);
        Ok(self.last_id.get())
    }

    pub fn take_changes(&self, id: u32) -> io::Result<Vec<Change>> {
        self.all.borrow_mut().get_mut(&id).ok_or_else(missing)?.take_changes()
    }

    pub fn remove(&self, id: u32) -> io::Result<()> {
        self.all.borrow_mut().remove(&id).map(drop).ok_or_else(missing)
    }
}

fn missing() -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, "there is no such watcher")
}
