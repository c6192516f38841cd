//! `hearth invoke` sends one request to a function and prints the response.

use anyhow::{Context, ensure};
use hearth_engine::setup::progress;
use reqwest::header::{HeaderName, HeaderValue};
use reqwest::{Body, Method, Response};

use super::args::function_name;
use super::client::Client;
use super::output::{escape_controls, plain, print};

#[derive(clap::Args)]
pub struct Invoke {
    /// The function
    #[arg(value_parser = function_name)]
    name: String,
    /// The path that the function sees, with any query
    #[arg(default_value = "/", value_parser = parse_path)]
    path: String,
    /// The request's body: text, @FILE, or @- for stdin. The method is then POST
    #[arg(short, long, allow_hyphen_values = true)]
    data: Option<String>,
    /// The method [default: GET, or POST with --data]
    #[arg(short = 'X', long, value_parser = |text: &str| text.to_uppercase().parse::<Method>())]
    method: Option<Method>,
    /// A header, as 'Name: value'; may be repeated
    #[arg(short = 'H', long = "header", value_name = "HEADER", value_parser = parse_header)]
    headers: Vec<(HeaderName, HeaderValue)>,
    /// Call this session, which is created on first use
    #[arg(long, value_name = "NAME")]
    session: Option<String>,
    /// Print the status and headers before the body
    #[arg(short, long)]
    include: bool,
    /// Only queue the call, and print its id for `hearth invocation show`
    #[arg(long = "async", conflicts_with = "include")]
    is_async: bool,
    /// Run the queued call only after this long, such as 10m
    #[arg(long, value_name = "DURATION", requires = "is_async")]
    delay: Option<String>,
    /// Run the queued call only at this time, as in YYYY-MM-DDThh:mm:ssZ
    #[arg(long, value_name = "TIME", requires = "is_async", conflicts_with = "delay")]
    at: Option<String>,
    /// POST the queued call's outcome to this URL
    #[arg(long, value_name = "URL", requires = "is_async")]
    callback: Option<String>,
    /// Sign that POST with this secret [default: the one that `hearth callback-secret` prints]
    #[arg(long, value_name = "NAME", requires = "callback")]
    callback_secret: Option<String>,
}

/// Refuses a path with a `..` segment. The URL parser would resolve it, and the request could reach another function.
fn parse_path(text: &str) -> anyhow::Result<String> {
    let mut segments = text.split('?').take(1).flat_map(|path| path.split(['/', '\\']));
    ensure!(
        !segments.any(|segment| segment.to_lowercase().replace("%2e", ".") == ".."),
        "`..` cannot be sent; use `curl --path-as-is`"
    );
    Ok(text.into())
}

fn parse_header(text: &str) -> anyhow::Result<(HeaderName, HeaderValue)> {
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
        let own_headers = [
            ("hearth-session", self.session),
            ("hearth-delay", self.delay),
            ("hearth-at", self.at),
            ("hearth-callback", self.callback),
            ("hearth-callback-secret", self.callback_secret),
        ];
        for (name, value) in own_headers {
            if let Some(value) = value {
                request = request.header(name, value.as_bytes());
            }
        }
        if let Some(data) = self.data {
            request = request.body(read_body(data).await?);
        }

        if self.is_async {
            let queued: serde_json::Value = client.json(request.header("prefer", "respond-async")).await?;
            return print(format!("{}\n", plain(&queued["id"])));
        }

        let mut response = client.send(request).await?;
        if self.include {
            print(describe_head(&response))?;
        }
        while let Some(chunk) = response.chunk().await.context("the response was cut off")? {
            print(chunk)?;
        }

        let status = response.status();
        if status.is_redirection()
            && !self.include
            && let Some(location) = response.headers().get("location")
        {
            progress(&escape_controls(&format!("{status}, to {}", String::from_utf8_lossy(location.as_bytes()))));
        }
        ensure!(status.as_u16() < 400, "the function answered {status}");
        Ok(())
    }
}

/// Returns the body that `--data` gives. A file is read whole, so that the request has a length: some servers cannot
/// read a chunked body.
async fn read_body(data: String) -> anyhow::Result<Body> {
    let path = match data.strip_prefix('@') {
        None => return Ok(data.into()),
        Some("-") => "/dev/stdin",
        Some(path) => path,
    };
    Ok(tokio::fs::read(path).await.with_context(|| format!("cannot read {path}"))?.into())
}

/// Formats a response's status and headers, followed by an empty line.
fn describe_head(response: &Response) -> String {
    let mut text = format!("{}\n", response.status());
    for (name, value) in response.headers() {
        text += &format!("{name}: {}\n", String::from_utf8_lossy(value.as_bytes()));
    }
    text + "\n"
}
