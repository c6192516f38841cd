//! Prepares what a microVM boots: a kernel as an ELF image, and an initramfs with the guest and the kernel modules
//! that the guest needs.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use crate::apt::Mirror;
use crate::archive::{Bounds, Content};
use crate::{Progress, archive, base, tool};

const PACKAGE: &str = "linux-image-cloud-amd64";
const PACKAGE_BOUNDS: Bounds = Bounds { bytes: 4 << 30, entries: 200_000 };
/// The features that the guest needs. Any that the kernel does not have as a module must be built in.
const MODULES: [&str; 7] =
    ["virtio_mmio", "virtio_blk", "vmw_vsock_virtio_transport", "erofs", "overlay", "iptable_nat", "xt_REDIRECT"];
const MAX_DECOMPRESSED_BYTES: u64 = 1 << 30;

// The offsets of the fields in a bzImage's header, from the Linux x86 boot protocol.
const SETUP_SECTORS_FIELD: usize = 0x1f1;
const MAGIC_FIELD: usize = 0x202;
const PAYLOAD_OFFSET_FIELD: usize = 0x248;
const PAYLOAD_LENGTH_FIELD: usize = 0x24c;
const SECTOR_BYTES: usize = 512;

/// The kernel's file in the folder that [`fetch`] returns.
pub const IMAGE: &str = "vmlinuz";
/// The folder of modules in the folder that [`fetch`] returns.
pub const MODULES_FOLDER: &str = "modules";

/// Unpacks Debian's cloud kernel into a new folder beneath the empty folder `scratch`, and returns the new folder.
pub fn fetch(scratch: &Path, progress: Progress<'_>) -> io::Result<PathBuf> {
    let package = match Mirror::configured() {
        Some(mirror) => {
            // Debian 12's own kernel is a 6.1, which loses time when it has been frozen for long.
            let suite = if mirror.suite == "bookworm" { "bookworm-backports" } else { &mirror.suite };
            progress(&format!("fetching the cloud kernel from Debian's {suite}"));
            mirror.unpack_dependency(suite, PACKAGE, scratch)?
        }
        None => {
            progress("fetching Debian's cloud kernel with mmdebstrap");
            unpack_with_mmdebstrap(scratch)?
        }
    };

    let no_kernel = || io::Error::other(format!("{PACKAGE} holds no kernel"));
    let image = find_entry(&package.join("boot"), IMAGE).ok_or_else(no_kernel)?;
    // Either folder has one entry, which is named after the kernel's version.
    let modules = ["usr/lib/modules", "lib/modules"]
        .iter()
        .find_map(|folder| find_entry(&package.join(folder), ""))
        .ok_or_else(no_kernel)?;

    let kernel = scratch.join("kernel");
    fs::create_dir(&kernel)?;
    fs::rename(image, kernel.join(IMAGE))?;
    fs::rename(modules, kernel.join(MODULES_FOLDER))?;
    rustix::fs::syncfs(fs::File::open(&kernel)?)?;
    Ok(kernel)
}

/// Unpacks the kernel's package on a machine that has no Debian mirror, and returns the root of its files.
fn unpack_with_mmdebstrap(scratch: &Path) -> io::Result<PathBuf> {
    let tar = scratch.join("kernel.tar");
    let mut command = Command::new("mmdebstrap");
    command.current_dir("/").env_remove("TMPDIR").args(["--variant=extract", "--mode=unshare"]);
    command.args([&format!("--include={PACKAGE}"), base::DEFAULT_SUITE]).arg(&tar);
    tool::run(command, |_| {})?;

    let root = scratch.join("root");
    archive::unpack(&tar, &root, Content::Root, PACKAGE_BOUNDS).map_err(io::Error::other)?;
    Ok(root)
}

