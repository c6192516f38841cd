//! Works on the sandbox's files for the host. All of this is done as root.
//!
//! [`content`] reads, writes and removes files. [`paths`] inspects, lists, creates and moves them. [`watch`] reports
//! changes to them.

mod content;
mod paths;
mod watch;

pub use self::content::{PERMISSION_BITS, UPLOAD_PREFIX, read, remove, write};
pub use self::paths::answer_path_request;
pub use self::watch::Watchers;
