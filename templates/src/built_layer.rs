//! Turns the files that a build's sandbox has saved into a layer's tar. They come from a guest, so nothing is trusted:
//! no path is used on this machine, and the tar is unpacked like any other.

use std::fs::File;
use std::io::{
    BufReader, BufWriter, Read, Write, {self},
};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use hearth_link::disk::{MAGIC, Name, PAGE, REMOVED, Record, Stamp};
use tar::EntryType;

use crate::archive::header;

const MAX_INDEX: usize = 32 << 20;
const MAX_REMOVED: usize = 16 << 20;
const BLOCK: u64 = 512;
/// The guest writes these at each boot.
const GUESTS_OWN: [&str; 3] = ["etc/hostname", "etc/hosts", "etc/resolv.conf"];

struct Converter {
    tar: tar::Builder<BufWriter<File>>,
    app_owner: Option<u32>,
    /// For the lengths of the files that are still to come.
    room: u64,
    /// Of the file that is being written: how far that is, and its length.
    open: Option<(u64, u64)>,
    removed: Vec<u8>,
}

fn malformed() -> io::Error {
    io::Error::other("the sandbox's saved files are malformed")
}

/// `/tmp` is left out. With `app_owner`, that user gets what root has made in `/app`.
pub fn convert(saved: &Path, tar: &Path, app_owner: Option<u32>, max_bytes: u64) -> io::Result<()> {
    let mut saved = BufReader::with_capacity(1 << 18, File::open(saved)?);
    let tar = BufWriter::new(File::create(tar)?);
    let mut layer =
        Converter { tar: tar::Builder::new(tar), app_owner, room: max_bytes, open: None, removed: Vec::new() };
    loop {
        let mut head = [0; 12];
        saved.read_exact(&mut head)?;
        let [magic @ .., a, b, c, d] = head;
        let length =
            Some(u32::from_be_bytes([a, b, c, d]) as usize).filter(|&length| magic == *MAGIC && length <= MAX_INDEX);
        let length = length.ok_or_else(malformed)?;
        let mut index = vec![0; (head.len() + length).next_multiple_of(PAGE) - head.len()];
        saved.read_exact(&mut index)?;
        for record in serde_json::from_slice::<Vec<Record>>(&index[..length]).map_err(|_| malformed())? {
            match record {
                Record::Data { offset, bytes } => {
                    let padded = (bytes as u64).checked_next_multiple_of(PAGE as u64).ok_or_else(malformed)?;
                    let mut data = (&mut saved).take(padded);
                    layer.add_data(offset, bytes as u64, &mut data)?;
                    io::copy(&mut data, &mut io::sink())?;
                }
                Record::End => return layer.finish(),
                record => layer.add(record)?,
            }
        }
    }
}

fn is_left_out(path: &Path) -> bool {
    path.starts_with("tmp") && path != Path::new("tmp") || GUESTS_OWN.iter().any(|own| path == Path::new(own))
}

impl Converter {
    fn zeros(&mut self, count: u64) -> io::Result<()> {
        io::copy(&mut io::repeat(0).take(count), self.tar.get_mut()).map(drop)
    }

    fn add_data(&mut self, offset: u64, bytes: u64, data: &mut impl Read) -> io::Result<()> {
        let Some((written, length)) = self.open else { return Ok(()) };
        let end = offset.checked_add(bytes).filter(|&end| written <= offset && end <= length).ok_or_else(malformed)?;
        self.zeros(offset - written)?;
        self.open = Some((end, length));
        (io::copy(&mut data.take(bytes), self.tar.get_mut())? == bytes).then_some(()).ok_or_else(malformed)
    }

    fn close_file(&mut self) -> io::Result<()> {
        self.open.take().map_or(Ok(()), |(written, length)| self.zeros(length.next_multiple_of(BLOCK) - written))
    }

    fn hide(&mut self, path: &Name) -> io::Result<()> {
        self.removed.extend(path.path().as_os_str().as_bytes().iter().chain(&[0]));
        (self.removed.len() <= MAX_REMOVED).then_some(()).ok_or_else(|| io::Error::other("it removes too many files"))
    }

    fn add(&mut self, record: Record) -> io::Result<()> {
        self.close_file()?;
        let app_owner = self.app_owner;
        let stamped = |kind, bytes, path: &Name, Stamp { mode, uid, gid, seconds, .. }| {
            let owner = app_owner.filter(|_| uid == 0 && path.path().starts_with(crate::layer::CODE));
            header(kind, bytes, mode, [owner.unwrap_or(uid).into(), owner.unwrap_or(gid).into(), seconds.max(0) as u64])
        };
        match record {
            Record::Folder { path, .. }
            | Record::File { path, .. }
            | Record::Link { path, .. }
            | Record::HardLink { path, .. }
            | Record::Removed { path }
                if is_left_out(&path.path()) =>
            {
                Ok(())
            }
            Record::Folder { path, stamp, opaque } => {
                self.tar.append_data(&mut stamped(EntryType::Directory, 0, &path, stamp), path.path(), io::empty())?;
                if opaque { self.hide(&path) } else { Ok(()) }
            }
            Record::File { path, stamp, bytes } => {
                self.room = self.room.checked_sub(bytes).ok_or_else(|| io::Error::other("its files are too large"))?;
                self.open = Some((0, bytes));
                // Only the header: the content follows, piece by piece.
                self.tar.append_data(&mut stamped(EntryType::Regular, bytes, &path, stamp), path.path(), io::empty())
            }
            Record::Link { path, stamp, to } => {
                self.tar.append_link(&mut stamped(EntryType::Symlink, 0, &path, stamp), path.path(), to.path())
            }
            Record::HardLink { path, to } if is_left_out(&to.path()) => Err(io::Error::other(format!(
                "/{} is a hard link to a file in /tmp, which is not kept; delete that one in the same step",
                path.path().display()
            ))),
            Record::HardLink { path, to } => {
                self.tar.append_link(&mut header(EntryType::Link, 0, 0, [0; 3]), path.path(), to.path())
            }
            Record::Removed { path } => self.hide(&path),
            Record::Pipe { .. } | Record::Data { .. } | Record::End => Ok(()),
        }
    }

    fn finish(mut self) -> io::Result<()> {
        self.close_file()?;
        if !self.removed.is_empty() {
            self.tar.append_data(
                &mut header(EntryType::Regular, self.removed.len() as u64, 0o644, [0; 3]),
                REMOVED,
                &self.removed[..],
            )?;
        }
        self.tar.into_inner()?.flush()
    }
}
