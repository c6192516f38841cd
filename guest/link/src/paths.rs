//! Defines the requests that inspect, list, create, move and watch a sandbox's files, and the types that describe
//! files.

use serde::{Deserialize, Serialize};

/// A request about files that carries no content. Every path is absolute, and every reply is refusable.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PathRequest {
    /// Replies with this user's home folder.
    Home(String),
    /// Replies with the [`PathDetails`] of a path.
    Inspect(String),
    /// Replies `()`, followed by a list of [`PathDetails`] for `depth` levels of a folder. Links are not followed.
    List { path: String, depth: u32 },
    /// Creates a folder and its parents for `user`. Replies with [`PathDetails`], or with `None` if the folder existed.
    MakeFolder { path: String, user: String },
    /// Renames a path, after creating the folders above `to` for `user`. Replies with [`PathDetails`].
    Move { from: String, to: String, user: String },
    /// Replies `()`, followed by each [`Change`] as it happens.
    Watch(Watch),
    /// Starts a watcher that outlives the stream and the incarnation. Replies with its id.
    AddWatcher(Watch),
    /// Replies `()`, followed by a list of each [`Change`] that this watcher has seen since the last call.
    TakeChanges(u32),
    /// Stops a watcher. Replies `()`.
    RemoveWatcher(u32),
}

/// A folder to watch for changes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watch {
    pub path: String,
    pub is_recursive: bool,
}

/// The basic facts about a file or a folder.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileEntry {
    pub name: String,
    pub kind: FileKind,
    pub bytes: u64,
    pub mode: u32,
    /// The time of the last change, in seconds since 1970.
    pub modified: i64,
}

/// The type of a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Folder,
    Link,
    Other,
}

/// A [`FileEntry`] together with its path, its owner and, for a link, its target.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathDetails {
    pub path: String,
    /// A link has the kind and the mode of its target, if that exists.
    pub entry: FileEntry,
    pub owner: String,
    pub group: String,
    pub link_target: Option<String>,
}

/// One change in a watched folder.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// The path that has changed, relative to the watched folder.
    pub name: String,
    pub kind: ChangeKind,
}

/// What has happened to a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    /// The path was created, or something was moved to it.
    Created,
    Written,
    Removed,
    MovedAway,
    Attributes,
}
