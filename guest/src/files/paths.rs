//! Answers each [`PathRequest`]. These requests inspect, list, create, move and watch files, and carry no content.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hearth_link::Stream;
use hearth_link::paths::{PathDetails, PathRequest, Watch};

use super::content;
use super::watch::{Watcher, Watchers};
use crate::account::{self, Account};
use crate::error::Context;
use crate::processes::Processes;
use crate::reply::{send, send_list, send_refusal, send_result};

pub async fn answer_path_request(
    request: PathRequest,
    processes: &Processes,
    watchers: &Watchers,
    stream: &mut Stream,
) -> io::Result<()> {
    processes.until_resumed().await;
    match request {
        PathRequest::Home(user) => send_result(stream, Account::prepare(&user).map(|account| account.home)).await,
        PathRequest::Inspect(path) => send_result(stream, inspect(&path)).await,
        PathRequest::List { path, depth } => list(Path::new(&path), depth, stream).await,
        PathRequest::MakeFolder { path, user } => send_result(stream, make_folder(&path, &user)).await,
        PathRequest::Move { from, to, user } => send_result(stream, move_path(&from, &to, &user)).await,
        PathRequest::Watch(watch) => stream_changes(&watch, stream).await,
        PathRequest::AddWatcher(watch) => send_result(stream, watchers.add(&watch)).await,
        PathRequest::TakeChanges(id) => match watchers.take_changes(id) {
            Ok(changes) => {
                send_result(stream, Ok(())).await?;
                send_list(stream, changes).await
            }
            Err(error) => send_refusal(stream, error).await,
        },
        PathRequest::RemoveWatcher(id) => send_result(stream, watchers.remove(id)).await,
    }
}

fn inspect(path: &str) -> io::Result<PathDetails> {
    Inspector::new().inspect(Path::new(path))
}

/// Creates a folder and its parents for `user`. Returns `None` if the folder already exists.
fn make_folder(path: &str, user: &str) -> io::Result<Option<PathDetails>> {
    if Path::new(path).is_dir() {
        return Ok(None);
    }
    let step = format!("make the folder {path}");
    let account = Account::prepare(user).context(&step)?;
    content::create_folders(Path::new(path), &account).context(&step)?;
    // If a file is in the way, nothing was created, and this gives the error.
    fs::read_dir(path).context(&step)?;
    inspect(path).map(Some)
}

/// Renames `from` to `to`, after creating the folders above `to` for `user`.
fn move_path(from: &str, to: &str, user: &str) -> io::Result<PathDetails> {
    let step = format!("move {from} to {to}");
    // No folder is created for a source that does not exist.
    fs::symlink_metadata(from).context(&step)?;

    let account = Account::prepare(user).context(&step)?;
    let parent = Path::new(to).parent().unwrap_or(Path::new("/"));
    content::create_folders(parent, &account).context(&step)?;
    fs::rename(from, to).context(&step)?;
    inspect(to)
}

/// Sends each change in a folder as it happens, until the host drops the stream.
async fn stream_changes(watch: &Watch, stream: &mut Stream) -> io::Result<()> {
    let mut watcher = match Watcher::new(watch) {
        Ok(watcher) => watcher,
        Err(error) => return send_refusal(stream, error).await,
    };
    send_result(stream, Ok(())).await?;
    loop {
        for change in watcher.next_changes().await? {
            send(stream, change).await?;
        }
    }
}

/// Sends the details of everything in `top`, down to `depth` levels. Entries that cannot be read are left out, and so
/// are the temporary files of uploads.
async fn list(top: &Path, depth: u32, stream: &mut Stream) -> io::Result<()> {
    if let Err(error) = fs::read_dir(top).context(&format!("list {}", top.display())) {
        return send_refusal(stream, error).await;
    }
    send_result(stream, Ok(())).await?;

    let inspector = Inspector::new();
    let mut pending = vec![(top.to_owned(), depth)];
    while let Some((folder, levels_left)) = pending.pop() {
        let Ok(entries) = fs::read_dir(folder) else { continue };
        for entry in entries.flatten() {
            if levels_left > 1 && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                pending.push((entry.path(), levels_left - 1));
            }
            if let Ok(details) = inspector.inspect(&entry.path())
                && !content::is_partial_upload(&details.entry.name)
            {
                send(stream, Some(details)).await?;
            }
        }
    }
    send(stream, None::<PathDetails>).await
}

/// Describes files. It reads the names of users and groups once, for any number of files.
struct Inspector {
    users: NamesById,
    groups: NamesById,
}

impl Inspector {
    fn new() -> Self {
        Self { users: NamesById::read(account::PASSWD_FILE), groups: NamesById::read(account::GROUP_FILE) }
    }

    /// Describes `path`. A link is described by the metadata of its target, if that exists, but keeps its own owner.
    fn inspect(&self, path: &Path) -> io::Result<PathDetails> {
        let metadata = path
            .symlink_metadata()
            .map_err(|error| match error.kind() {
                // To a user, a path that leads through a file simply does not exist.
                io::ErrorKind::NotADirectory => io::Error::new(io::ErrorKind::NotFound, error),
                _ => error,
            })
            .context(&format!("find {}", path.display()))?;

        let mut link_target = None;
        let mut target_metadata = None;
        if metadata.is_symlink() {
            // A dangling link cannot be resolved, so its target is given as it is written.
            let target = path.canonicalize().or_else(|_| path.read_link())?;
            link_target = Some(target.to_string_lossy().into());
            target_metadata = path.metadata().ok();
        }

        Ok(PathDetails {
            path: path.to_string_lossy().into(),
            entry: content::describe(path, target_metadata.as_ref().unwrap_or(&metadata)),
            owner: self.users.name_of(metadata.uid()),
            group: self.groups.name_of(metadata.gid()),
            link_target,
        })
    }
}

/// The names of users, or of groups.
struct NamesById(HashMap<u32, String>);

impl NamesById {
    /// Reads `/etc/passwd` or `/etc/group`. Where several lines have the same id, the first one counts.
    fn read(path: &str) -> Self {
        let mut names = HashMap::new();
        for line in account::read_table(path).lines() {
            let fields: Vec<&str> = line.split(':').collect();
            if let [name, _password, id, ..] = fields[..]
                && let Ok(id) = id.parse()
            {
                names.entry(id).or_insert_with(|| name.to_owned());
            }
        }
        Self(names)
    }

    /// Returns the name for `id`, or the number itself if it has no name.
    fn name_of(&self, id: u32) -> String {
        self.0.get(&id).cloned().unwrap_or_else(|| id.to_string())
    }
}