/// Returns an entry of `folder` whose name starts with `prefix`. An empty prefix matches any entry.
fn find_entry(folder: &Path, prefix: &str) -> Option<PathBuf> {
    let mut entries = fs::read_dir(folder).ok()?.flatten();
    entries.find(|entry| entry.file_name().to_string_lossy().starts_with(prefix)).map(|entry| entry.path())
}

/// Reads a kernel, and returns it as an ELF image. Firecracker boots only those, and distributions ship them
/// compressed inside a bzImage.
pub fn elf_image(kernel: &Path) -> io::Result<Vec<u8>> {
    let bytes = fs::read(kernel)?;
    let image = decompress(bzimage_payload(&bytes).unwrap_or(&bytes))?;
    if !image.starts_with(b"\x7fELF") {
        return Err(io::Error::other("it is neither a vmlinux nor a bzImage packed with gzip, lz4, xz or zstd"));
    }
    Ok(image)
}

/// Returns the compressed kernel inside a bzImage, or `None` if `bytes` is not a whole bzImage.
fn bzimage_payload(bytes: &[u8]) -> Option<&[u8]> {
    if !bytes.get(MAGIC_FIELD..)?.starts_with(b"HdrS") {
        return None;
    }
    let read_u32 = |offset: usize| Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?) as usize);

    // The payload's offset counts from the end of the boot sector and the setup code.
    let setup_end = (1 + usize::from(bytes[SETUP_SECTORS_FIELD])) * SECTOR_BYTES;
    let start = setup_end + read_u32(PAYLOAD_OFFSET_FIELD)?;
    bytes.get(start..start + read_u32(PAYLOAD_LENGTH_FIELD)?)
}

/// Decompresses gzip, xz, zstd or lz4. Any other data comes back as it is.
fn decompress(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let allow_multiple_streams = false;
    let reader: Box<dyn Read> = match bytes {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::GzDecoder::new(bytes)),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(lzma_rust2::XzReader::new(bytes, allow_multiple_streams)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(bytes)?.single_frame()),
        // The kernel's build appends four bytes of length. lz4's old format has no end mark, so they must be cut off.
        [0x02, 0x21, 0x4c, 0x18, .., _, _, _, _] => {
            Box::new(lz4_flex::frame::FrameDecoder::new(&bytes[..bytes.len() - 4]))
        }
        _ => Box::new(bytes),
    };
    let mut decompressed = Vec::new();
    reader.take(MAX_DECOMPRESSED_BYTES).read_to_end(&mut decompressed)?;
    Ok(decompressed)
}

/// Returns the first part of an initramfs: an unfinished cpio archive of the modules that the guest needs.
///
/// The guest loads the files in `/modules` in the order of their names, so each name starts with a number.
pub fn modules_archive(modules_folder: Option<&Path>) -> io::Result<Vec<u8>> {
    let mut modules = ModuleSelection::default();
    if let Some(folder) = modules_folder {
        modules.scan(folder)?;
    }
    for name in MODULES {
        modules.select(name)?;
    }

    let mut cpio = Vec::new();
    append_cpio_entry(&mut cpio, "modules", 0o040700, b"");
    for (number, (name, content)) in modules.selected.iter().enumerate() {
        append_cpio_entry(&mut cpio, &format!("modules/{number:02}-{name}"), 0o100600, content);
    }
    Ok(cpio)
}

/// Completes what [`modules_archive`] returned, by adding the guest as `/init` and ending the archive.
pub fn initramfs(mut modules_archive: Vec<u8>, guest: &[u8]) -> Vec<u8> {
    append_cpio_entry(&mut modules_archive, "init", 0o100700, guest);
    append_cpio_entry(&mut modules_archive, "TRAILER!!!", 0, b"");
    modules_archive
}

/// Chooses kernel modules, and puts them in an order in which they can be loaded.
#[derive(Default)]
struct ModuleSelection {
    /// The file of each module that has not been selected. A key has `_` wherever the name has `-`.
    available: HashMap<String, PathBuf>,
    /// The name and the content of each selected module.
    selected: Vec<(String, Vec<u8>)>,
}

