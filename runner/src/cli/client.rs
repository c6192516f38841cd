//! The HTTP client through which commands call a server, either at a URL or through the control socket in a data dir.

use std::error::Error;
use std::io;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use hearth_engine::data_dir::{DataDir, SocketPath};
use hearth_engine::setup::progress;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{Method, RequestBuilder, Response};
use rustls::CertificateError;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::output::{escape_controls, items};

/// The server is still preparing a template, and the request should be sent again.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Preparing(String);

/// A connection to one server.
pub struct Client {
    http: reqwest::Client,
    /// The URL that targets are appended to. With a control socket, its host is only a placeholder.
    base: String,
    /// The error text that says where the server was looked for, and what to do if it is not there.
    unreachable_message: String,
    /// The key from `HEARTH_API_KEY`.
    key: Option<String>,
    /// For a local server: its control socket, and the file that holds the operator's key.
    local: Option<(SocketPath, PathBuf)>,
}

impl Client {
    /// Returns a client for the server at `HEARTH_URL`, or else for the data dir's server. `--data-dir` takes
    /// precedence over `HEARTH_URL`. `HEARTH_API_KEY` is sent in every case, except when `--data-dir` overrides a URL.
    pub fn from_environment(
        data: impl FnOnce() -> anyhow::Result<DataDir>,
        has_data_dir_flag: bool,
    ) -> anyhow::Result<Self> {
        let variable =
            |name| std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let key = variable("HEARTH_API_KEY");
        let url = match variable("HEARTH_URL") {
            None => return Self::local(&data()?, key),
            // The key in the environment belongs to the server at the URL, so it is not sent to this server.
            Some(_) if has_data_dir_flag => return Self::local(&data()?, None),
            Some(url) => url,
        };

        let is_http = reqwest::Url::parse(&url).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
        ensure!(is_http, "HEARTH_URL must be a URL such as http://127.0.0.1:8080, and is {url:?}");
        let unreachable_message = format!("cannot reach a server at {url} (HEARTH_URL)");
        let mut builder = builder(key.clone())?;

        // Plain HTTP needs no root certificates, and the machine may have none to load.
        if url.starts_with("http:") {
            builder = builder.tls_certs_only([]);
        }
        Ok(Self {
            http: builder.build()?,
            base: url.trim_end_matches('/').into(),
            unreachable_message,
            key,
            local: None,
        })
    }

