//! Turns events into the paths that the next pass has to compare with the index.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use rustix::fs::FileType;

use super::events::{Events, Kernel, Watch};
use super::index::Index;
use super::open_files::OpenFiles;
use super::pages::ReadBuffer;
use crate::layer::upper::is_saved;

/// Returns whether `path` is beneath `/tmp`, whose contents only snapshots hold.
pub fn is_in_tmp(path: &Path) -> bool {
    path.parent().is_some_and(|folder| folder.starts_with("tmp"))
}

/// The paths that may differ from the index.
#[derive(Default)]
pub struct Dirty {
    /// These are sorted, so that a folder is compared before what is in it.
    pub paths: BTreeSet<Rc<Path>>,
    /// The folders in which any name may have been added or removed.
    pub listings: BTreeSet<Rc<Path>>,
}

/// The index, and what is known to have happened since it was last brought up to date.
pub struct Tracker {
    pub(super) events: Arc<Events>,
    pub(super) index: Index,
    pub(super) dirty: Dirty,
    /// What only a snapshot needs: the changes in `/tmp`, and the times of folders that have otherwise not changed.
    pub(super) deferred: Dirty,
    /// The files that can change without an event.
    mappable: HashSet<Watch>,
    /// Whether a file may have been opened since `mappable` was found.
    pub(super) may_have_new_opens: bool,
    pub(super) read_buffer: ReadBuffer,
}

impl Tracker {
    /// Returns a tracker that knows no file, so that its first pass sends all of them.
    pub fn new(kernel: Kernel) -> io::Result<Self> {
        let top: Rc<Path> = Path::new("").into();
        Ok(Self {
            events: Arc::new(Events::new(kernel)?),
            index: Index::default(),
            dirty: Dirty { paths: [top].into(), listings: BTreeSet::new() },
            deferred: Dirty::default(),
            mappable: HashSet::new(),
            may_have_new_opens: false,
            read_buffer: ReadBuffer::default(),
        })
    }

    pub fn events(&self) -> Arc<Events> {
        self.events.clone()
    }

    pub fn whole_delta_bytes(&self) -> u64 {
        self.index.whole_delta_bytes()
    }

    /// Returns everything that may have changed by now, for a pass to compare.
    pub fn take_dirty(&mut self, includes_tmp: bool) -> Dirty {
        self.take_events();
        self.mark_mappable_files(includes_tmp);
        let mut dirty = std::mem::take(&mut self.dirty);
        if includes_tmp {
            dirty.paths.append(&mut self.deferred.paths);
            dirty.listings.append(&mut self.deferred.listings);
        }
        dirty.paths.extend(dirty.listings.iter().cloned());
        dirty
    }

    /// Returns whether anything that a delta must hold has been written since the last pass began.
    pub fn has_new_writes(&mut self, includes_tmp: bool) -> bool {
        let was_pass_disturbed = !self.dirty.paths.is_empty();
        let written = self.take_events();
        let counts = |path: &Path| includes_tmp || !is_in_tmp(path);
        was_pass_disturbed || written.iter().any(|path| counts(path))
    }

    /// Forgets the files that are gone, and has the next change cause a notice again. Any output before this moment needs
    /// none, because the host holds it back until it has this delta.
    pub fn finish_delta(&mut self) {
        for watch in self.index.drop_orphans() {
            self.events.unwatch(watch);
        }
        let has_backlog = self.may_have_new_opens || !self.dirty.paths.is_empty() || self.has_durable_mappable_file();
        self.events.set_backlog(has_backlog);
        self.events.allow_notice();
    }

    /// Marks what the events have reported. Returns the paths that were written, as opposed to merely opened.
    fn take_events(&mut self) -> Vec<Rc<Path>> {
        let mut reported = self.events.take();
        if reported.has_overflowed {
            self.may_have_new_opens = true;
            for (&watch, node) in &self.index.nodes {
                if node.kind == FileType::Directory {
                    reported.names.insert(watch, None);
                } else {
                    reported.written.insert(watch);
                }
            }
        }

        let mut written = Vec::new();
        for (watch, names) in reported.names {
            for folder in self.index.paths_of(watch).to_vec() {
                written.extend(self.mark_names(folder, names.as_ref()));
            }
        }
        for watch in reported.written.iter().chain(&reported.closed).chain(&reported.touched).copied() {
            let may_be_stored_into = reported.closed.contains(&watch) && !self.index.belongs_to_sqlite(watch);
            if reported.written.contains(&watch) || may_be_stored_into {
                self.mark_stale(watch);
            }
            written.extend_from_slice(self.index.paths_of(watch));
            self.mark_node(watch);
        }
        for watch in reported.opened.into_keys() {
            self.may_have_new_opens |= !self.index.belongs_to_sqlite(watch);
            // Opening a file can truncate it.
            self.mark_node(watch);
        }
        written
    }

    /// Marks names in `folder` as changed, or all of them if `names` is `None`. Returns paths that stand for them.
    fn mark_names(&mut self, folder: Rc<Path>, names: Option<&HashSet<OsString>>) -> Vec<Rc<Path>> {
        self.mark_path(folder.clone());
        // Temporary names come and go without end, so only their folder is remembered until the next snapshot.
        let any_name: Rc<Path> = folder.join("*").into();
        if is_in_tmp(&any_name) {
            self.deferred.listings.insert(folder);
            return vec![any_name];
        }
        let Some(names) = names else {
            self.dirty.listings.insert(folder);
            return vec![any_name];
        };
        let paths = names.iter().map(|name| Rc::from(folder.join(name)));
        let saved: Vec<Rc<Path>> = paths.filter(|path| is_saved(path)).collect();
        self.dirty.paths.extend(saved.iter().cloned());
        saved
    }

    fn mark_path(&mut self, path: Rc<Path>) {
        let marks = if is_in_tmp(&path) { &mut self.deferred } else { &mut self.dirty };
        marks.paths.insert(path);
    }

    fn mark_node(&mut self, watch: Watch) {
        for path in self.index.paths_of(watch).to_vec() {
            self.mark_path(path);
        }
    }

    fn mark_stale(&mut self, watch: Watch) {
        if let Some(node) = self.index.nodes.get_mut(&watch) {
            node.is_stale = true;
        }
    }

    /// Marks the files that can change without an event, and those that could until a moment ago.
    fn mark_mappable_files(&mut self, includes_tmp: bool) {
        if !self.may_have_new_opens && !self.has_durable_mappable_file() && !includes_tmp {
            return;
        }
        self.may_have_new_opens = false;
        let open_files = OpenFiles::find(&self.index);
        self.events.set_held_open(open_files.all);
        let before = std::mem::replace(&mut self.mappable, open_files.mappable);
        for watch in &before | &self.mappable {
            self.mark_stale(watch);
            self.mark_node(watch);
        }
        self.events.set_backlog(self.has_durable_mappable_file());
    }

    fn has_durable_mappable_file(&self) -> bool {
        self.mappable.iter().flat_map(|&watch| self.index.paths_of(watch)).any(|path| !is_in_tmp(path))
    }
}
