//! Works on the sandbox's files for the host. All of this is done as root.
//!
//! [`content`] reads, writes and removes files. [`paths`] inspects, lists, creates and moves them. [`watch`] reports
//! changes to them. [`pack`](mod@pack) and [`unpack`](mod@unpack) copy them between sandboxes.

mod content;
mod pack;
mod paths;
mod unpack;
mod watch;

pub use self::content::{PERMISSION_BITS, UPLOAD_PREFIX, read, remove, write};
pub use self::pack::pack;
pub use self::paths::answer_path_request;
pub use self::unpack::{ensure_folder, unpack};
pub use self::watch::Watchers;
