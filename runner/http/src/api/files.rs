//! `/v1/sandboxes/{id}/files/{path}`.

use actix_web::body::BodySize;
use actix_web::{HttpRequest, HttpResponse, web};
use bytes::BytesMut;
use hearth_engine::error::{Code, Result};
use hearth_engine::sandboxes::UseGuard;
use hearth_link::Stream;
use hearth_link::message::{FileEntry, FileKind};
use hearth_pool::FileOrFolder;
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::operation::Operation;
use super::sandboxes::{find, with_news};
use super::{List, Readiness, UPLOAD_TIMEOUT, query, timestamp, whole_list, work};
use crate::headers;
use crate::request_body::Incoming;
use crate::response_body::{Cut, Outlet, Relayed};

const PIECE: usize = 128 << 10;
/// The last second that a timestamp can spell.
const END_OF_TIME: i64 = 253_402_300_799;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /sandboxes/{id}/files{path:(/.*)?}", read, "A file's bytes, or a folder's entries")
            .gives::<List<File>>()
            .gives_bytes("application/octet-stream"),
        Operation::new("PUT /sandboxes/{id}/files{path:(/.*)?}", write, "Writes a file, and makes its parents")
            .query::<Mode>()
            .takes_bytes()
            .gives::<File>(),
        Operation::new("DELETE /sandboxes/{id}/files{path:(/.*)?}", remove, "Removes a file or a folder"),
    ]
}

/// From the raw target, as actix's router leaves some characters encoded and others not.
fn path_of(request: &HttpRequest) -> Result<String> {
    let path = percent_decode_str(request.uri().path().splitn(6, '/').nth(5).unwrap_or_default()).decode_utf8();
    let path = path
        .ok()
        .filter(|path| !path.contains('\0'))
        .ok_or_else(|| Code::Invalid.because("a path is UTF-8 with no NUL, percent-encoded"))?;
    Ok(format!("/{}", path.trim_start_matches('/')))
}

#[derive(Serialize, JsonSchema)]
struct File {
    name: String,
    /// `file`, `folder`, `link` or `other`.
    #[schemars(with = "String")]
    kind: FileKind,
    bytes: u64,
    /// In octal.
    mode: String,
    modified_at: String,
}

fn describe(entry: &FileEntry) -> File {
    let mode = format!("{:o}", entry.mode);
    let modified_at = timestamp(entry.modified.clamp(0, END_OF_TIME) * 1000);
    File { name: entry.name.clone(), kind: entry.kind, bytes: entry.bytes, mode, modified_at }
}

async fn read(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (_, kept) = find(&readiness, &request).await?;
    let path = path_of(&request)?;
    let visit = kept.enter().await?;
    let respond = |found| match found {
        FileOrFolder::Folder(mut entries) => {
            entries.sort_by(|one, other| one.name.cmp(&other.name));
            whole_list(entries.iter().map(describe))
        }
        FileOrFolder::File(entry, content) => download(&request, visit.clone(), &entry, content),
    };
    with_news(&kept, work::ask(&visit, visit.sandbox.read_file(&path)).await.map(respond))
}

pub fn download(request: &HttpRequest, visit: UseGuard, entry: &FileEntry, content: Stream) -> HttpResponse {
    let mut response = HttpResponse::Ok();
    response.content_type("application/octet-stream").insert_header(("x-content-type-options", "nosniff"));
    // It has no length, as the file may change while it is read.
    let body = Relayed::spawn(BodySize::Stream, work::TIMEOUT, |outlet| send(visit, content, outlet), |_| {});
    let mut response = response.body(body);
    headers::append(response.headers_mut(), "hearth-file-mode", format!("{:o}", entry.mode));
    headers::frame_for(request, &mut response);
    response
}

async fn send(_visit: UseGuard, mut content: Stream, outlet: Outlet) -> std::result::Result<(), Cut> {
    loop {
        let mut piece = BytesMut::with_capacity(PIECE);
        match timeout(work::TIMEOUT, content.read_buf(&mut piece)).await {
            Ok(Ok(0)) => return outlet.send(None).await,
            Ok(Ok(_)) => outlet.send(Some(piece.freeze())).await?,
            _ => return Err(Cut::Caller),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Mode {
    mode: Option<String>,
}

async fn write(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    let (_, kept) = find(&readiness, &request).await?;
    let path = path_of(&request)?;
    if path.ends_with('/') {
        return Err(Code::Invalid.because("the path ends in `/`; give the file's name"));
    }
    let octal = |text: String| {
        u32::from_str_radix(&text, 8)
            .ok()
            .filter(|&mode| mode <= 0o7777)
            .ok_or_else(|| Code::Invalid.because("`mode` is octal, such as 755"))
    };
    let mode = query::<Mode>(&request)?.mode.map(octal).transpose()?;
    let settings = kept.record().lineage.settings;
    let body = Incoming::new(&request, payload, settings.limits.disk_bytes, UPLOAD_TIMEOUT)
        .bounded_by("that the sandbox's `disk` sets");
    body.check_length()?;
    let visit = kept.enter().await?;
    let written = work::upload(&visit, body, async |content| {
        visit.sandbox.write_file(&path, &settings.user, mode, content).await
    })
    .await;
    with_news(&kept, written.map(|entry| HttpResponse::Ok().json(describe(&entry))))
}

async fn remove(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (_, kept) = find(&readiness, &request).await?;
    let path = path_of(&request)?;
    // A client that forgot the name must not empty the sandbox.
    if std::path::Path::new(&path).file_name().is_none() {
        return Err(Code::Invalid.because("give the name of what is to be removed"));
    }
    let visit = kept.enter().await?;
    with_news(
        &kept,
        work::ask(&visit, visit.sandbox.remove_file(&path)).await.map(|()| HttpResponse::NoContent().finish()),
    )
}
