//! Serves the data plane's `/files`, which reads and writes the bytes of a file.

use std::io;

use actix_multipart::{Field, Multipart};
use actix_web::error::PayloadError;
use actix_web::{HttpMessage, HttpResponse, web};
use async_compression::tokio::bufread::GzipDecoder;
use futures_util::TryStreamExt;
use hearth_engine::error::Code;
use hearth_pool::FileOrFolder;
use serde_json::{Value, json};
use tokio::io::BufReader;

use super::call::Call;
use super::error::{Result, refuse_option};
use crate::api::input::query_param;
use crate::api::{files, guest};
use crate::request_body::BodyReader;

const MAX_FILES_IN_FORM: usize = 10_000;

/// Resolves the path that the caller gave, and fails if it gave none.
async fn required_path(call: &Call, path: Option<String>) -> Result<String> {
    match path {
        Some(path) => call.resolve_path(&path).await,
        None => Err(Code::Invalid.because("give the file's `path`").into()),
    }
}

pub async fn download(call: Call) -> Result<HttpResponse> {
    let path = required_path(&call, query_param(&call.request, "path")).await?;
    match guest::call(&call.guard, call.guard.sandbox.read_file(&path)).await? {
        FileOrFolder::File(entry, content) => Ok(files::download(&call.request, call.guard, &entry, content)),
        FileOrFolder::Folder(_) => Err(Code::Invalid.because(format!("{path} is a folder; list it")).into()),
    }
}

/// Writes the files in a form, or else a single file whose content is the body. Only a single file can be compressed.
pub async fn upload(call: Call, payload: web::Payload) -> Result<HttpResponse> {
    let request = &call.request;
    let is_form = request.content_type() == "multipart/form-data";
    let encoding = request.headers().get("content-encoding");
    refuse_option("metadata", request.headers().keys().any(|name| name.as_str().starts_with("x-metadata-")))?;
    refuse_option("Content-Encoding", encoding.is_some_and(|encoding| is_form || encoding != "gzip"))?;

    let body = files::upload_body(request, payload, call.guard.sandbox.limits().disk_bytes)?;
    let path_in_query = query_param(request, "path");
    if is_form {
        return write_form(&call, body, path_in_query).await;
    }

    let path = required_path(&call, path_in_query).await?;
    let is_gzipped = encoding.is_some();
    let sandbox = &call.guard.sandbox;
    guest::upload(&call.guard, body, async |content| {
        if is_gzipped {
            sandbox.write_file(&path, &call.user, None, GzipDecoder::new(BufReader::new(content))).await
        } else {
            sandbox.write_file(&path, &call.user, None, content).await
        }
    })
    .await?;
    call.guard.gate().pass().await?;
    Ok(HttpResponse::Ok().json([describe_written(&path)]))
}

/// Writes each part of a form to the path that is its file name. With a path in the query, the form has only one part.
async fn write_form(call: &Call, body: BodyReader, path_in_query: Option<String>) -> Result<HttpResponse> {
    let max_files = if path_in_query.is_some() { 1 } else { MAX_FILES_IN_FORM };
    let invalid_form = |error| Code::Invalid.because(format!("the form is wrong: {error}"));
    let mut form = Multipart::new(call.request.headers(), guest::pieces_of(body).map_err(PayloadError::Io));

    let mut written = Vec::new();
    while let Some(part) = form.try_next().await.map_err(invalid_form)? {
        if written.len() == max_files {
            let detail = format!("a form has up to {MAX_FILES_IN_FORM} files, or one with `path`");
            return Err(Code::Invalid.because(detail).into());
        }
        let path = required_path(call, path_in_query.clone().or_else(|| file_name_of(&part))).await?;
        let pieces = part.map_err(|error| io::Error::other(error.to_string()));
        guest::upload_stream(&call.guard, pieces, async |content| {
            call.guard.sandbox.write_file(&path, &call.user, None, content).await
        })
        .await?;
        written.push(describe_written(&path));
    }
    call.guard.gate().pass().await?;
    Ok(HttpResponse::Ok().json(written))
}

fn file_name_of(part: &Field) -> Option<String> {
    let disposition = part.headers().get("content-disposition")?;
    parse_file_name(str::from_utf8(disposition.as_bytes()).ok()?)
}

/// Returns the file name in a `Content-Disposition`.
///
/// JavaScript's forms do not double a backslash, so the usual parser of quoted strings would lose it.
fn parse_file_name(disposition: &str) -> Option<String> {
    let (_, rest) = disposition.split_once("filename=\"")?;
    let (name, _) = rest.rsplit_once('"')?;
    Some(name.replace(r"\\", r"\").replace("%22", "\"").replace("%0A", "\n").replace("%0D", "\r"))
}

fn describe_written(path: &str) -> Value {
    json!({"name": path.rsplit('/').next(), "type": "file", "path": path})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backslash_in_a_file_name_is_kept_whether_or_not_it_was_doubled() {
        assert_eq!(parse_file_name(r#"form-data; name="file"; filename="a\b\\c""#).unwrap(), r"a\b\c");
    }
}
