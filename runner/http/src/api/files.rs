//! Serves `/v1/sandboxes/{id}/files/{path}`, which reads, writes and removes the files in a sandbox.

use std::path::Path;

use actix_web::{HttpRequest, HttpResponse, web};
use bytes::BytesMut;
use hearth_engine::error::{Code, Result};
use hearth_engine::sandboxes::UseGuard;
use hearth_link::Stream;
use hearth_link::message::{FileEntry, FileKind};
use hearth_model::clock::rfc3339;
use hearth_pool::FileOrFolder;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::extract::SandboxInPath;
use super::guest;
use super::input::{UPLOAD_TIMEOUT, path_after, query};
use super::operation::{OCTET_STREAM, Operation};
use super::output::{StreamResult, no_content, streamed, with_recovery_header};
use super::paging::{List, whole_list};
use crate::headers;
use crate::request_body::BodyReader;
use crate::response_body::{BodySender, StreamError};

/// How many segments `/v1/sandboxes/{id}/files` has.
const PREFIX_SEGMENTS: usize = 4;
const DOWNLOAD_PIECE_BYTES: usize = 128 << 10;
/// The last second of the year 9999. RFC 3339 cannot express a later time, but a sandbox can give a file one.
const MAX_TIMESTAMP_SECONDS: i64 = 253_402_300_799;
/// All the permission bits, including setuid, setgid and the sticky bit.
const MAX_MODE: u32 = 0o7777;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /sandboxes/{id}/files{path:(/.*)?}", read, "Returns a file's bytes, or lists a folder.")
            .returns::<List<File>>()
            .returns_bytes(OCTET_STREAM),
        Operation::new("PUT /sandboxes/{id}/files{path:(/.*)?}", write, "Writes a file, and creates its folders.")
            .query::<WriteQuery>()
            .takes_bytes()
            .returns::<File>(),
        Operation::new("DELETE /sandboxes/{id}/files{path:(/.*)?}", remove, "Removes a file, or a whole folder."),
    ]
}

/// Returns the absolute path, inside the sandbox, that the request names.
fn file_path(request: &HttpRequest) -> Result<String> {
    match path_after(request, PREFIX_SEGMENTS) {
        Some(path) => Ok(format!("/{}", path.trim_start_matches('/'))),
        None => Err(Code::Invalid.because("a path is UTF-8 with no NUL, percent-encoded")),
    }
}

/// A file, a folder or a link in a sandbox.
#[derive(Serialize, JsonSchema)]
struct File {
    name: String,
    /// One of `file`, `folder`, `link` and `other`.
    #[schemars(with = "String")]
    kind: FileKind,
    bytes: u64,
    /// The permissions in octal, such as `644`.
    mode: String,
    modified_at: String,
}

fn describe(entry: &FileEntry) -> File {
    File {
        name: entry.name.clone(),
        kind: entry.kind,
        bytes: entry.bytes,
        mode: format!("{:o}", entry.mode),
        modified_at: rfc3339(entry.modified.clamp(0, MAX_TIMESTAMP_SECONDS) * 1000),
    }
}

async fn read(SandboxInPath(sandbox): SandboxInPath, request: HttpRequest) -> Result<HttpResponse> {
    let path = file_path(&request)?;
    let guard = sandbox.enter().await?;
    let found = guest::call(&guard, guard.sandbox.read_file(&path)).await;
    let outcome = found.map(|found| match found {
        FileOrFolder::Folder(mut entries) => {
            entries.sort_by(|left, right| left.name.cmp(&right.name));
            whole_list(entries.iter().map(describe))
        }
        FileOrFolder::File(entry, content) => download(&request, guard.clone(), &entry, content),
    });
    with_recovery_header(&sandbox, outcome)
}

/// Returns a response that streams a file. It has no `Content-Length`, because the file may change while it is read.
pub fn download(request: &HttpRequest, guard: UseGuard, entry: &FileEntry, content: Stream) -> HttpResponse {
    let mut response = streamed(request, OCTET_STREAM, guest::STEP_TIMEOUT, |sender| send_file(guard, content, sender));
    headers::append(response.headers_mut(), "x-content-type-options", "nosniff");
    headers::append(response.headers_mut(), "hearth-file-mode", format!("{:o}", entry.mode));
    response
}

/// Copies a file from the guest to the caller. The guard keeps the sandbox running until the copy ends.
async fn send_file(_guard: UseGuard, mut content: Stream, sender: BodySender) -> StreamResult {
    loop {
        let mut piece = BytesMut::with_capacity(DOWNLOAD_PIECE_BYTES);
        match timeout(guest::STEP_TIMEOUT, content.read_buf(&mut piece)).await {
            Ok(Ok(0)) => return sender.send(None).await,
            Ok(Ok(_)) => sender.send(Some(piece.freeze())).await?,
            // The body is left without its end, so the caller can tell that the file is incomplete.
            Ok(Err(_)) | Err(_) => return Err(StreamError::Caller),
        }
    }
}

/// The query of a request that writes a file.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WriteQuery {
    /// The file's permissions in octal, such as `755`.
    mode: Option<String>,
}

fn parse_mode(octal: &str) -> Result<u32> {
    match u32::from_str_radix(octal, 8) {
        Ok(mode) if mode <= MAX_MODE => Ok(mode),
        _ => Err(Code::Invalid.because("`mode` is octal, such as 755")),
    }
}

/// Returns the body of an upload to a sandbox whose disk has `disk_bytes`. This fails at once, before anything is read,
/// if the body's declared length is larger.
pub fn upload_body(request: &HttpRequest, payload: web::Payload, disk_bytes: u64) -> Result<BodyReader> {
    let body =
        BodyReader::new(request, payload, disk_bytes, UPLOAD_TIMEOUT).bounded_by("that the sandbox's `disk` sets");
    body.check_length()?;
    Ok(body)
}

async fn write(
    SandboxInPath(sandbox): SandboxInPath,
    request: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let path = file_path(&request)?;
    if path.ends_with('/') {
        return Err(Code::Invalid.because("the path ends in `/`; give the file's name"));
    }
    let WriteQuery { mode } = query(&request)?;
    let mode = mode.as_deref().map(parse_mode).transpose()?;
    let settings = sandbox.record().spec.settings;
    let body = upload_body(&request, payload, settings.limits.disk_bytes)?;

    let guard = sandbox.enter().await?;
    let write_and_save = async {
        let entry = guest::upload(&guard, body, async |content| {
            guard.sandbox.write_file(&path, &settings.user, mode, content).await
        })
        .await?;
        guard.gate().pass().await?;
        Ok(HttpResponse::Ok().json(describe(&entry)))
    };
    with_recovery_header(&sandbox, write_and_save.await)
}

async fn remove(SandboxInPath(sandbox): SandboxInPath, request: HttpRequest) -> Result<HttpResponse> {
    let path = file_path(&request)?;
    // A client that forgot the name must not empty the sandbox.
    if Path::new(&path).file_name().is_none() {
        return Err(Code::Invalid.because("give the name of what is to be removed"));
    }
    let guard = sandbox.enter().await?;
    let removed = guest::change(&guard, guard.sandbox.remove_file(&path)).await;
    with_recovery_header(&sandbox, removed.map(|()| no_content()))
}
