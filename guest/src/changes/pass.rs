//! One pass over the paths that may have changed. It compares each with the index, and sends the differences.
//!
//! The user's processes may be running. Each path is watched before it is read, so whatever changes after that read
//! raises an event, and is seen by the next pass.

use std::io;
use std::path::Path;
use std::rc::Rc;

use hearth_link::changes::Record;
use hearth_link::disk::{FileAttributes, RawPath};
use rustix::fs::{FileType, Stat};
use rustix::io::Errno;

use super::events::Watch;
use super::index::Entry;
use super::tracker::{Dirty, Tracker, is_in_tmp};
use crate::error::Context;
use crate::layer::BatchWriter;
use crate::layer::upper::{self, Upper};

/// The host could not replay a log with many more paths than this.
const MAX_PATHS: usize = 1_000_000;

/// Returns the error for a path that has been replaced while it was being read.
fn replaced() -> io::Error {
    Errno::NOENT.into()
}

/// Compares everything that may have changed by now, and sends the differences.
pub async fn run(
    tracker: &mut Tracker,
    upper: Upper,
    includes_tmp: bool,
    output: &mut BatchWriter<'_, Record>,
) -> io::Result<()> {
    let remaining = tracker.take_dirty(includes_tmp);
    Pass { tracker, upper, includes_tmp, output, remaining, retimed_folders: Vec::new() }.compare_all().await
}

/// A pass in progress.
struct Pass<'a, 'b> {
    tracker: &'a mut Tracker,
    upper: Upper,
    includes_tmp: bool,
    output: &'a mut BatchWriter<'b, Record>,
    /// What this pass has yet to compare.
    remaining: Dirty,
    /// The folders that differ only in their time.
    retimed_folders: Vec<(Rc<Path>, Watch, FileAttributes)>,
}

impl Pass<'_, '_> {
    async fn compare_all(mut self) -> io::Result<()> {
        while let Some(path) = self.remaining.paths.pop_first() {
            match self.compare(&path).await {
                Err(error) if upper::is_gone(&error) => self.leave_for_next_pass(path),
                outcome => outcome.context(&upper::saving(&path))?,
            }
        }
        if self.tracker.index.path_count() > MAX_PATHS {
            return Err(io::Error::other(format!("there are more than {MAX_PATHS} files and folders; delete some")));
        }
        self.send_folder_times().await
    }

    fn leave_for_next_pass(&mut self, path: Rc<Path>) {
        self.tracker.dirty.listings.insert(path.clone());
        self.tracker.dirty.paths.insert(path);
    }

    /// Brings the index and the host up to date for one path.
    async fn compare(&mut self, path: &Rc<Path>) -> io::Result<()> {
        // If the folder has gone since this path was marked, the path went with it.
        if path.parent().is_some_and(|folder| !self.is_known_folder(folder)) {
            return Ok(());
        }
        let first_stat = match self.upper.stat(path) {
            Err(error) if upper::is_gone(&error) => return self.forget(path).await,
            stat => stat?,
        };
        let kind = FileType::from_raw_mode(first_stat.st_mode);
        if !matches!(kind, FileType::Directory | FileType::RegularFile | FileType::Symlink | FileType::Fifo) {
            return self.compare_removed(path).await;
        }

        let watch = self.tracker.events.watch(&mut self.upper, path, kind)?;
        let stat = self.upper.stat(path)?;
        if stat.st_ino != first_stat.st_ino || FileType::from_raw_mode(stat.st_mode) != kind {
            return Err(replaced());
        }
        self.tracker.index.add_node_if_new(watch, stat.st_ino, kind);

        let is_new_name = self.tracker.index.entry(path) != Some(Entry::Node(watch));
        if is_new_name {
            self.forget(path).await?;
            // The node may have been moved out of `/tmp`. Its old name must go now, or it would become a hard link.
            let old_names = self.tracker.index.paths_of(watch).iter().filter(|old_name| is_in_tmp(old_name));
            self.remaining.paths.extend(old_names.cloned());
        }
        match kind {
            FileType::Directory => self.compare_folder(path, watch, &stat, is_new_name).await,
            FileType::RegularFile => self.compare_file(path, watch, &stat, is_new_name).await,
            _ => self.compare_link_or_pipe(path, watch, &stat, is_new_name).await,
        }
    }

    fn is_known_folder(&self, path: &Path) -> bool {
        let index = &self.tracker.index;
        index.watch_at(path).is_some_and(|watch| index.nodes[&watch].kind == FileType::Directory)
    }

    async fn forget(&mut self, path: &Path) -> io::Result<()> {
        if self.tracker.index.remove(path) {
            self.output.add(Record::Forget { path: RawPath::of(path) }).await?;
        }
        Ok(())
    }

    async fn compare_removed(&mut self, path: &Rc<Path>) -> io::Result<()> {
        if self.tracker.index.entry(path) == Some(Entry::Removed) {
            return Ok(());
        }
        self.forget(path).await?;
        self.tracker.index.insert(path.clone(), Entry::Removed);
        self.output.add(Record::Removed { path: RawPath::of(path) }).await
    }

