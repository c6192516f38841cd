//! The certificates that programs trust: the template's, and the host's, among which is the gateway's authority.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

pub const ALL_ROOTS: &str = "/run/hearth/ca-bundle.pem";
/// Node has roots of its own, and takes long to read more.
pub const ADDED_ROOTS: &str = "/run/hearth/ca-added.pem";
const STAGED: &str = "/run/hearth/ca-staged";
const TEMPLATES_ROOTS: [&str; 2] = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];
const END: &str = "-----END CERTIFICATE-----\n";

/// `from_host` is PEM.
pub fn write(from_host: &str) -> io::Result<()> {
    let own =
        TEMPLATES_ROOTS.iter().filter(|path| Path::new(path).is_file()).find_map(|path| fs::read_to_string(path).ok());
    let own = own.unwrap_or_default();
    let known: HashSet<_> = own.split_inclusive(END).collect();
    let added: String = from_host.split_inclusive(END).filter(|certificate| !known.contains(certificate)).collect();
    for (path, text) in [(ALL_ROOTS, &format!("{added}{own}")), (ADDED_ROOTS, &added)] {
        let _ = fs::remove_file(STAGED);
        File::create_new(STAGED)?.write_all(text.as_bytes())?;
        fs::rename(STAGED, path)?;
    }
    Ok(())
}
