//! Turns the files that a build's sandbox has saved into a layer's tar. `hearth_link::disk` defines the saved format.
//!
//! The files come from a guest, so nothing in them is trusted: no path is used on this machine, and the tar is later
//! unpacked like any other.

use std::fs::File;
use std::io;
use std::io::{BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use hearth_link::disk::{FileAttributes, MAGIC, PAGE, REMOVED, RawPath, Record, malformed, read_batch_head};
use tar::EntryType;

use crate::layer::CODE;
use crate::tar_header::HeaderFields;

const MAX_REMOVED_BYTES: usize = 16 << 20;
const APP_OWNERS_HOME: &str = "home/sandbox";
/// A build is given this file at the top of its root, where Yarn finds it from any folder.
pub const YARN_SETTINGS: &str = ".yarnrc.yml";
const TAR_BLOCK_BYTES: u64 = 512;
/// The guest writes these files at each boot, so a layer leaves them out.
const WRITTEN_AT_BOOT: [&str; 3] = ["etc/hostname", "etc/hosts", "etc/resolv.conf"];

/// What a layer keeps, and who owns it.
#[derive(Clone, Copy)]
pub struct Rules {
    /// The user who gets what root has made in `/app` and in the home of `sandbox`.
    pub app_owner: Option<u32>,
    /// Whether this is a stage of a Dockerfile. Those often pass files on in `/tmp`, so they keep it.
    pub is_dockerfile: bool,
    /// The limit on the files' total size.
    pub max_bytes: u64,
}

impl Rules {
    fn leaves_out(self, path: &Path) -> bool {
        let temporary: &[&str] = if self.is_dockerfile { &["tmp/.hearth"] } else { &["tmp", YARN_SETTINGS] };
        let is_temporary = temporary.iter().any(|start| path.starts_with(start)) && path != Path::new("tmp");
        is_temporary || WRITTEN_AT_BOOT.iter().any(|name| path == Path::new(name))
    }
}

/// Converts the file `saved` into the new file `tar`, leaving out pipes, temporary files, and the files that the guest
/// writes at each boot.
pub fn convert(saved: &Path, tar: &Path, rules: Rules) -> io::Result<()> {
    let mut saved = BufReader::with_capacity(1 << 18, File::open(saved)?);
    let tar = tar::Builder::new(BufWriter::new(File::create(tar)?));
    let mut converter =
        Converter { tar, rules, bytes_left: rules.max_bytes, open_file: None, removed_paths: Vec::new() };

    // The input is a series of batches. The records of each are followed by the content that its `Data` records describe.
    loop {
        for record in read_batch_head(MAGIC, &mut saved)? {
            match record {
                Record::Data { offset, bytes } => {
                    let padded = (bytes as u64).checked_next_multiple_of(PAGE as u64).ok_or_else(malformed)?;
                    let mut data = (&mut saved).take(padded);
                    converter.add_data(offset, bytes as u64, &mut data)?;
                    io::copy(&mut data, &mut io::sink())?;
                }
                Record::End => return converter.finish(),
                record => converter.add_entry(record)?,
            }
        }
    }
}

/// Writes records to a tar as they arrive.
struct Converter {
    tar: tar::Builder<BufWriter<File>>,
    rules: Rules,
    /// How large the remaining files may be, together.
    bytes_left: u64,
    open_file: Option<OpenFile>,
    /// The paths of lower layers that this layer hides. Each ends in a NUL.
    removed_paths: Vec<u8>,
}

/// A file whose header is in the tar, and whose content is still arriving.
#[derive(Clone, Copy)]
struct OpenFile {
    written: u64,
    length: u64,
}

impl Converter {
    /// Ends the open file, and adds the file, folder, link or removal that `record` describes.
    fn add_entry(&mut self, record: Record) -> io::Result<()> {
        self.close_file()?;
        match record {
            Record::Folder { path, .. }
            | Record::File { path, .. }
            | Record::Link { path, .. }
            | Record::HardLink { path, .. }
            | Record::Removed { path }
                if self.rules.leaves_out(&path.path()) =>
            {
                Ok(())
            }
            Record::Folder { path, stamp, opaque } => {
                let mut header = self.header_fields(&path, stamp).header(EntryType::Directory, 0);
                self.tar.append_data(&mut header, path.path(), io::empty())?;
                if opaque { self.mark_removed(&path) } else { Ok(()) }
            }
            Record::File { path, stamp, bytes } => {
                self.bytes_left =
                    self.bytes_left.checked_sub(bytes).ok_or_else(|| io::Error::other("its files are too large"))?;
                self.open_file = Some(OpenFile { written: 0, length: bytes });
                // This writes only the header. The content follows in `Data` records.
                let mut header = self.header_fields(&path, stamp).header(EntryType::Regular, bytes);
                self.tar.append_data(&mut header, path.path(), io::empty())
            }
            Record::Link { path, stamp, to } => {
                let mut header = self.header_fields(&path, stamp).header(EntryType::Symlink, 0);
                self.tar.append_link(&mut header, path.path(), to.path())
            }
            Record::HardLink { path, to } if self.rules.leaves_out(&to.path()) => Err(io::Error::other(format!(
                "/{} is a hard link to a file in /tmp, which is not kept; delete that one in the same step",
                path.path().display()
            ))),
            Record::HardLink { path, to } => {
                self.tar.append_link(&mut HeaderFields::default().header(EntryType::Link, 0), path.path(), to.path())
            }
            Record::Removed { path } => self.mark_removed(&path),
            Record::Pipe { .. } | Record::Data { .. } | Record::End => Ok(()),
        }
    }

    /// Adds `count` bytes at `offset` of the open file. A hole before them becomes zeros. If no file is open, the data
    /// belongs to a file that is left out.
    fn add_data(&mut self, offset: u64, count: u64, data: &mut impl Read) -> io::Result<()> {
        let Some(file) = self.open_file else { return Ok(()) };
        let end = offset.checked_add(count).ok_or_else(malformed)?;
        if offset < file.written || end > file.length {
            return Err(malformed());
        }

        self.write_zeros(offset - file.written)?;
        if io::copy(&mut data.take(count), self.tar.get_mut())? != count {
            return Err(malformed());
        }
        self.open_file = Some(OpenFile { written: end, ..file });
        Ok(())
    }

    /// Ends the tar. The list of removed paths goes in as a file, for the guest to apply.
    fn finish(mut self) -> io::Result<()> {
        self.close_file()?;
        if !self.removed_paths.is_empty() {
            let fields = HeaderFields { mode: 0o644, ..HeaderFields::default() };
            let mut header = fields.header(EntryType::Regular, self.removed_paths.len() as u64);
            self.tar.append_data(&mut header, REMOVED, self.removed_paths.as_slice())?;
        }
        self.tar.into_inner()?.flush()
    }

    fn header_fields(&self, path: &RawPath, saved: FileAttributes) -> HeaderFields {
        let mtime = saved.seconds.max(0) as u64;
        let mut fields = HeaderFields { mode: saved.mode, uid: saved.uid.into(), gid: saved.gid.into(), mtime };
        if let Some(owner) = self.rules.app_owner
            && saved.uid == 0
            && [CODE, APP_OWNERS_HOME].iter().any(|folder| path.path().starts_with(folder))
        {
            fields.uid = owner.into();
            fields.gid = owner.into();
        }
        fields
    }

    /// Fills the rest of the open file with zeros, up to the end of its last tar block.
    fn close_file(&mut self) -> io::Result<()> {
        let Some(file) = self.open_file.take() else { return Ok(()) };
        self.write_zeros(file.length.next_multiple_of(TAR_BLOCK_BYTES) - file.written)
    }

    fn write_zeros(&mut self, count: u64) -> io::Result<()> {
        io::copy(&mut io::repeat(0).take(count), self.tar.get_mut())?;
        Ok(())
    }

    fn mark_removed(&mut self, path: &RawPath) -> io::Result<()> {
        self.removed_paths.extend(path.path().as_os_str().as_bytes());
        self.removed_paths.push(0);
        if self.removed_paths.len() > MAX_REMOVED_BYTES {
            return Err(io::Error::other("it removes too many files"));
        }
        Ok(())
    }
}
