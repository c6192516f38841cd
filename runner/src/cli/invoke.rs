//! `hearth invoke`.

use anyhow::{Context, ensure};
use hearth_engine::setup::progress;
use reqwest::header::{HeaderName, HeaderValue};
use reqwest::{Body, Method};

use super::client::Client;
use super::function_name;
use super::output::{harmless, plain, print};

#[derive(clap::Args)]
pub struct Invoke {
    #[arg(value_parser = function_name)]
    name: String,
    /// The path that the function sees, with any query
    #[arg(default_value = "/", value_parser = path)]
    path: String,
    /// The request's body: text, @FILE, or @- for stdin. The method is then POST
    #[arg(short, long, allow_hyphen_values = true)]
    data: Option<String>,
    /// The method [default: GET, or POST with --data]
    #[arg(short = 'X', long, value_parser = |text: &str| text.to_uppercase().parse::<Method>())]
    method: Option<Method>,
    /// A header, as 'Name: value'; may be repeated
    #[arg(short = 'H', long = "header", value_name = "HEADER", value_parser = header)]
    headers: Vec<(HeaderName, HeaderValue)>,
    /// Call this session, which is made on first use
    #[arg(long, value_name = "NAME")]
    session: Option<String>,
    /// Print the status and headers before the body
    #[arg(short, long)]
    include: bool,
    /// Only queue the call, and print its id for `hearth invocation show`
    #[arg(long = "async", conflicts_with = "include")]
    is_async: bool,
}

/// A URL's parser would resolve these, and so call another function.
fn path(text: &str) -> anyhow::Result<String> {
    let mut segments = text.split('?').take(1).flat_map(|path| path.split(['/', '\\']));
    ensure!(
        !segments.any(|segment| segment.to_lowercase().replace("%2e", ".") == ".."),
        "`..` cannot be sent; use `curl --path-as-is`"
    );
    Ok(text.into())
}

fn header(text: &str) -> anyhow::Result<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once(':').context("write it as 'Name: value'")?;
    Ok((name.trim().parse()?, value.trim().parse()?))
}

impl Invoke {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let method = self.method.unwrap_or(if self.data.is_some() { Method::POST } else { Method::GET });
        let target = format!("/fn/{}/{}", self.name, self.path.strip_prefix('/').unwrap_or(&self.path));
        let mut request = client.request(method, &target);
        for (name, value) in self.headers {
            request = request.header(name, value);
        }
        if let Some(session) = self.session {
            request = request.header("hearth-session", session.as_bytes());
        }
        if let Some(data) = self.data {
            request = match data.strip_prefix('@') {
                None => request.body(data),
                Some(path) => {
                    let path = if path == "-" { "/dev/stdin" } else { path };
                    // Read whole, so that the request has a length: some servers read no other kind of body.
                    request
                        .body(Body::from(tokio::fs::read(path).await.with_context(|| format!("cannot read {path}"))?))
                }
            };
        }
        if self.is_async {
            let queued: serde_json::Value = client.json(request.header("prefer", "respond-async")).await?;
            return print(format!("{}\n", plain(&queued["id"])));
        }
        let mut response = client.send(request).await?;
        if self.include {
            let line =
                |(name, value): (_, &HeaderValue)| format!("{name}: {}\n", String::from_utf8_lossy(value.as_bytes()));
            print(format!("{}\n{}\n", response.status(), response.headers().iter().map(line).collect::<String>()))?;
        }
        while let Some(piece) = response.chunk().await.context("the response was cut off")? {
            print(piece)?;
        }
        if let Some(place) =
            response.headers().get("location").filter(|_| response.status().is_redirection() && !self.include)
        {
            progress(&harmless(&format!("{}, to {}", response.status(), String::from_utf8_lossy(place.as_bytes()))));
        }
        ensure!(response.status().as_u16() < 400, "the function answered {}", response.status());
        Ok(())
    }
}
