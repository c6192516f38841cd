//! A microVM's kernel: an ELF image, and an initramfs with the guest and the modules that it needs.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{
    Read, {self},
};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::apt::Mirror;
use crate::archive::{
    Bounds, Content, {self},
};
use crate::{Progress, base, tool};

const PACKAGE: &str = "linux-image-cloud-amd64";
/// Each that the kernel does not have as a module must be built in.
const MODULES: [&str; 7] =
    ["virtio_mmio", "virtio_blk", "vmw_vsock_virtio_transport", "erofs", "overlay", "iptable_nat", "xt_REDIRECT"];
const MAX_UNPACKED: u64 = 1 << 30;

/// What the folder from `fetch` holds.
pub const IMAGE: &str = "vmlinuz";
pub const MODULES_FOLDER: &str = "modules";

/// Unpacks Debian's cloud kernel into a folder beneath the empty folder `scratch`, and returns that.
pub fn fetch(scratch: &Path, progress: Progress<'_>) -> io::Result<PathBuf> {
    let root = match Mirror::configured() {
        Some(mirror) => {
            // Debian 12's own kernel is a 6.1, which loses time when it has been frozen for long.
            let suite = if mirror.suite == "bookworm" { "bookworm-backports" } else { &mirror.suite };
            progress(&format!("fetching the cloud kernel from Debian's {suite}"));
            mirror.unpack_dependency(suite, PACKAGE, scratch)?
        }
        None => {
            progress("fetching Debian's cloud kernel with mmdebstrap");
            let tar = scratch.join("kernel.tar");
            let root = scratch.join("root");
            let mut command = Command::new("mmdebstrap");
            command.current_dir("/").env_remove("TMPDIR").args(["--variant=extract", "--mode=unshare"]);
            command.args([&format!("--include={PACKAGE}"), base::DEFAULT_SUITE]).arg(&tar);
            tool::run(command, |_| {})?;
            let bounds = Bounds { bytes: 4 << 30, entries: 200_000 };
            archive::unpack(&tar, &root, Content::Root, bounds).map_err(io::Error::other)?;
            root
        }
    };
    let first = |folder: &str, start: &str| {
        let mut entries = fs::read_dir(root.join(folder)).into_iter().flatten().flatten();
        entries.find(|entry| entry.file_name().to_string_lossy().starts_with(start)).map(|entry| entry.path())
    };
    let found = first("boot", IMAGE).zip(first("usr/lib/modules", "").or_else(|| first("lib/modules", "")));
    let (image, modules) = found.ok_or_else(|| io::Error::other(format!("{PACKAGE} holds no kernel")))?;
    let kernel = scratch.join("kernel");
    fs::create_dir(&kernel)?;
    fs::rename(image, kernel.join(IMAGE))?;
    fs::rename(modules, kernel.join(MODULES_FOLDER))?;
    rustix::fs::syncfs(fs::File::open(&kernel)?)?;
    Ok(kernel)
}

/// Firecracker boots only ELF images, and distributions ship them packed in a bzImage.
pub fn elf_image(kernel: &Path) -> io::Result<Vec<u8>> {
    let bytes = fs::read(kernel)?;
    let payload = || {
        let field = |at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
        bytes.get(0x202..0x206).filter(|mark| mark == b"HdrS")?;
        bytes.get((usize::from(bytes[0x1f1]) + 1) * 512 + field(0x248)?..)?.get(..field(0x24c)?)
    };
    let image = unpack(payload().unwrap_or(&bytes))?;
    match image.starts_with(b"\x7fELF") {
        true => Ok(image),
        false => Err(io::Error::other("it is neither a vmlinux nor a bzImage packed with gzip, lz4, xz or zstd")),
    }
}

/// What is not packed comes back as it is.
fn unpack(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let reader: Box<dyn Read> = match bytes {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::GzDecoder::new(bytes)),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(lzma_rust2::XzReader::new(bytes, false)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(bytes)?.single_frame()),
        // The kernel's build puts the unpacked length after lz4's old format, which has no end of its own.
        [0x02, 0x21, 0x4c, 0x18, .., _, _, _, _] => {
            Box::new(lz4_flex::frame::FrameDecoder::new(&bytes[..bytes.len() - 4]))
        }
        _ => Box::new(bytes),
    };
    let mut unpacked = Vec::new();
    reader.take(MAX_UNPACKED).read_to_end(&mut unpacked).map(|_| unpacked)
}