impl ModuleSelection {
    /// Makes every module beneath `folder` available.
    fn scan(&mut self, folder: &Path) -> io::Result<()> {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                self.scan(&entry.path())?;
            } else if let Some((name, _)) = entry.file_name().to_str().and_then(|name| name.split_once(".ko")) {
                self.available.insert(name.replace('-', "_"), entry.path());
            }
        }
        Ok(())
    }

    /// Selects a module after its dependencies. This does nothing if the module is built in or already selected.
    fn select(&mut self, name: &str) -> io::Result<()> {
        let Some(path) = self.available.remove(&name.replace('-', "_")) else { return Ok(()) };
        let content = decompress(&fs::read(path)?)?;

        // A package has no `modules.dep` until it is installed, so the list comes from the module itself.
        let depends = content.split(|&byte| byte == 0).find_map(|text| text.strip_prefix(b"depends="));
        for dependency in String::from_utf8_lossy(depends.unwrap_or_default()).split(',') {
            self.select(dependency)?;
        }
        self.selected.push((name.into(), content));
        Ok(())
    }
}

/// Appends an entry in cpio's `newc` format.
fn append_cpio_entry(cpio: &mut Vec<u8>, name: &str, mode: usize, content: &[u8]) {
    // The fields are the inode, mode, user, group, link count, time, size, four device numbers, the name's size and a
    // checksum.
    let fields = [0, mode, 0, 0, 1, 0, content.len(), 0, 0, 0, 0, name.len() + 1, 0];
    let fields = fields.map(|field| format!("{field:08x}")).concat();
    let header = format!("070701{fields}{name}\0");

    for part in [header.as_bytes(), content] {
        cpio.extend_from_slice(part);
        cpio.resize(cpio.len().next_multiple_of(4), 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ELF: &[u8] = b"\x7fELF and the rest";

    fn bzimage(compressed: &[u8]) -> Vec<u8> {
        let mut head = vec![0; 1024 + 5];
        head[0x1f1] = 1;
        head[0x202..0x206].copy_from_slice(b"HdrS");
        head[0x248..0x250].copy_from_slice([5, compressed.len() as u32 + 4].map(u32::to_le_bytes).as_flattened());
        [&head, compressed, &(ELF.len() as u32).to_le_bytes(), b"more"].concat()
    }

    fn lz4_bzimage() -> Vec<u8> {
        let block = lz4_flex::block::compress(ELF);
        bzimage(&[&[0x02, 0x21, 0x4c, 0x18], &(block.len() as u32).to_le_bytes(), &block[..]].concat())
    }

    fn read_kernel(bytes: &[u8]) -> io::Result<Vec<u8>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        elf_image(file.path())
    }

    #[test]
    fn a_kernel_is_an_elf_image_or_a_bzimage_that_holds_one() {
        for kernel in [ELF.to_vec(), lz4_bzimage(), bzimage(&zstd::encode_all(ELF, 1).unwrap())] {
            assert_eq!(read_kernel(&kernel).unwrap(), ELF);
        }
    }

    #[test]
    fn any_other_file_is_refused() {
        for other in [&b""[..], &bzimage(b"BZh9"), &lz4_bzimage()[..1030]] {
            assert!(read_kernel(other).unwrap_err().to_string().contains("neither a vmlinux nor a bzImage"));
        }
    }

    #[test]
    fn a_module_comes_after_its_dependencies() {
        let folder = tempfile::TempDir::new().unwrap();
        fs::write(folder.path().join("erofs.ko"), "\0depends=lib-crc\0").unwrap();
        fs::write(folder.path().join("lib_crc.ko"), "").unwrap();
        let cpio = String::from_utf8(modules_archive(Some(folder.path())).unwrap()).unwrap();
        assert!(cpio.contains("modules/00-lib-crc\0") && cpio.contains("modules/01-erofs\0"), "{cpio:?}");
    }
}
