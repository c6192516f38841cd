//! The command line's way to a server.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use hearth_engine::data_dir::{DataDir, SocketPath};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{Method, RequestBuilder, Response};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub struct Client {
    http: reqwest::Client,
    base: String,
    /// Says where the server was looked for, and what to do if it is not there.
    unreachable: String,
    key: Option<String>,
    /// With the file of the operator's key.
    local: Option<(SocketPath, PathBuf)>,
}

impl Client {
    /// `is_named` says that a flag named the data dir, which beats the variables.
    pub fn from_environment(data: impl FnOnce() -> anyhow::Result<DataDir>, is_named: bool) -> anyhow::Result<Self> {
        let variable =
            |name| std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let key = variable("HEARTH_API_KEY");
        let url = match variable("HEARTH_URL") {
            None => return Self::local(&data()?, key),
            // The key is then the other server's.
            Some(_) if is_named => return Self::local(&data()?, None),
            Some(url) => url,
        };
        let is_http = reqwest::Url::parse(&url).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
        ensure!(is_http, "HEARTH_URL must be a URL such as http://127.0.0.1:8080, and is {url:?}");
        let unreachable = format!("cannot reach a server at {url} (HEARTH_URL)");
        let mut builder = builder(key.clone())?;
        if url.starts_with("http:") {
            builder = builder.tls_certs_only([]);
        }
        Ok(Self { http: builder.build()?, base: url.trim_end_matches('/').into(), unreachable, key, local: None })
    }

    /// Through the control socket.
    pub fn local(data: &DataDir, key: Option<String>) -> anyhow::Result<Self> {
        let unreachable = format!(
            "cannot reach a server on the data dir {}; start one with `hearth serve`, or set HEARTH_URL and HEARTH_API_KEY",
            data.0.display()
        );
        let socket = data.control_socket().map_err(|error| match error.kind() {
            std::io::ErrorKind::PermissionDenied => anyhow::anyhow!(
                "the data dir {} belongs to another account; use sudo, or set HEARTH_URL and HEARTH_API_KEY",
                data.0.display()
            ),
            _ => anyhow::Error::from(error).context(unreachable.clone()),
        })?;
        let http = builder(key.clone())?.tls_certs_only([]).unix_socket(socket.path.clone()).build()?;
        Ok(Self { http, base: "http://localhost".into(), unreachable, key, local: Some((socket, data.api_key())) })
    }

    pub fn remote_url(&self) -> Option<&str> {
        self.local.is_none().then_some(&self.base)
    }

    /// The one that was given, or else the operator's.
    pub fn key(&self) -> anyhow::Result<String> {
        match (&self.key, &self.local) {
            (Some(key), _) => Ok(key.clone()),
            (None, Some((_, file))) => Ok(hearth_templates::project::Text::require(file)?.content.trim().into()),
            (None, None) => bail!("set HEARTH_API_KEY"),
        }
    }

    /// It works for as long as this client lives.
    pub fn for_load(&self) -> hearth_loadtest::Server {
        hearth_loadtest::Server { http: self.http.clone(), base: self.base.clone() }
    }

    pub fn request(&self, method: Method, target: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{target}", self.base))
    }