/// The first part of an initramfs: a cpio archive with what the guest loads from `/modules`, in the order of their names.
pub fn modules_archive(modules: Option<&Path>) -> io::Result<Vec<u8>> {
    let mut known = HashMap::new();
    let mut ordered = Vec::new();
    let mut cpio = Vec::new();
    modules.map_or(Ok(()), |folder| find_modules(folder, &mut known))?;
    MODULES.iter().try_for_each(|name| add_module(name, &mut known, &mut ordered))?;
    append(&mut cpio, "modules", 0o040700, b"");
    for (number, (name, module)) in ordered.iter().enumerate() {
        append(&mut cpio, &format!("modules/{number:02}-{name}"), 0o100600, module);
    }
    Ok(cpio)
}

pub fn initramfs(mut modules_archive: Vec<u8>, guest: &[u8]) -> Vec<u8> {
    append(&mut modules_archive, "init", 0o100700, guest);
    append(&mut modules_archive, "TRAILER!!!", 0, b"");
    modules_archive
}

fn find_modules(folder: &Path, known: &mut HashMap<String, PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            find_modules(&entry.path(), known)?;
        } else if let Some((name, _)) = OsStr::to_str(&entry.file_name()).and_then(|name| name.split_once(".ko")) {
            known.insert(name.replace('-', "_"), entry.path());
        }
    }
    Ok(())
}

/// After those that it names as its dependencies. A package has no `modules.dep` until it is installed.
fn add_module(
    name: &str,
    known: &mut HashMap<String, PathBuf>,
    ordered: &mut Vec<(String, Vec<u8>)>,
) -> io::Result<()> {
    let Some(path) = known.remove(&name.replace('-', "_")) else { return Ok(()) };
    let module = unpack(&fs::read(path)?)?;
    let depends = module.split(|&byte| byte == 0).find_map(|text| text.strip_prefix(b"depends="));
    String::from_utf8_lossy(depends.unwrap_or_default())
        .split(',')
        .try_for_each(|name| add_module(name, known, ordered))?;
    ordered.push((name.into(), module));
    Ok(())
}

/// In the `newc` format.
fn append(cpio: &mut Vec<u8>, name: &str, mode: usize, content: &[u8]) {
    let fields =
        [0, mode, 0, 0, 1, 0, content.len(), 0, 0, 0, 0, name.len() + 1, 0].map(|field| format!("{field:08x}"));
    for part in [format!("070701{}{name}\0", fields.concat()).as_bytes(), content] {
        cpio.extend_from_slice(part);
        cpio.resize(cpio.len().next_multiple_of(4), 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_is_an_elf_image_or_a_bzimage_that_holds_one() {
        let elf = b"\x7fELF and the rest";
        let bzimage = |packed: &[u8]| {
            let mut head = vec![0; 1024 + 5];
            head[0x1f1] = 1;
            head[0x202..0x206].copy_from_slice(b"HdrS");
            head[0x248..0x250].copy_from_slice([5, packed.len() as u32 + 4].map(u32::to_le_bytes).as_flattened());
            [&head, packed, &(elf.len() as u32).to_le_bytes(), b"more"].concat()
        };
        let block = lz4_flex::block::compress(elf);
        let lz4 = [&[0x02, 0x21, 0x4c, 0x18], &(block.len() as u32).to_le_bytes(), &block[..]].concat();
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |bytes: &[u8]| fs::write(&file, bytes).and_then(|()| elf_image(file.path()));
        for kernel in [elf.to_vec(), bzimage(&lz4), bzimage(&zstd::encode_all(&elf[..], 1).unwrap())] {
            assert_eq!(read(&kernel).unwrap(), elf);
        }
        for other in [&b""[..], &bzimage(b"BZh9"), &bzimage(&lz4)[..1030]] {
            assert!(read(other).unwrap_err().to_string().contains("neither a vmlinux nor a bzImage"));
        }
    }
}