    /// Returns a client that uses the data dir's control socket.
    pub fn local(data: &DataDir, key: Option<String>) -> anyhow::Result<Self> {
        let unreachable_message = format!(
            "cannot reach a server on the data dir {}; start one with `hearth serve`, or set HEARTH_URL and HEARTH_API_KEY",
            data.0.display()
        );
        let socket = data.control_socket().map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => anyhow::anyhow!(
                "the data dir {} belongs to another account; use sudo, or set HEARTH_URL and HEARTH_API_KEY",
                data.0.display()
            ),
            _ => anyhow::Error::from(error).context(unreachable_message.clone()),
        })?;
        let http = builder(key.clone())?.tls_certs_only([]).unix_socket(socket.path.clone()).build()?;
        Ok(Self {
            http,
            base: "http://localhost".into(),
            unreachable_message,
            key,
            local: Some((socket, data.api_key())),
        })
    }

    /// Returns the server's URL, or `None` if the client uses a control socket.
    pub fn remote_url(&self) -> Option<&str> {
        self.local.is_none().then_some(&self.base)
    }

    /// Returns the key from the environment, or else a local server's operator key.
    pub fn key(&self) -> anyhow::Result<String> {
        match (&self.key, &self.local) {
            (Some(key), _) => Ok(key.clone()),
            (None, Some((_, file))) => Ok(hearth_templates::project::Text::require(file)?.content.trim().into()),
            (None, None) => bail!("set HEARTH_API_KEY"),
        }
    }

    /// Returns this client in the form that the load tester needs. The result works only while this client exists.
    pub fn for_load_test(&self) -> hearth_loadtest::Server {
        hearth_loadtest::Server { http: self.http.clone(), base: self.base.clone() }
    }

    /// Returns this client in the form that the MCP server needs. The result works only while this client exists.
    pub fn for_mcp(&self) -> hearth_mcp::Api {
        hearth_mcp::Api::new(self.http.clone(), &self.base, None)
    }

    pub fn request(&self, method: Method, target: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{target}", self.base))
    }

    /// Sends a request. An error that Hearth itself reports becomes an `Err`, but a function's response is returned
    /// whatever its status. This also prints a warning if the response says that a sandbox was recovered.
    pub async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let response = request.send().await.map_err(|error| self.explain(error))?;
        warn_if_recovered(&response);
        if !response.headers().contains_key("hearth-error") {
            return Ok(response);
        }

        let status = response.status();
        let problem: Value = serde_json::from_slice(&response.bytes().await?).unwrap_or_default();
        match (problem["code"].as_str(), problem["detail"].as_str()) {
            (Some("unauthorized"), Some(detail)) => {
                bail!("{detail} (the command line takes its key from HEARTH_API_KEY)")
            }
            (Some("preparing"), Some(detail)) => Err(Preparing(detail.into()).into()),
            (_, Some(detail)) => bail!("{detail}"),
            _ => bail!("the server answered {status}"),
        }
    }

    /// Turns a failure to get any response into a message with its root cause and, where possible, advice.
    fn explain(&self, error: reqwest::Error) -> anyhow::Error {
        let context = if error.is_connect() { &self.unreachable_message } else { "the request to the server failed" };
        let error = anyhow::Error::from(error);
        let cause = error.root_cause().to_string();
        let advice = if error.chain().any(is_unknown_issuer) {
            "; name its authority's PEM file in SSL_CERT_FILE"
        } else if cause.contains("invalid HTTP version") {
            // hyper has no way to tell this parse error from others, except by its text. A test pins the text.
            "; does it speak https?"
        } else {
            ""
        };
        anyhow::anyhow!("{context}: {cause}{advice}")
    }

    /// Sends a request and parses the JSON of a successful response. An empty body counts as `null`.
    pub async fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> anyhow::Result<T> {
        let response = self.send(request).await?;
        let status = response.status();
        let body = response.bytes().await?;
        match serde_json::from_slice(if body.is_empty() { b"null" } else { &body }) {
            Ok(value) if status.is_success() => Ok(value),
            _ => bail!("the server answered {status}, and not as Hearth does; is {} its address?", self.base),
        }
    }

    /// Sends a request that starts a build. Prints the build's output as it arrives, and returns its result.
    pub async fn follow_build(&self, request: RequestBuilder) -> anyhow::Result<Value> {
        let mut response = self.send(request.header("accept", "application/x-ndjson")).await?;
        ensure!(response.status().is_success(), "the server answered {}, and not as Hearth does", response.status());

        let mut buffer = Vec::new();
        while let Some(chunk) = response.chunk().await.ok().flatten() {
            buffer.extend_from_slice(&chunk);
            while let Some(end) = buffer.iter().position(|&byte| byte == b'\n') {
                let mut line: Value = serde_json::from_slice(buffer.drain(..=end).as_slice()).unwrap_or_default();
                match (line["output"].as_str(), line["error"]["detail"].as_str()) {
                    (Some(output), _) => progress(&escape_controls(output)),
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

    /// Fetches every page of a list, and returns them as one page. `target` must end in `?` or `&`.
    pub async fn get_all(&self, target: &str) -> anyhow::Result<Value> {
        let mut all_items = Vec::new();
        let mut after = String::new();
        loop {
            let page: Value = self.get(&format!("{target}after={after}")).await?;
            all_items.extend_from_slice(items(&page));
            match page["next"].as_str() {
                Some(next) => after = encoded(next),
                None => return Ok(json!({"items": all_items, "next": null})),
            }
        }
    }

    pub async fn post(&self, target: &str, body: &Value) -> anyhow::Result<Value> {
        self.json(self.request(Method::POST, target).body(body.to_string())).await
    }

    pub async fn delete(&self, target: &str) -> anyhow::Result<()> {
        self.json(self.request(Method::DELETE, target)).await
    }

    pub async fn patch(&self, target: &str, body: &Value) -> anyhow::Result<Value> {
        self.json(self.request(Method::PATCH, target).body(body.to_string())).await
    }
}

/// Percent-encodes one segment of a path, or one value of a query.
pub fn encoded(text: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    utf8_percent_encode(text, ESCAPED).to_string()
}

/// Returns `name=value&` for each parameter that has a value, so that more parameters can follow.
pub fn query_prefix(parameters: &[(&str, &Option<String>)]) -> String {
    let mut query = String::new();
    for (name, value) in parameters {
        if let Some(value) = value {
            query += &format!("{name}={}&", encoded(value));
        }
    }
    query
}

/// Returns a builder for a client that sends `key` with every request and follows no redirects.
fn builder(key: Option<String>) -> anyhow::Result<reqwest::ClientBuilder> {
    let mut headers = HeaderMap::new();
    if let Some(key) = key {
        ensure!(key.starts_with(hearth_engine::keys::PREFIX), "HEARTH_API_KEY is not a key: keys begin with `hth_`");
        let mut value = HeaderValue::try_from(key).context("HEARTH_API_KEY is not a key")?;
        value.set_sensitive(true);
        // The key does not go in `Authorization`, because a caller may need that header for the function itself.
        headers.insert("x-api-key", value);
    }
    Ok(hearth_engine::net::client_builder().default_headers(headers).redirect(reqwest::redirect::Policy::none()))
}

/// Prints a warning if the response says that its sandbox died and lost its recent state.
fn warn_if_recovered(response: &Response) {
    if let Some(header) = response.headers().get("hearth-recovered")
        && let Ok(snapshot) = header.to_str()
    {
        let outcome = match snapshot {
            "none" => "has started afresh".into(),
            "files" => "has started again on its newest files".into(),
            _ => format!("has gone back to {snapshot}"),
        };
        progress(&format!("warning: the sandbox had died, and {outcome}"));
    }
}

/// Returns whether `error` says that no trusted authority has signed the server's certificate.
fn is_unknown_issuer(error: &(dyn Error + 'static)) -> bool {
    // `io::Error::source` skips the error that it wraps, so a walk along the causes would miss that error.
    match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
        Some(wrapped) => is_unknown_issuer(wrapped),
        None => {
            matches!(error.downcast_ref(), Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rustls::pki_types::PrivatePkcs8KeyDer;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, TcpStream};

    use super::*;

    /// Sends one request to a local server that hands its connection to `serve`, and returns the error's text.
    async fn error_from(scheme: &str, serve: impl AsyncFnOnce(TcpStream)) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = Client {
            http: builder(None).unwrap().no_proxy().tls_certs_only([]).build().unwrap(),
            base: format!("{scheme}://{}", listener.local_addr().unwrap()),
            unreachable_message: "cannot reach it".into(),
            key: None,
            local: None,
        };
        let server = async { serve(listener.accept().await.unwrap().0).await };
        let (outcome, ()) = tokio::join!(client.get::<Value>("/"), server);
        outcome.unwrap_err().to_string()
    }

    #[tokio::test]
    async fn a_certificate_from_an_unknown_authority_gets_advice() {
        let self_signed = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let certificate = self_signed.cert.der().clone();
        let key = PrivatePkcs8KeyDer::from(self_signed.signing_key.serialize_der()).into();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config = builder.unwrap().with_no_client_auth().with_single_cert(vec![certificate], key);
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config.unwrap()));

        let error = error_from("https", async |stream| drop(acceptor.accept(stream).await)).await;
        assert!(error.ends_with("SSL_CERT_FILE"), "{error}");
    }

    #[tokio::test]
    async fn another_failure_of_tls_gets_no_advice_about_certificates() {
        let error = error_from("https", async |stream| drop(stream)).await;
        assert!(!error.contains("SSL_CERT_FILE"), "{error}");
    }

    #[tokio::test]
    async fn a_tls_answer_to_plain_http_gets_advice() {
        const TLS_ALERT: &[u8] = b"\x15\x03\x03\x00\x02\x02\x32";
        let error = error_from("http", async |mut stream| {
            assert_ne!(stream.read(&mut [0; 4096]).await.unwrap(), 0);
            stream.write_all(TLS_ALERT).await.unwrap();
        })
        .await;
        assert!(error.ends_with("does it speak https?"), "{error}");
    }
}
