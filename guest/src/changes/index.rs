//! Remembers the sandbox's files as the host last got them, so that only the differences need to be sent.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use hearth_link::changes::FileId;
use hearth_link::disk::{FileAttributes, PAGE};
use rustix::fs::FileType;

use super::events::Watch;
use super::pages::Pages;

/// SQLite names a database's other files by adding these to the database's name.
const SQLITE_SUFFIXES: [&str; 3] = ["-journal", "-shm", "-wal"];
/// About how many bytes of a delta the records of one path take.
const RECORD_BYTES: u64 = 256;

/// What the upper layer has at one path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Entry {
    Node(Watch),
    /// A whiteout, which marks a removed file, or a socket, which is useless without its process.
    Removed,
}

/// A folder, a file, a link or a pipe.
pub struct Node {
    pub kind: FileType,
    pub inode: u64,
    /// The node's paths. A file with hard links has several, and a node that is being renamed has none for a moment.
    pub paths: Vec<Rc<Path>>,
    /// This is `None` until the node has been sent.
    pub attributes: Option<FileAttributes>,
    /// Whether a folder hides the same folder in the lower layers.
    pub is_opaque: bool,
    pub file_id: FileId,
    pub pages: Pages,
    /// Whether a file may have been written since `pages` was made.
    pub is_stale: bool,
}

/// All paths and nodes. The top folder has the empty path.
#[derive(Default)]
pub struct Index {
    entries: BTreeMap<Rc<Path>, Entry>,
    pub nodes: HashMap<Watch, Node>,
    /// The nodes that have lost a path, or have yet to get one. Those without any are dropped at the delta's end.
    orphans: Vec<Watch>,
    last_file_id: FileId,
}

impl Index {
    pub fn entry(&self, path: &Path) -> Option<Entry> {
        self.entries.get(path).copied()
    }

    pub fn path_count(&self) -> usize {
        self.entries.len()
    }

    pub fn watch_at(&self, path: &Path) -> Option<Watch> {
        match self.entry(path)? {
            Entry::Node(watch) => Some(watch),
            Entry::Removed => None,
        }
    }

    pub fn paths_of(&self, watch: Watch) -> &[Rc<Path>] {
        self.nodes.get(&watch).map_or(&[], |node| &node.paths)
    }

    /// Adds a node without any path, unless `watch` has one already.
    pub fn add_node_if_new(&mut self, watch: Watch, inode: u64, kind: FileType) {
        self.nodes.entry(watch).or_insert_with(|| {
            self.orphans.push(watch);
            self.last_file_id += 1;
            Node {
                kind,
                inode,
                paths: Vec::new(),
                attributes: None,
                is_opaque: false,
                file_id: self.last_file_id,
                pages: Pages::default(),
                is_stale: true,
            }
        });
    }

    /// Returns a node that has been added during this delta, or that has a path.
    pub fn node(&mut self, watch: Watch) -> &mut Node {
        self.nodes.get_mut(&watch).expect("nodes are dropped only at the end of a delta")
    }

    /// Adds a path that has no entry yet.
    pub fn insert(&mut self, path: Rc<Path>, entry: Entry) {
        if let Entry::Node(watch) = entry
            && let Some(node) = self.nodes.get_mut(&watch)
        {
            node.paths.push(path.clone());
        }
        self.entries.insert(path, entry);
    }

    /// Returns `top` and every path beneath it. They follow each other, because paths are sorted name by name.
    fn subtree(&self, top: &Path) -> impl Iterator<Item = &Rc<Path>> {
        let from_top = self.entries.range::<Path, _>((Bound::Included(top), Bound::Unbounded));
        from_top.map(|(path, _)| path).take_while(move |path| path.starts_with(top))
    }

    pub fn children(&self, folder: &Path) -> Vec<Rc<Path>> {
        self.subtree(folder).filter(|path| path.parent() == Some(folder)).cloned().collect()
    }

    /// Removes `top` and every path beneath it. Returns whether there was any.
    pub fn remove(&mut self, top: &Path) -> bool {
        let paths: Vec<_> = self.subtree(top).cloned().collect();
        for path in &paths {
            if let Some(Entry::Node(watch)) = self.entries.remove(path)
                && let Some(node) = self.nodes.get_mut(&watch)
            {
                node.paths.retain(|other| other != path);
                self.orphans.push(watch);
            }
        }
        !paths.is_empty()
    }

    /// Drops the nodes that have no path, and returns their watches.
    pub fn drop_orphans(&mut self) -> Vec<Watch> {
        let mut orphans = std::mem::take(&mut self.orphans);
        orphans.retain(|&watch| self.paths_of(watch).is_empty() && self.nodes.remove(&watch).is_some());
        orphans
    }

    /// Returns whether a file is a SQLite database, or one of its other files.
    ///
    /// SQLite writes its data with system calls, which raise events. It stores only into the mapping of its `-shm` file,
    /// which it makes anew after a crash. So an open database need not be read just to learn that it has not changed.
    pub fn belongs_to_sqlite(&self, watch: Watch) -> bool {
        let is_database = |path: &[u8]| {
            let node = self.watch_at(Path::new(OsStr::from_bytes(path))).and_then(|watch| self.nodes.get(&watch));
            node.is_some_and(|node| node.pages.is_sqlite_database)
        };
        self.paths_of(watch).iter().any(|path| {
            let path = path.as_os_str().as_bytes();
            let mut database_paths = SQLITE_SUFFIXES.iter().filter_map(|suffix| path.strip_suffix(suffix.as_bytes()));
            is_database(path) || database_paths.any(is_database)
        })
    }

    /// Returns about how large a delta with all files would be.
    pub fn whole_delta_bytes(&self) -> u64 {
        let pages: u64 = self.nodes.values().map(|node| node.pages.count_stored()).sum();
        pages * PAGE as u64 + self.entries.len() as u64 * RECORD_BYTES
    }
}
