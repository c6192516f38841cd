//! The operating system and the CPU architecture that an image is built for.

use std::io;

use serde::Deserialize;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
}

impl Platform {
    /// Returns a name such as `linux/amd64`.
    pub fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }

    pub fn is_linux_on(&self, architecture: &str) -> bool {
        self.os == "linux" && self.architecture == architecture
    }
}

/// Returns this machine's architecture, by the name that images use for it.
pub fn own_architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// How many of a program's first bytes [`elf_architecture`] needs.
pub const ELF_HEADER_BYTES: usize = 20;

/// Returns the architecture of a program, or `None` if it is not an ELF file for a well-known one.
pub fn elf_architecture(header: &[u8; ELF_HEADER_BYTES]) -> Option<&'static str> {
    if !header.starts_with(b"\x7fELF") {
        return None;
    }
    let machine = u16::from_le_bytes([header[18], header[19]]);
    match machine {
        3 => Some("386"),
        40 => Some("arm"),
        62 => Some("amd64"),
        183 => Some("arm64"),
        243 => Some("riscv64"),
        _ => None,
    }
}

/// Returns the error for an image that is built for the platforms `found`, and not for the architecture `wanted`.
pub fn wrong_platform(found: &str, wanted: &str) -> io::Error {
    io::Error::other(format!(
        "it is for {found}, and the server needs linux/{wanted}; build it with `--platform linux/{wanted}`"
    ))
}
