//! `hearth sandbox run` runs code in a sandbox's code interpreter.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::TryStreamExt;
use hearth_engine::setup::progress;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::AsyncBufReadExt;

use super::args::{name_and_value, sandbox_route};
use super::client::Client;
use super::exec::Exited;
use super::output::{Format, print};

#[derive(clap::Args)]
pub struct Run {
    /// The id of a sandbox of the template code-interpreter-v1
    id: String,
    /// The code, or - to read it from stdin
    code: String,
    /// python, javascript, typescript or bash [default: python]
    #[arg(short, long, conflicts_with = "context")]
    language: Option<String>,
    /// The id of the context to run in
    #[arg(long, value_name = "ID")]
    context: Option<String>,
    /// An environment variable for this code alone; may be repeated
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    env: Vec<(String, String)>,
    /// Interrupt the code after this long
    #[arg(long, value_name = "DURATION")]
    timeout: Option<String>,
    /// Save the pictures among the results in this folder
    #[arg(long, value_name = "DIR", conflicts_with = "json")]
    images: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

impl Run {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let code = match self.code.as_str() {
            "-" => io::read_to_string(io::stdin()).context("cannot read the code from stdin")?,
            code => code.into(),
        };
        let env = BTreeMap::from_iter(self.env.clone());
        let body = json!({"code": code, "language": self.language, "context": self.context, "env": env, "timeout": self.timeout});
        let route = format!("{}/run", sandbox_route(client, &self.id).await?);

        let has_failed = if self.format.json {
            let outcome = client.post(&route, &body).await?;
            self.format.show(&outcome, String::new)?;
            !outcome["error"].is_null()
        } else {
            self.follow(client, &route, &body).await?
        };
        if has_failed { Err(Exited(1).into()) } else { Ok(()) }
    }

    /// Prints the code's events as they come, and returns whether it has raised an error.
    async fn follow(&self, client: &Client, route: &str, body: &Value) -> anyhow::Result<bool> {
        let request = client.request(Method::POST, route).header("accept", "application/x-ndjson");
        let pieces = client.send(request.body(body.to_string())).await?.bytes_stream().map_err(io::Error::other);
        let mut lines = tokio_util::io::StreamReader::new(pieces).lines();
        let mut has_failed = false;
        while let Some(line) = lines.next_line().await.context("the connection to the server broke")? {
            let event: Value = serde_json::from_str(&line).context("the server did not answer as Hearth does")?;
            let field = |name: &str| event[name].as_str().unwrap_or_default();
            match field("type") {
                "stdout" => print(field("text"))?,
                "stderr" => io::stderr().write_all(field("text").as_bytes())?,
                "result" => self.show_result(&event)?,
                "error" if field("traceback").is_empty() => progress(&format!("{}: {}", field("name"), field("value"))),
                "error" => progress(field("traceback").trim_end()),
                _ if let Some(detail) = event["error"]["detail"].as_str() => bail!("{detail}"),
                _ => {}
            }
            has_failed |= field("type") == "error";
        }
        Ok(has_failed)
    }

    fn show_result(&self, result: &Value) -> anyhow::Result<()> {
        if let Some(text) = result["text"].as_str() {
            print(format!("{text}\n"))?;
        }
        let Some((form, base64)) = ["png", "jpeg"].into_iter().find_map(|form| Some((form, result[form].as_str()?)))
        else {
            return Ok(());
        };
        let Some(folder) = &self.images else {
            progress("this result is a picture, which --images DIR would save");
            return Ok(());
        };

        std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let mut paths = (1..).map(|number: u32| folder.join(format!("result-{number}.{form}")));
        let path = paths.find(|path| !path.exists()).unwrap_or_default();
        let picture = BASE64_STANDARD.decode(base64.trim()).context("the picture is damaged")?;
        std::fs::write(&path, picture).with_context(|| format!("cannot write {}", path.display()))?;
        progress(&format!("saved {}", path.display()));
        Ok(())
    }
}
