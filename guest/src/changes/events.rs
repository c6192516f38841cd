//! Reads inotify's events for the files that the sandbox has written, and gathers them until the tracker takes them.
//!
//! Every folder, file and link has a watch of its own. A watch follows its file through renames and hard links, so it
//! also serves as that file's identity.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use parking_lot::Mutex;
use rustix::fs::FileType;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use rustix::process::{chdir, fchdir};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::layer::upper::Upper;

/// With more changed names than this, a folder is listed again instead.
const MAX_NAMES_PER_FOLDER: usize = 1024;
/// The most events in one read, so that a busy writer cannot keep the guest in that loop. A write's event can be this
/// far back only if the guest has not run for a long time, and the reader then counts everything as changed.
const MAX_EVENTS_PER_READ: usize = 100_000;
const NAME_EVENTS: ReadFlags =
    ReadFlags::CREATE.union(ReadFlags::DELETE).union(ReadFlags::MOVED_FROM).union(ReadFlags::MOVED_TO);
const CLOSE_EVENTS: ReadFlags = ReadFlags::CLOSE_WRITE.union(ReadFlags::CLOSE_NOWRITE);

/// An inotify watch descriptor.
pub type Watch = i32;

/// The kernel that the sandbox runs on. The two report a file's use differently.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kernel {
    /// The upper layer sees all that is done through the overlay, and a file is closed only when it is unmapped.
    Gvisor,
    /// Only the overlay is sure to see a file being opened and written, and a mapping outlasts the close.
    Linux,
}

/// What the events since the last take say may have changed.
#[derive(Default)]
pub struct Reported {
    /// The names that were added or removed in each folder, or `None` if there were too many.
    pub names: HashMap<Watch, Option<HashSet<OsString>>>,
    /// The files, folders and links whose attributes were changed.
    pub touched: HashSet<Watch>,
    pub written: HashSet<Watch>,
    /// The files that were closed after being open for writing. They may have been written through a mapping.
    pub closed: HashSet<Watch>,
    /// How many times each file was opened and may not have been closed again.
    pub opened: HashMap<Watch, u32>,
    /// Whether events were lost, so that anything may have changed.
    pub has_overflowed: bool,
}

impl Reported {
    fn is_empty(&self) -> bool {
        self.names.is_empty()
            && self.touched.is_empty()
            && self.written.is_empty()
            && self.closed.is_empty()
            && self.opened.is_empty()
            && !self.has_overflowed
    }
}

/// An inotify instance, which the tracker shares with the link.
pub struct Events {
    inotify: OwnedFd,
    kernel: Kernel,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    reported: Reported,
    /// The files that were open when the tracker last looked. The close of such a file need not belong to a new open.
    held_open: HashSet<Watch>,
    /// Whether the tracker has something to compare even without an event.
    has_backlog: bool,
    /// Whether the host has had a notice since the last delta.
    has_sent_notice: bool,
}

