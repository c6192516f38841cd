//! Parses the kinds of argument that several commands take.

use anyhow::Context;
use hearth_model::config::check_name;
use serde_json::Value;

use super::client::{Client, encoded};

pub fn function_name(text: &str) -> Result<String, String> {
    check_name(text)?;
    Ok(text.into())
}

/// Parses `NAME=VALUE`.
pub fn name_and_value(text: &str) -> anyhow::Result<(String, String)> {
    let (name, value) = text.split_once('=').context("write it as NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

/// Returns the URL-encoded id of a sandbox that is given by its id or as `FUNCTION/SESSION`. A session is looked up on
/// the server.
pub async fn sandbox_id(client: &Client, sandbox: &str) -> anyhow::Result<String> {
    let Some((function, session)) = sandbox.split_once('/') else {
        return Ok(encoded(sandbox));
    };
    let target = format!("/v1/sandboxes?function={}&session={}", encoded(function), encoded(session));
    let found: Value = client.get(&target).await?;
    let id = found["items"][0]["id"].as_str();
    Ok(id.with_context(|| format!("the function {function:?} has no session {session:?}"))?.into())
}

/// Returns the API route of a sandbox that is given by its id or as `FUNCTION/SESSION`.
pub async fn sandbox_route(client: &Client, sandbox: &str) -> anyhow::Result<String> {
    Ok(format!("/v1/sandboxes/{}", sandbox_id(client, sandbox).await?))
}
