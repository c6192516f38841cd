//! Serves the Connect service `filesystem.Filesystem`, which does everything with files except reading and writing
//! them.

use actix_web::{HttpResponse, web};
use hearth_engine::error::Code;
use hearth_link::message::FileKind;
use hearth_link::paths::{Change, ChangeKind, PathDetails, Watch};
use serde::Deserialize;
use serde_json::{Value, json};

use super::call::Call;
use super::connect;
use super::describe::precise_timestamp;
use super::error::{E2bError, Result, refuse_option};
use crate::api::guest;

/// The bits of a mode that say who may read, write and execute.
const PERMISSION_BITS: u32 = 0o777;

/// The fields of all of the service's requests. Each method reads the fields that it needs.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Arguments {
    path: String,
    depth: u32,
    source: String,
    destination: String,
    recursive: bool,
    watcher_id: String,
    include_entry: bool,
    allow_network_mounts: bool,
}

/// Runs the service's method of the given name.
pub async fn handle(method: &str, call: Call, payload: web::Payload) -> Result<HttpResponse> {
    if method == "WatchDir" {
        let arguments = connect::read_only_message(&call, payload).await?;
        return stream_changes(&call, &arguments).await;
    }

    let arguments: Arguments = connect::read_unary(&call, payload).await?;
    let answer = match method {
        "Stat" => stat(&call, &arguments).await?,
        "ListDir" => list_folder(&call, &arguments).await?,
        "MakeDir" => make_folder(&call, &arguments).await?,
        "Move" => move_entry(&call, &arguments).await?,
        "Remove" => remove(&call, &arguments).await?,
        "CreateWatcher" => create_watcher(&call, &arguments).await?,
        "GetWatcherEvents" => take_watcher_events(&call, &arguments).await?,
        "RemoveWatcher" => remove_watcher(&call, &arguments).await?,
        _ => return Err(E2bError::unsupported(&format!("the call {method}"))),
    };
    Ok(HttpResponse::Ok().json(answer))
}

async fn stat(call: &Call, arguments: &Arguments) -> Result<Value> {
    let path = call.resolve_path(&arguments.path).await?;
    let entry = guest::call(&call.guard, call.guard.sandbox.inspect(path)).await?;
    Ok(json!({"entry": describe_entry(&entry)}))
}

async fn list_folder(call: &Call, arguments: &Arguments) -> Result<Value> {
    let path = call.resolve_path(&arguments.path).await?;
    let mut entries = guest::call(&call.guard, call.guard.sandbox.list_folder(path, arguments.depth)).await?;
    // Comparing the paths name by name puts a folder's entries directly after the folder.
    entries.sort_by(|left, right| left.path.split('/').cmp(right.path.split('/')));
    Ok(json!({"entries": Value::from_iter(entries.iter().map(describe_entry))}))
}

async fn make_folder(call: &Call, arguments: &Arguments) -> Result<Value> {
    let path = call.resolve_path(&arguments.path).await?;
    match guest::change(&call.guard, call.guard.sandbox.make_folder(path, call.user.clone())).await? {
        Some(entry) => Ok(json!({"entry": describe_entry(&entry)})),
        None => Err(Code::Conflict.because("the folder exists").into()),
    }
}

async fn move_entry(call: &Call, arguments: &Arguments) -> Result<Value> {
    let from = call.resolve_path(&arguments.source).await?;
    let to = call.resolve_path(&arguments.destination).await?;
    let entry = guest::change(&call.guard, call.guard.sandbox.move_file(from, to, call.user.clone())).await?;
    Ok(json!({"entry": describe_entry(&entry)}))
}

/// Removes a file or a folder. Removing something that does not exist succeeds.
async fn remove(call: &Call, arguments: &Arguments) -> Result<Value> {
    let path = call.resolve_path(&arguments.path).await?;
    // A client that forgot the name must not empty the sandbox, or a user's home.
    if path == "/" || arguments.path.is_empty() {
        return Err(Code::Invalid.because("give the name of what is to be removed").into());
    }
    match guest::change(&call.guard, call.guard.sandbox.remove_file(&path)).await {
        Err(error) if error.code() != Code::NotFound => Err(error.into()),
        _ => Ok(json!({})),
    }
}

