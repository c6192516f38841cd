//! This module formats sizes in bytes for messages to users.

/// The units, in the order in which they are tried.
const UNITS: [(u64, &str); 6] =
    [(1 << 40, "TiB"), (1 << 30, "GiB"), (1 << 20, "MiB"), (1_000_000_000, "GB"), (1_000_000, "MB"), (1 << 10, "KiB")];

/// Formats a size as users write it in settings, such as `512MiB`. The result is exact, and never rounded.
pub fn format_size(bytes: u64) -> String {
    for (unit_bytes, unit) in UNITS {
        if bytes > 0 && bytes.is_multiple_of(unit_bytes) {
            return format!("{}{unit}", bytes / unit_bytes);
        }
    }
    format!("{bytes}B")
}