    /// Fails on Hearth's own errors. A function's response is returned whatever its status.
    pub async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let response = request.send().await.map_err(|error| {
            let context = if error.is_connect() { &self.unreachable } else { "the request to the server failed" };
            let cause = anyhow::Error::from(error).root_cause().to_string();
            let advice = [
                ("UnknownIssuer", "; name its authority's PEM file in SSL_CERT_FILE"),
                ("invalid HTTP version", "; does it speak https?"),
            ];
            let advice = advice.iter().find(|(sign, _)| cause.contains(sign)).map_or("", |(_, advice)| advice);
            anyhow::anyhow!("{context}: {cause}{advice}")
        })?;
        if let Some(snapshot) = response.headers().get("hearth-recovered").and_then(|snapshot| snapshot.to_str().ok()) {
            let point = if snapshot == "none" { "its beginning" } else { snapshot };
            hearth_engine::setup::progress(&format!("warning: the sandbox had died, and has gone back to {point}"));
        }
        if !response.headers().contains_key("hearth-error") {
            return Ok(response);
        }
        let status = response.status();
        let problem: Value = serde_json::from_slice(&response.bytes().await?).unwrap_or_default();
        match (problem["code"].as_str(), problem["detail"].as_str()) {
            (Some("unauthorized"), Some(detail)) => {
                bail!("{detail} (the command line takes its key from HEARTH_API_KEY)")
            }
            (_, Some(detail)) => bail!("{detail}"),
            _ => bail!("the server answered {status}"),
        }
    }

    pub async fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> anyhow::Result<T> {
        let response = self.send(request).await?;
        let status = response.status();
        let body = response.bytes().await?;
        let value =
            serde_json::from_slice(if body.is_empty() { b"null" } else { &body }).ok().filter(|_| status.is_success());
        value.with_context(|| {
            format!("the server answered {status}, and not as Hearth does; is {} its address?", self.base)
        })
    }

    /// For a route that builds. Shows its output as it comes, and returns its result.
    pub async fn follow(&self, request: RequestBuilder) -> anyhow::Result<Value> {
        let mut response = self.send(request.header("accept", "application/x-ndjson")).await?;
        let mut held = Vec::new();
        ensure!(response.status().is_success(), "the server answered {}, and not as Hearth does", response.status());
        while let Some(piece) = response.chunk().await.ok().flatten() {
            held.extend_from_slice(&piece);
            while let Some(end) = held.iter().position(|&byte| byte == b'\n') {
                let mut line: Value = serde_json::from_slice(held.drain(..=end).as_slice()).unwrap_or_default();
                match (line["output"].as_str(), line["error"]["detail"].as_str()) {
                    (Some(output), _) => hearth_engine::setup::progress(&super::output::harmless(output)),
                    (_, Some(detail)) => bail!("{detail}"),
                    _ if line["result"].is_object() => return Ok(line["result"].take()),
                    _ => {}
                }
            }
        }
        bail!("the connection to the server broke before it had finished")
    }

    pub async fn get<T: DeserializeOwned>(&self, target: &str) -> anyhow::Result<T> {
        self.json(self.request(Method::GET, target)).await
    }

    /// Every page of a list, as one. `target` ends in `?` or `&`.
    pub async fn get_all(&self, target: &str) -> anyhow::Result<Value> {
        let mut items = Vec::new();
        let mut after = String::new();
        loop {
            let page: Value = self.get(&format!("{target}after={after}")).await?;
            items.extend(page["items"].as_array().into_iter().flatten().cloned());
            match page["next"].as_str() {
                Some(next) => after = encoded(next),
                None => return Ok(json!({"items": items, "next": null})),
            }
        }
    }

    pub async fn post(&self, target: &str, body: &Value) -> anyhow::Result<Value> {
        self.json(self.request(Method::POST, target).body(body.to_string())).await
    }

    pub async fn patch(&self, target: &str, body: &Value) -> anyhow::Result<Value> {
        self.json(self.request(Method::PATCH, target).body(body.to_string())).await
    }
}

/// For one segment of a path, or one value of a query.
pub fn encoded(text: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    utf8_percent_encode(text, ESCAPED).to_string()
}

fn builder(key: Option<String>) -> anyhow::Result<reqwest::ClientBuilder> {
    let mut headers = HeaderMap::new();
    if let Some(key) = key {
        ensure!(key.starts_with(hearth_engine::keys::PREFIX), "HEARTH_API_KEY is not a key: keys begin with `hth_`");
        let mut value = HeaderValue::try_from(key).context("HEARTH_API_KEY is not a key")?;
        value.set_sensitive(true);
        // Not `Authorization`, which a caller may need for the function itself.
        headers.insert("x-api-key", value);
    }
    Ok(hearth_engine::net::client_builder().default_headers(headers).redirect(reqwest::redirect::Policy::none()))
}
