//! Builds the headers of the tars that this crate writes.

use tar::{EntryType, Header};

/// The fields of a tar header that describe a file's mode, owner and time.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct HeaderFields {
    pub mode: u32,
    pub uid: u64,
    pub gid: u64,
    /// Seconds since the Unix epoch.
    pub mtime: u64,
}

impl HeaderFields {
    /// Returns a header for an entry with `size` bytes of content. `tar::Builder` adds the path and the checksum.
    pub fn header(self, kind: EntryType, size: u64) -> Header {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(self.mode & 0o7777);
        header.set_uid(self.uid);
        header.set_gid(self.gid);
        header.set_mtime(self.mtime);
        header
    }
}
