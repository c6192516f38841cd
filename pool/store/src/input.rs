//! Describes the files on disk from which a new object is written.

use std::ops::Range;
use std::path::PathBuf;

use crate::PAGE;

/// A file that may have holes.
pub struct SparseFile {
    pub path: PathBuf,
    /// The ranges of bytes that are not holes, in order.
    pub extents: Vec<Range<u64>>,
}

impl SparseFile {
    /// Returns the extents as ranges of page numbers, rounded outwards.
    pub(crate) fn page_ranges(&self) -> Vec<Range<u64>> {
        self.extents.iter().map(|bytes| bytes.start / PAGE as u64..bytes.end.div_ceil(PAGE as u64)).collect()
    }
}

/// One file of a new object.
pub struct InputFile {
    /// The file's relative path within the object.
    pub name: String,
    /// The file's bytes. A hole in this file stands for zeros.
    pub content: SparseFile,
    /// Pages that replace those of `content`. A hole in the diff leaves the page of `content` as it is.
    pub diff: Option<SparseFile>,
    pub relation: Relation,
}

/// How a file relates to the file of the same name in the object's parent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Relation {
    /// Nothing is known, so all of the content is read.
    Unknown,
    /// The two differ only by the diff. The writer takes the other pages from the parent's manifest.
    SameButForDiff,
    /// The stored file is the parent's, followed by the content. The parent's file must be a whole number of pages.
    Appends,
}
