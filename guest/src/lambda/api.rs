//! Handles the routes of Lambda's Runtime API, which the function's program calls.

use std::io;
use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_link::StreamReset;
use hearth_link::lambda::Outcome;

use super::error::RuntimeError;
use super::http::{ActiveConnection, Body, Connection, RequestHead};
use super::state::{QueuedEvent, ResultPart, SharedState};

const ROUTE_PREFIX: &str = "/2018-06-01/runtime/";
const ERROR_TYPE_HEADER: &str = "lambda-runtime-function-error-type";
const ERROR_BODY_TRAILER: &str = "lambda-runtime-function-error-body";
const RESPONSE_MODE_HEADER: &str = "lambda-runtime-function-response-mode";
const OK_BODY: &[u8] = br#"{"status":"OK"}"#;
const NOT_FOUND_BODY: &[u8] = br#"{"errorType":"NotFound","errorMessage":"Hearth serves only the Runtime API"}"#;

/// How much of an error's body is parsed.
const MAX_ERROR_BYTES: usize = 1 << 20;
const MAX_CONTENT_TYPE_CHARACTERS: usize = 200;

/// Answers the requests on one connection until that connection ends, which gives an error.
pub async fn serve_connection(state: &SharedState, connection: &Connection) -> io::Result<()> {
    let mut connection = connection.activate()?;
    loop {
        let head = connection.peek_head().await?;
        let route: Vec<&str> = head.path.strip_prefix(ROUTE_PREFIX).unwrap_or_default().split('/').collect();
        let mut request = ApiRequest { state, connection: &mut connection, head: &head };
        match (&*head.method, &route[..]) {
            ("GET", ["invocation", "next"]) => request.next_event().await?,
            ("GET", ["restore", "next"]) => request.await_restore().await?,
            ("POST", ["invocation", id, "response"]) => request.post_result(id).await?,
            ("POST", ["invocation", id, "error"]) => request.post_handler_error(id).await?,
            ("POST", ["init", "error"]) => request.post_fatal_error("the handler's start").await?,
            ("POST", ["restore", "error"]) => request.post_fatal_error("a restore hook").await?,
            _ => request.not_found().await?,
        }
    }
}

/// One request of the program's, whose head has arrived but has not been consumed.
struct ApiRequest<'a, 'c> {
    state: &'a SharedState,
    connection: &'a mut ActiveConnection<'c>,
    head: &'a RequestHead,
}

impl ApiRequest<'_, '_> {
    /// Waits for an event, and responds with it. The head is consumed only then, so that a copy of a snapshot that was
    /// taken during the wait finds the request again.
    async fn next_event(&mut self) -> io::Result<()> {
        let waiting = self.state.count_waiting(|state| &mut state.awaiting_event);
        let QueuedEvent { invocation, payload, .. } = tokio::select! {
            error = self.connection.closed() => return Err(error),
            event = self.state.take_next_event() => event,
        };
        drop(waiting);
        self.connection.consume_head(self.head).await?;

        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let deadline_millis = now.as_millis() + u128::from(invocation.timeout_millis);
        let mut headers = format!(
            "Lambda-Runtime-Aws-Request-Id: {}\r\n\
             Lambda-Runtime-Deadline-Ms: {deadline_millis}\r\n\
             Lambda-Runtime-Invoked-Function-Arn: {}\r\n",
            invocation.id, invocation.arn
        );
        if let Some(client_context) = invocation.client_context {
            headers += &format!("Lambda-Runtime-Client-Context: {client_context}\r\n");
        }
        self.connection.respond("200 OK", &headers, &payload).await
    }

    /// Responds once the program may run its restore hooks.
    async fn await_restore(&mut self) -> io::Result<()> {
        let waiting = self.state.count_waiting(|state| &mut state.awaiting_restore);
        tokio::select! {
            error = self.connection.closed() => return Err(error),
            () = self.state.until(|state| state.is_restored) => {}
        }
        self.connection.consume_head(self.head).await?;
        drop(waiting);
        let no_headers = "";
        self.connection.respond("200 OK", no_headers, OK_BODY).await
    }

    /// Passes an event's result on to its caller. A result that nobody waits for is still read and accepted, because a
    /// runtime exits if its result is refused.
    async fn post_result(&mut self, invocation_id: &str) -> io::Result<()> {
        let mut body = self.connection.consume_head(self.head).await?;
        let result_sender = self.state.begin_result(invocation_id);
        let forward = async |part| {
            if let Some(sender) = &result_sender {
                let _ = sender.send(part).await;
            }
        };

        let headers = &self.head.headers;
        let outcome = if headers.get(RESPONSE_MODE_HEADER) == "streaming" {
            let content_type = headers.get("content-type").chars().take(MAX_CONTENT_TYPE_CHARACTERS).collect();
            Outcome::Streamed { content_type }
        } else {
            Outcome::Whole
        };
        forward(ResultPart::Start(outcome)).await;
        while let Some(chunk) = self.connection.read_body(&mut body).await? {
            forward(ResultPart::Chunk(chunk)).await;
        }
        forward(ResultPart::End { error: error_in_trailers(&body) }).await;
        self.respond_accepted().await
    }

    /// Passes the error of an event's handler on to the event's caller.
    async fn post_handler_error(&mut self, invocation_id: &str) -> io::Result<()> {
        let error = self.read_error().await?;
        if let Some(sender) = self.state.begin_result(invocation_id) {
            let _ = sender.send(ResultPart::Failed(error)).await;
        }
        self.respond_accepted().await
    }

    /// Records that the program cannot take events, because `stage` has failed.
    async fn post_fatal_error(&mut self, stage: &str) -> io::Result<()> {
        let cause = self.read_error().await?;
        let failure = StreamReset::runtime_failed(format_args!("{stage} failed: {cause}"));
        self.state.update(|state| state.failure = Some(failure));
        self.respond_accepted().await
    }

    async fn not_found(&mut self) -> io::Result<()> {
        let mut body = self.connection.consume_head(self.head).await?;
        // The body is skipped, so that the next request on this connection can be parsed.
        while self.connection.read_body(&mut body).await?.is_some() {}
        let no_headers = "";
        self.connection.respond("404 Not Found", no_headers, NOT_FOUND_BODY).await
    }

    async fn respond_accepted(&mut self) -> io::Result<()> {
        let no_headers = "";
        self.connection.respond("202 Accepted", no_headers, OK_BODY).await
    }

    /// Reads a request that reports an error.
    async fn read_error(&mut self) -> io::Result<RuntimeError> {
        let mut body = self.connection.consume_head(self.head).await?;
        let mut json = Vec::new();
        while let Some(chunk) = self.connection.read_body(&mut body).await? {
            let bytes_left = MAX_ERROR_BYTES - json.len();
            json.extend(chunk.iter().take(bytes_left));
        }
        Ok(RuntimeError::parse(self.head.headers.get(ERROR_TYPE_HEADER), &json))
    }
}

/// Returns the error of a handler that failed after it had begun to stream its result.
fn error_in_trailers(body: &Body) -> Option<RuntimeError> {
    let error_type = body.trailers.get(ERROR_TYPE_HEADER);
    if error_type.is_empty() {
        return None;
    }
    let json = BASE64_STANDARD.decode(body.trailers.get(ERROR_BODY_TRAILER)).unwrap_or_default();
    Some(RuntimeError::parse(error_type, &json))
}
