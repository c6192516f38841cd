//! Inspects, lists, makes and moves files for the host, as root.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hearth_link::Stream;
use hearth_link::paths::{Details, PathRequest};

use crate::account::Account;
use crate::processes::Processes;
use crate::serve::{reply, send, send_list};
use crate::watch::{Watcher, Watchers};
use crate::{Step, files};

/// Of users or of groups, by id.
struct Names(HashMap<u32, String>);

impl Names {
    fn read(table: &str) -> Self {
        let entry = |line: &str| {
            let mut fields = line.split(':');
            fields.next().map(String::from).zip(fields.nth(1)?.parse().ok()).map(|(name, id)| (id, name))
        };
        // The first line for an id holds.
        Self(String::from_utf8_lossy(&fs::read(table).unwrap_or_default()).lines().rev().filter_map(entry).collect())
    }

    fn of(&self, id: u32) -> String {
        self.0.get(&id).cloned().unwrap_or_else(|| id.to_string())
    }
}

struct Inspector {
    users: Names,
    groups: Names,
}

impl Inspector {
    fn new() -> Self {
        Self { users: Names::read("/etc/passwd"), groups: Names::read("/etc/group") }
    }

    fn inspect(&self, path: &Path) -> io::Result<Details> {
        let beneath_a_file = |error: io::Error| match error.kind() {
            io::ErrorKind::NotADirectory => io::Error::new(io::ErrorKind::NotFound, error),
            _ => error,
        };
        let own = path.symlink_metadata().map_err(beneath_a_file).step(&format!("find {}", path.display()))?;
        let link_target = own.is_symlink().then(|| path.canonicalize().or_else(|_| path.read_link())).transpose()?;
        let shown = link_target.as_ref().and_then(|_| path.metadata().ok());
        Ok(Details {
            path: path.to_string_lossy().into(),
            entry: files::describe(path, shown.as_ref().unwrap_or(&own)),
            owner: self.users.of(own.uid()),
            group: self.groups.of(own.gid()),
            link_target: link_target.map(|target| target.to_string_lossy().into()),
        })
    }
}

pub async fn answer(
    request: PathRequest,
    processes: &Processes,
    watchers: &Watchers,
    stream: &mut Stream,
) -> io::Result<()> {
    let inspect = |path: &str| Inspector::new().inspect(Path::new(path));
    processes.until_proceeding().await;
    match request {
        PathRequest::Home(user) => reply(stream, Account::prepare(&user).map(|account| account.home)).await,
        PathRequest::Inspect(path) => reply(stream, inspect(&path)).await,
        PathRequest::List { path, depth } => list(Path::new(&path), depth, stream).await,
        PathRequest::MakeFolder { path, .. } if Path::new(&path).is_dir() => reply(stream, Ok(None::<Details>)).await,
        PathRequest::MakeFolder { path, user } => {
            let made = Account::prepare(&user).and_then(|account| files::make_folders(Path::new(&path), &account));
            let made = made.and_then(|()| fs::read_dir(&path)).step(&format!("make the folder {path}"));
            reply(stream, made.and_then(|_| inspect(&path)).map(Some)).await
        }
        PathRequest::Move { from, to, user } => {
            let above = Path::new(&to).parent().unwrap_or(Path::new("/"));
            let moved = fs::symlink_metadata(&from)
                .and_then(|_| files::make_folders(above, &Account::prepare(&user)?))
                .and_then(|()| fs::rename(&from, &to));
            reply(stream, moved.step(&format!("move {from} to {to}")).and_then(|()| inspect(&to))).await
        }
        PathRequest::Watch(watch) => match Watcher::new(&watch) {
            Ok(mut watcher) => {
                reply(stream, Ok(())).await?;
                loop {
                    for change in watcher.next_changes().await? {
                        send(stream, change).await?;
                    }
                }
            }
            Err(error) => reply::<()>(stream, Err(error)).await,
        },
        PathRequest::AddWatcher(watch) => reply(stream, watchers.add(&watch)).await,
        PathRequest::TakeChanges(id) => match watchers.take_changes(id) {
            Ok(changes) => {
                reply(stream, Ok(())).await?;
                send_list(stream, changes).await
            }
            Err(error) => reply::<()>(stream, Err(error)).await,
        },
        PathRequest::RemoveWatcher(id) => reply(stream, watchers.remove(id)).await,
    }
}

async fn list(top: &Path, depth: u32, stream: &mut Stream) -> io::Result<()> {
    if let Err(error) = fs::read_dir(top).step(&format!("list {}", top.display())) {
        return reply::<()>(stream, Err(error)).await;
    }
    reply(stream, Ok(())).await?;
    let inspector = Inspector::new();
    let mut pending = vec![(top.to_owned(), depth)];
    while let Some((folder, depth)) = pending.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            if depth > 1 && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                pending.push((entry.path(), depth - 1));
            }
            if let Ok(details) = inspector.inspect(&entry.path())
                && !files::is_unfinished(&details.entry.name)
            {
                send(stream, Some(details)).await?;
            }
        }
    }
    send(stream, None::<Details>).await
}