/// Returns what a request asks to watch.
async fn watch_of(call: &Call, arguments: &Arguments) -> Result<Watch> {
    refuse_option("includeEntry", arguments.include_entry)?;
    refuse_option("allowNetworkMounts", arguments.allow_network_mounts)?;
    Ok(Watch { path: call.resolve_path(&arguments.path).await?, is_recursive: arguments.recursive })
}

/// Streams the changes in a folder until the caller leaves.
async fn stream_changes(call: &Call, arguments: &Arguments) -> Result<HttpResponse> {
    let watch = watch_of(call, arguments).await?;
    let mut changes = guest::call(&call.guard, call.guard.sandbox.watch_folder(watch)).await?;
    let next = async move || match changes.next().await {
        Ok(change) => Ok(Some(json!({"filesystem": describe_change(&change)}))),
        Err(error) => Err(Code::Unavailable.because(error).into()),
    };
    Ok(connect::stream_response(&call.request, json!({"start": {}}), json!({"keepalive": {}}), next))
}

/// Has the guest collect the changes in a folder, for a caller who polls for them instead of holding a stream open.
async fn create_watcher(call: &Call, arguments: &Arguments) -> Result<Value> {
    let watch = watch_of(call, arguments).await?;
    let id = guest::call(&call.guard, call.guard.sandbox.add_watcher(watch)).await?;
    Ok(json!({"watcherId": id.to_string()}))
}

async fn take_watcher_events(call: &Call, arguments: &Arguments) -> Result<Value> {
    let changes = guest::call(&call.guard, call.guard.sandbox.take_changes(watcher_id(arguments))).await?;
    Ok(json!({"events": Value::from_iter(changes.iter().map(describe_change))}))
}

async fn remove_watcher(call: &Call, arguments: &Arguments) -> Result<Value> {
    guest::call(&call.guard, call.guard.sandbox.remove_watcher(watcher_id(arguments))).await?;
    Ok(json!({}))
}

/// Returns the watcher that a request names. A malformed id becomes 0, which the guest reports as not found.
fn watcher_id(arguments: &Arguments) -> u32 {
    arguments.watcher_id.parse().unwrap_or(0)
}

fn describe_entry(details: &PathDetails) -> Value {
    let entry = &details.entry;
    let is_link = details.link_target.is_some();
    let kind = match entry.kind {
        FileKind::Folder => "FILE_TYPE_DIRECTORY",
        FileKind::Link => "FILE_TYPE_SYMLINK",
        FileKind::File | FileKind::Other => "FILE_TYPE_FILE",
    };
    let kind_letter = match entry.kind {
        _ if is_link => 'L',
        FileKind::Link => 'L',
        FileKind::Folder => 'd',
        FileKind::File | FileKind::Other => '-',
    };
    json!({
        "name": entry.name,
        "type": kind,
        "path": details.path,
        // The size is a signed 64-bit integer in E2B's schema, and Protobuf's JSON writes those as strings.
        "size": entry.bytes.min(i64::MAX as u64).to_string(),
        "mode": entry.mode & PERMISSION_BITS,
        "permissions": format!("{kind_letter}{}", format_permissions(entry.mode)),
        "owner": details.owner,
        "group": details.group,
        "modifiedTime": precise_timestamp(entry.modified.max(0).saturating_mul(1000)),
        "symlinkTarget": details.link_target,
        "isSymlink": is_link,
    })
}

/// Formats a mode's permission bits as `ls -l` does.
fn format_permissions(mode: u32) -> String {
    let mut text = String::new();
    let mut bit = 0o400;
    for letter in "rwxrwxrwx".chars() {
        text.push(if mode & bit != 0 { letter } else { '-' });
        bit >>= 1;
    }
    text
}

fn describe_change(change: &Change) -> Value {
    let kind = match change.kind {
        ChangeKind::Created => "EVENT_TYPE_CREATE",
        ChangeKind::Written => "EVENT_TYPE_WRITE",
        ChangeKind::Removed => "EVENT_TYPE_REMOVE",
        ChangeKind::MovedAway => "EVENT_TYPE_RENAME",
        ChangeKind::Attributes => "EVENT_TYPE_CHMOD",
    };
    json!({"name": change.name, "type": kind})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn permissions_are_written_as_ls_writes_them() {
        assert_eq!(format_permissions(0o751), "rwxr-x--x");
    }
}