impl Events {
    pub fn new(kernel: Kernel) -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        Ok(Self { inotify, kernel, state: Mutex::default() })
    }

    /// Watches what is at `path` in the upper layer. The same file always gives the same watch.
    pub fn watch(&self, upper: &mut Upper, path: &Path, kind: FileType) -> io::Result<Watch> {
        let events = match kind {
            FileType::RegularFile => ReadFlags::ATTRIB | ReadFlags::MODIFY | ReadFlags::OPEN | CLOSE_EVENTS,
            // inotify merges equal events that follow each other. A folder's events for the opens and closes in it come
            // between those of its files, so that none of those is merged and they can be counted.
            FileType::Directory if self.kernel == Kernel::Gvisor => {
                ReadFlags::ATTRIB | NAME_EVENTS | ReadFlags::OPEN | CLOSE_EVENTS
            }
            FileType::Directory => ReadFlags::ATTRIB | NAME_EVENTS,
            _ => ReadFlags::ATTRIB,
        };
        // The path may have become something else meanwhile, whose watch must not lose any of its own events.
        let flags = WatchFlags::from_bits_retain(events.bits()) | WatchFlags::DONT_FOLLOW | WatchFlags::MASK_ADD;
        if kind == FileType::RegularFile && self.kernel == Kernel::Linux {
            return Ok(inotify::add_watch(&self.inotify, Path::new("/").join(path), flags)?);
        }

        // inotify takes only a path, and none leads to the upper layer from inside the root.
        let (folder, name) = upper.locate(path)?;
        fchdir(folder)?;
        let watch = inotify::add_watch(&self.inotify, name, flags);
        chdir("/")?;
        Ok(watch?)
    }

    pub fn unwatch(&self, watch: Watch) {
        // This fails if the file is gone, because its watch has then ended already.
        let _ = inotify::remove_watch(&self.inotify, watch);
    }

    /// Returns everything that has been reported up to this moment, and forgets it.
    pub fn take(&self) -> Reported {
        let mut state = self.state.lock();
        self.read(&mut state);
        std::mem::take(&mut state.reported)
    }

    pub fn set_held_open(&self, files: HashSet<Watch>) {
        self.state.lock().held_open = files;
    }

    pub fn set_backlog(&self, has_backlog: bool) {
        self.state.lock().has_backlog = has_backlog;
    }

    /// Makes the next change cause a notice again.
    pub fn allow_notice(&self) {
        self.state.lock().has_sent_notice = false;
    }

    /// Returns whether the files may have changed, and the host has not been told so yet. It then counts as told.
    pub fn is_notice_due(&self) -> bool {
        let mut state = self.state.lock();
        if state.has_sent_notice {
            return false;
        }
        self.read(&mut state);
        state.has_sent_notice = state.has_backlog || !state.reported.is_empty();
        state.has_sent_notice
    }

    /// Waits until there are events, and gathers them.
    pub async fn read_when_ready(&self) -> io::Result<()> {
        // SAFETY: an `OwnedFd` stays open, and refers to the same file, for as long as it lives.
        let inotify = unsafe { AsyncFd::register_with_interest(self.inotify.try_clone()?, Interest::READABLE) }?;
        inotify.readable().await?.retain_ready();
        self.read(&mut self.state.lock());
        Ok(())
    }

    /// Gathers the events that the kernel has queued.
    fn read(&self, state: &mut State) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        for _ in 0..MAX_EVENTS_PER_READ {
            match reader.next() {
                Ok(event) => self.gather(&event, state),
                Err(Errno::AGAIN) => return,
                Err(_) => break,
            }
        }
        state.reported.has_overflowed = true;
    }

    fn gather(&self, event: &inotify::Event<'_>, state: &mut State) {
        let flags = event.events();
        let watch = event.wd();
        let reported = &mut state.reported;
        reported.has_overflowed |= flags.contains(ReadFlags::QUEUE_OVERFLOW);

        // A folder also gets the other events of its entries, which have their own watches for those.
        if let Some(name) = event.file_name() {
            if flags.intersects(NAME_EVENTS) {
                let names = reported.names.entry(watch).or_insert_with(|| Some(HashSet::new()));
                names.take_if(|names| names.len() >= MAX_NAMES_PER_FOLDER);
                if let Some(names) = names {
                    names.insert(OsStr::from_bytes(name.to_bytes()).into());
                }
            }
            return;
        }

        if flags.contains(ReadFlags::ATTRIB) {
            reported.touched.insert(watch);
        }
        if flags.contains(ReadFlags::ISDIR) {
            return;
        }
        if flags.contains(ReadFlags::MODIFY) {
            reported.written.insert(watch);
        }
        if flags.contains(ReadFlags::CLOSE_WRITE) {
            reported.closed.insert(watch);
        }
        if flags.contains(ReadFlags::OPEN) {
            *reported.opened.entry(watch).or_default() += 1;
        }

        // An open that its close has followed leaves nothing to look at, so reading a file causes no notice.
        let undoes_an_open =
            flags.intersects(CLOSE_EVENTS) && self.kernel == Kernel::Gvisor && !state.held_open.contains(&watch);
        if undoes_an_open
            && let Some(count) = reported.opened.remove(&watch)
            && count > 1
        {
            reported.opened.insert(watch, count - 1);
        }
    }
}
