//! `/files`: reading and writing a file's bytes.

use std::io;

use actix_multipart::Multipart;
use actix_web::error::PayloadError;
use actix_web::http::Method;
use actix_web::{HttpMessage, HttpRequest, HttpResponse, web};
use async_compression::tokio::bufread::GzipDecoder;
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use futures_util::{TryStreamExt, stream};
use hearth_engine::error::Code;
use hearth_model::clock;
use hearth_pool::FileOrFolder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, BufReader};

use super::super::{UPLOAD_TIMEOUT, files, work};
use super::data_plane::{Call, is_same};
use super::{Result, refuse};
use crate::request_body::Incoming;

const MAX_FILES: usize = 10_000;

pub fn parameter(request: &HttpRequest, name: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(request.query_string().as_bytes());
    pairs.find(|(other, _)| other == name).map(|(_, value)| value.into_owned())
}

/// Whether the URL is one that the token's holder has made, for this path, user and direction.
pub fn is_signed(request: &HttpRequest, token: &str) -> bool {
    let [path, user] = ["path", "username"].map(|name| parameter(request, name).unwrap_or_default());
    let direction = if request.method() == Method::GET { "read" } else { "write" };
    let expiry = match parameter(request, "signature_expiration").map(|seconds| seconds.parse::<i64>()) {
        None => String::new(),
        Some(Ok(seconds)) if seconds >= clock::now() / 1000 => format!(":{seconds}"),
        Some(_) => return false,
    };
    let digest = BASE64_STANDARD_NO_PAD.encode(Sha256::digest(format!("{path}:{direction}:{user}:{token}{expiry}")));
    // The header would name another user than the one signed for.
    request.path() == "/files"
        && !request.headers().contains_key("authorization")
        && is_same(parameter(request, "signature").as_deref(), &format!("v1_{digest}"))
}

fn no_path() -> hearth_engine::error::Error {
    Code::Invalid.because("give the file's `path`")
}

pub async fn read(call: Call) -> Result<HttpResponse> {
    let path = call.resolve(&parameter(&call.request, "path").ok_or_else(no_path)?).await?;
    match work::ask(&call.visit, call.visit.sandbox.read_file(&path)).await? {
        FileOrFolder::File(entry, content) => Ok(files::download(&call.request, call.visit, &entry, content)),
        FileOrFolder::Folder(_) => Err(Code::Invalid.because(format!("{path} is a folder; list it")).into()),
    }
}

fn describe(path: &str) -> Value {
    json!({"name": path.rsplit('/').next(), "type": "file", "path": path})
}

pub async fn write(call: Call, payload: web::Payload) -> Result<HttpResponse> {
    let Call { request, visit, user, .. } = &call;
    let encoding = request.headers().get("content-encoding").map(|encoding| encoding.as_bytes());
    let is_multipart = request.content_type() == "multipart/form-data";
    refuse([
        ("metadata", request.headers().keys().any(|name| name.as_str().starts_with("x-metadata-"))),
        ("Content-Encoding", encoding.is_some_and(|encoding| is_multipart || encoding != b"gzip")),
    ])?;
    let body = Incoming::new(request, payload, visit.sandbox.limits().disk_bytes, UPLOAD_TIMEOUT);
    let body = body.bounded_by("that the sandbox's `disk` sets");
    let named = parameter(request, "path");
    body.check_length()?;
    if is_multipart {
        return write_parts(&call, body, named).await;
    }
    let path = call.resolve(&named.ok_or_else(no_path)?).await?;
    let write = async |content: &mut (dyn AsyncRead + Unpin)| match encoding {
        Some(_) => visit.sandbox.write_file(&path, user, None, GzipDecoder::new(BufReader::new(content))).await,
        None => visit.sandbox.write_file(&path, user, None, content).await,
    };
    work::upload(visit, body, write).await?;
    Ok(HttpResponse::Ok().json([describe(&path)]))
}

/// JavaScript's forms do not double a backslash, so a parser of quoted strings would lose it.
fn file_name(disposition: &[u8]) -> Option<String> {
    let name = str::from_utf8(disposition).ok()?.split_once("filename=\"")?.1.rsplit_once('"')?.0;
    let escapes = [(r"\\", r"\"), ("%22", "\""), ("%0A", "\n"), ("%0D", "\r")];
    Some(escapes.iter().fold(name.into(), |name: String, (escaped, plain)| name.replace(escaped, plain)))
}

/// With a path in the query, there is one file. Otherwise each has its path as its name.
async fn write_parts(call: &Call, body: Incoming, named: Option<String>) -> Result<HttpResponse> {
    let pieces = stream::try_unfold(body, async |mut body| {
        let piece = body.next().await.map_err(|error| PayloadError::Io(io::Error::other(error)))?;
        Ok(piece.map(|piece| (piece, body)))
    });
    let mut parts = Multipart::new(call.request.headers(), pieces);
    let mut written = Vec::new();
    let wrong = |error| Code::Invalid.because(format!("the form is wrong: {error}"));
    while let Some(part) = parts.try_next().await.map_err(wrong)? {
        if written.len() == if named.is_some() { 1 } else { MAX_FILES } {
            return Err(Code::Invalid
                .because(format!("a form has up to {MAX_FILES} files, or one with `path`"))
                .into());
        }
        let own = part.headers().get("content-disposition").and_then(|value| file_name(value.as_bytes()));
        let path = call.resolve(&named.clone().or(own).ok_or_else(no_path)?).await?;
        let content = part.map_err(|error| io::Error::other(error.to_string()));
        work::upload_from(&call.visit, content, async |content| {
            call.visit.sandbox.write_file(&path, &call.user, None, content).await
        })
        .await?;
        written.push(describe(&path));
    }
    Ok(HttpResponse::Ok().json(written))
}
