//! The service `filesystem.Filesystem`: all that is done to files, but for reading and writing them.

use actix_web::{HttpResponse, web};
use hearth_engine::error::Code;
use hearth_link::message::FileKind;
use hearth_link::paths::{Change, ChangeKind, Details, Watch};
use serde::Deserialize;
use serde_json::{Value, json};

use super::super::work::ask;
use super::connect::{
    Messages, unary, {self},
};
use super::data_plane::Call;
use super::{Fault, Result, refuse, timestamp};

/// What any of the calls may have.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Asked {
    path: String,
    depth: u32,
    source: String,
    destination: String,
    recursive: bool,
    watcher_id: String,
    include_entry: bool,
    allow_network_mounts: bool,
}

impl Asked {
    async fn watch(&self, call: &Call) -> Result<Watch> {
        refuse([("includeEntry", self.include_entry), ("allowNetworkMounts", self.allow_network_mounts)])?;
        Ok(Watch { path: call.resolve(&self.path).await?, is_recursive: self.recursive })
    }
}

fn describe(Details { path, entry, owner, group, link_target }: &Details) -> Value {
    let (kind, letter) = match entry.kind {
        FileKind::Folder => ("FILE_TYPE_DIRECTORY", 'd'),
        FileKind::Link => ("FILE_TYPE_SYMLINK", 'L'),
        FileKind::File | FileKind::Other => ("FILE_TYPE_FILE", '-'),
    };
    let bits =
        "rwxrwxrwx".chars().zip((0..9).rev()).map(|(right, bit)| if entry.mode >> bit & 1 == 1 { right } else { '-' });
    json!({
        "name": entry.name,
        "type": kind,
        "path": path,
        "size": entry.bytes.min(i64::MAX as u64).to_string(),
        "mode": entry.mode & 0o777,
        "permissions": String::from_iter([if link_target.is_some() { 'L' } else { letter }].into_iter().chain(bits)),
        "owner": owner,
        "group": group,
        "modifiedTime": timestamp(entry.modified.max(0).saturating_mul(1000)),
        "symlinkTarget": link_target,
        "isSymlink": link_target.is_some(),
    })
}

fn describe_change(change: &Change) -> Value {
    let kind = match change.kind {
        ChangeKind::Created => "CREATE",
        ChangeKind::Written => "WRITE",
        ChangeKind::Removed => "REMOVE",
        ChangeKind::MovedAway => "RENAME",
        ChangeKind::Attributes => "CHMOD",
    };
    json!({"name": change.name, "type": format!("EVENT_TYPE_{kind}")})
}

async fn watch(call: &Call, asked: Asked) -> Result<HttpResponse> {
    let mut changes = ask(&call.visit, call.visit.sandbox.watch_folder(asked.watch(call).await?)).await?;
    let next = async move || match changes.next().await {
        Ok(change) => Ok(Some(json!({"filesystem": describe_change(&change)}))),
        Err(error) => Err(Code::Unavailable.because(error).into()),
    };
    Ok(connect::stream(&call.request, [json!({"start": {}}), json!({"keepalive": {}})], next))
}

pub async fn answer(method: &str, call: Call, payload: web::Payload) -> Result<HttpResponse> {
    if method == "WatchDir" {
        return watch(&call, Messages::only(&call, payload).await?).await;
    }
    let asked: Asked = unary(&call, payload).await?;
    let visit = &call.visit;
    let sandbox = &visit.sandbox;
    let path = call.resolve(&asked.path);
    let user = call.user.clone();
    let watcher = asked.watcher_id.parse().unwrap_or(0);
    let answer = match method {
        "Stat" => json!({"entry": describe(&ask(visit, sandbox.inspect(path.await?)).await?)}),
        "ListDir" => {
            let mut entries = ask(visit, sandbox.list_folder(path.await?, asked.depth)).await?;
            entries.sort_by(|one, other| one.path.split('/').cmp(other.path.split('/')));
            json!({"entries": Value::from_iter(entries.iter().map(describe))})
        }
        "MakeDir" => {
            let made = ask(visit, sandbox.make_folder(path.await?, user)).await?;
            json!({"entry": describe(&made.ok_or_else(|| Code::Conflict.because("the folder exists"))?)})
        }
        "Move" => {
            let from = call.resolve(&asked.source).await?;
            let to = call.resolve(&asked.destination).await?;
            json!({"entry": describe(&ask(visit, sandbox.move_file(from, to, user)).await?)})
        }
        "Remove" => {
            // A client that forgot the name must not empty the sandbox, or a home.
            let path = Some(path.await?).filter(|path| path != "/" && !asked.path.is_empty());
            let path = path.ok_or_else(|| Code::Invalid.because("give the name of what is to be removed"))?;
            match ask(visit, sandbox.remove_file(&path)).await {
                Err(error) if error.code() != Code::NotFound => return Err(error.into()),
                _ => json!({}),
            }
        }
        "CreateWatcher" => {
            json!({"watcherId": ask(visit, sandbox.add_watcher(asked.watch(&call).await?)).await?.to_string()})
        }
        "GetWatcherEvents" => {
            json!({"events": Value::from_iter(ask(visit, sandbox.take_changes(watcher)).await?.iter().map(describe_change))})
        }
        "RemoveWatcher" => ask(visit, sandbox.remove_watcher(watcher)).await.map(|()| json!({}))?,
        _ => return Err(Fault::not_built(&format!("the call {method}"))),
    };
    Ok(HttpResponse::Ok().json(answer))
}