    async fn compare_folder(
        &mut self,
        path: &Rc<Path>,
        watch: Watch,
        stat: &Stat,
        is_new_name: bool,
    ) -> io::Result<()> {
        let stamp = upper::attributes(stat);
        let opaque = self.upper.is_opaque(path)?;
        let node = self.tracker.index.node(watch);
        let access = |stamp: FileAttributes| (stamp.mode, stamp.uid, stamp.gid);
        if is_new_name || node.is_opaque != opaque || node.attributes.map(access) != Some(access(stamp)) {
            node.is_opaque = opaque;
            self.send_folder(path, watch, stamp).await?;
        } else if node.attributes != Some(stamp) {
            self.retimed_folders.push((path.clone(), watch, stamp));
        }
        if is_new_name {
            self.tracker.index.insert(path.clone(), Entry::Node(watch));
        }

        let needs_listing = self.remaining.listings.remove(path) || is_new_name;
        if needs_listing && path.starts_with("tmp") && !self.includes_tmp {
            self.tracker.deferred.listings.insert(path.clone());
        } else if needs_listing {
            self.remaining.paths.extend(self.tracker.index.children(path));
            self.remaining.paths.extend(self.upper.list(path)?.into_iter().map(Rc::from));
        }
        Ok(())
    }

    async fn send_folder(&mut self, path: &Path, watch: Watch, stamp: FileAttributes) -> io::Result<()> {
        let node = self.tracker.index.node(watch);
        node.attributes = Some(stamp);
        let is_top = path.parent().is_none();
        if is_top {
            return Ok(());
        }
        self.output.add(Record::Folder { path: RawPath::of(path), stamp, opaque: node.is_opaque }).await
    }

    /// Sends the folders' new times if the delta has anything else. Alone they are not worth a commit: even reading a
    /// database can create and remove a file.
    async fn send_folder_times(mut self) -> io::Result<()> {
        let is_wanted = self.includes_tmp || self.output.record_count > 0;
        for (path, watch, stamp) in std::mem::take(&mut self.retimed_folders) {
            if !is_wanted {
                self.tracker.deferred.paths.insert(path);
            } else if self.tracker.index.watch_at(&path) == Some(watch) {
                self.send_folder(&path, watch, stamp).await?;
            }
        }
        Ok(())
    }

    async fn compare_file(&mut self, path: &Rc<Path>, watch: Watch, stat: &Stat, is_new_name: bool) -> io::Result<()> {
        let node = self.tracker.index.node(watch);
        let file = node.file_id;
        let stamp = upper::attributes(stat);
        let time = |stamp: FileAttributes| (stamp.seconds, stamp.nanos);
        let looks_written = node.pages.bytes != stat.st_size as u64 || node.attributes.map(time) != Some(time(stamp));
        if node.is_stale || looks_written {
            self.send_content(path, watch, stat.st_ino).await?;
        } else if node.attributes != Some(stamp) {
            node.attributes = Some(stamp);
            self.output.add(Record::File { file, stamp, bytes: node.pages.bytes }).await?;
        }

        if is_new_name {
            // The file may have been opened before it was watched, or under a name that the index did not have.
            self.tracker.may_have_new_opens = true;
            self.tracker.index.insert(path.clone(), Entry::Node(watch));
            self.output.add(Record::Name { path: RawPath::of(path), file }).await?;
        }
        Ok(())
    }

    /// Reads a file, and sends its attributes and pages as far as they differ.
    async fn send_content(&mut self, path: &Path, watch: Watch, inode: u64) -> io::Result<()> {
        let (file, stat) = self.upper.open_file(path)?;
        if stat.st_ino != inode || FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
            return Err(replaced());
        }
        let node = self.tracker.index.node(watch);
        let stamp = upper::attributes(&stat);
        let bytes = stat.st_size as u64;
        let mut heading = Some(Record::File { file: node.file_id, stamp, bytes });
        if let Some(heading) = heading.take_if(|_| node.attributes != Some(stamp) || node.pages.bytes != bytes) {
            self.output.add(heading).await?;
        }
        node.attributes = Some(stamp);
        node.is_stale = false;
        node.pages.send_changed(&file, bytes, heading, &mut self.tracker.read_buffer, self.output).await
    }

    async fn compare_link_or_pipe(
        &mut self,
        path: &Rc<Path>,
        watch: Watch,
        stat: &Stat,
        is_new_name: bool,
    ) -> io::Result<()> {
        let stamp = upper::attributes(stat);
        let node = self.tracker.index.node(watch);
        if !is_new_name && node.attributes == Some(stamp) {
            return Ok(());
        }
        let record = match node.kind {
            FileType::Symlink => Record::Link { path: RawPath::of(path), stamp, to: self.upper.link_target(path)? },
            _ => Record::Pipe { path: RawPath::of(path), stamp },
        };
        node.attributes = Some(stamp);
        if is_new_name {
            self.tracker.index.insert(path.clone(), Entry::Node(watch));
        }
        self.output.add(record).await
    }
}
