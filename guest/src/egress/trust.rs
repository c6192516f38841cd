//! Writes the bundles of root certificates that programs trust.
//!
//! They hold the template's own roots and the host's. The host's include the gateway's certificate authority.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

/// The bundle with the roots of both the host and the template.
pub const ALL_ROOTS_FILE: &str = "/run/hearth/ca-bundle.pem";
/// The bundle with only the roots that the template lacks. It is for Node, which has roots built in and is slow to read
/// more.
pub const ADDED_ROOTS_FILE: &str = "/run/hearth/ca-added.pem";
const STAGING_FILE: &str = "/run/hearth/ca-staged";
/// The places where Linux distributions keep their roots.
const TEMPLATE_ROOTS_FILES: [&str; 2] = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];
const CERTIFICATE_END: &str = "-----END CERTIFICATE-----\n";

/// Writes both bundles. `host_roots` is in PEM.
pub fn write_bundles(host_roots: &str) -> io::Result<()> {
    let template_roots = read_template_roots().unwrap_or_default();
    let known: HashSet<&str> = template_roots.split_inclusive(CERTIFICATE_END).collect();
    let added_roots: String =
        host_roots.split_inclusive(CERTIFICATE_END).filter(|certificate| !known.contains(certificate)).collect();

    replace_file(ALL_ROOTS_FILE, &format!("{added_roots}{template_roots}"))?;
    replace_file(ADDED_ROOTS_FILE, &added_roots)
}

fn read_template_roots() -> Option<String> {
    TEMPLATE_ROOTS_FILES.iter().filter(|path| Path::new(path).is_file()).find_map(|path| fs::read_to_string(path).ok())
}

/// Replaces a file atomically, so that a running program never reads half a bundle.
fn replace_file(path: &str, text: &str) -> io::Result<()> {
    let _ = fs::remove_file(STAGING_FILE);
    File::create_new(STAGING_FILE)?.write_all(text.as_bytes())?;
    fs::rename(STAGING_FILE, path)
}
