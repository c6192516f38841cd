//! The tools that read and write a sandbox's files.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::Method;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::{tool, tool_router};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::api::{ToolError, ToolResult, encoded, read_json, sandbox_path, send, text_result};
use crate::excerpt::{Excerpt, read_content};
use crate::server::Tools;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Read {
    /// The sandbox's id.
    sandbox: String,
    /// An absolute path, such as /home/user/notes.txt.
    path: String,
    /// The byte to read from, for the rest of a long file.
    #[serde(default)]
    offset: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Write {
    /// The sandbox's id.
    sandbox: String,
    /// An absolute path, such as /home/user/notes.txt.
    path: String,
    content: String,
    /// Whether `content` is in base64, for a file that is not text.
    #[serde(default)]
    base64: bool,
}

fn file_path(sandbox: &str, path: &str) -> ToolResult<String> {
    if !path.starts_with('/') {
        return Err(ToolError(format!("give an absolute path, such as /home/user/{}", path.trim_start_matches("~/"))));
    }
    let segments: Vec<String> = path.split('/').map(encoded).collect();
    Ok(format!("{}/files{}", sandbox_path(sandbox), segments.join("/")))
}

#[tool_router(router = file_tools, vis = "pub(crate)")]
impl Tools {
    /// Reads a file in a sandbox, or lists a folder. A PNG, JPEG, GIF or WebP file is returned as an image. Of a long
    /// text, you get 32 KiB at a time.
    #[tool(annotations(read_only_hint = true))]
    async fn read_file(&self, Parameters(read): Parameters<Read>) -> ToolResult {
        let response = send(self.api.request(Method::GET, &file_path(&read.sandbox, &read.path)?)?).await?;
        let is_folder = !response.headers().contains_key("hearth-file-mode");
        if is_folder {
            return Ok(text_result(describe_folder(&read_json(response).await?)));
        }
        let (content, next_offset) = read_content(response, read.offset).await?;
        let note = next_offset.map(|offset| ContentBlock::text(format!("[the file goes on at the offset {offset}]")));
        Ok(CallToolResult::success([content].into_iter().chain(note).collect()))
    }

    /// Writes a file in a sandbox, and creates its folders. A file that exists is replaced.
    #[tool(annotations(destructive_hint = true, idempotent_hint = true))]
    async fn write_file(&self, Parameters(write): Parameters<Write>) -> ToolResult {
        let content = if write.base64 {
            BASE64_STANDARD
                .decode(&write.content)
                .map_err(|error| ToolError(format!("`content` is not base64: {error}")))?
        } else {
            write.content.into_bytes()
        };
        let bytes = content.len();
        send(self.api.request(Method::PUT, &file_path(&write.sandbox, &write.path)?)?.body(content)).await?;
        Ok(text_result(format!("wrote {bytes} bytes to {}", write.path)))
    }
}

fn describe_folder(listing: &Value) -> String {
    let mut text = Excerpt::default();
    text.push("a folder, which holds:\n");
    for entry in listing["items"].as_array().into_iter().flatten() {
        let name = entry["name"].as_str().unwrap_or_default();
        let suffix = if entry["kind"] == "folder" { "/".into() } else { format!(" ({} bytes)", entry["bytes"]) };
        text.push(&format!("{name}{suffix}\n"));
    }
    text.into_text()
}
