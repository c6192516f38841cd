//! Work on a sandbox's files that moves no content.

use serde::{Deserialize, Serialize};

use crate::message::FileEntry;

/// Every path is absolute, and every reply refusable.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PathRequest {
    /// Replies with this user's home folder.
    Home(String),
    /// Replies with [`Details`].
    Inspect(String),
    /// Replies `()`, and goes on with a list of [`Details`], down to `depth` folders. Links are not entered.
    List { path: String, depth: u32 },
    /// What is new belongs to `user`. Replies with [`Details`], or `None` if the folder was there.
    MakeFolder { path: String, user: String },
    /// Makes the folders above `to`, for `user`. Replies with [`Details`].
    Move { from: String, to: String, user: String },
    /// Replies `()`, and goes on with each [`Change`].
    Watch(Watch),
    /// Replies with the id of a watcher, which outlasts incarnations.
    AddWatcher(Watch),
    /// Replies `()`, and goes on with a list of each [`Change`] since the last call.
    TakeChanges(u32),
    /// Replies `()`.
    RemoveWatcher(u32),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watch {
    pub path: String,
    pub is_recursive: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Details {
    pub path: String,
    /// A link has the kind and the mode of its target, if that exists.
    pub entry: FileEntry,
    pub owner: String,
    pub group: String,
    pub link_target: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// From the watched folder.
    pub name: String,
    pub kind: ChangeKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    /// Also for what was moved to this name.
    Created,
    Written,
    Removed,
    MovedAway,
    Attributes,
}
