//! The stored requests and responses of queued invocations.

use bytes::Bytes;
use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use sqlx::{Row, query};

use super::{Db, Result, json_column};

/// Which of an invocation's two messages is meant.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MessageKind {
    Request,
    Response,
}

impl MessageKind {
    /// Returns the word that is stored in the column `kind`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Request => "request",
            Self::Response => "response",
        }
    }
}

/// An HTTP request or response.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Message {
    pub head: Head,
    pub body: Bytes,
}

/// Everything of a message except its body. It is stored as JSON.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Head {
    /// A request's method. It is empty in a response, as is `target`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub method: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub target: String,
    /// The query that the sender of a webhook delivery supplied, which `target` includes. It is empty in any other
    /// message.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub query: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The names and values. Each character of a value stands for one byte, since a value need not be UTF-8.
    headers: Vec<(String, String)>,
    /// The size of the whole body. A stored response may hold only the start of its body.
    pub body_bytes: u64,
}

impl Message {
    pub fn new(headers: &HeaderMap, body: Bytes) -> Self {
        let encode = |(name, value): (&HeaderName, &HeaderValue)| {
            (name.to_string(), value.as_bytes().iter().copied().map(char::from).collect())
        };
        let head =
            Head { headers: headers.iter().map(encode).collect(), body_bytes: body.len() as u64, ..Head::default() };
        Self { head, body }
    }

    pub fn request(method: &str, target: &str, headers: &HeaderMap, body: Bytes) -> Self {
        let mut request = Self::new(headers, body);
        request.head.method = method.into();
        request.head.target = target.into();
        request
    }

    pub fn headers(&self) -> HeaderMap {
        let decode = |(name, value): &(String, String)| {
            let value: Vec<u8> = value.chars().map(|character| character as u8).collect();
            Some((HeaderName::try_from(name).ok()?, HeaderValue::try_from(value).ok()?))
        };
        self.head.headers.iter().filter_map(decode).collect()
    }

    /// Returns the size that the message counts for in a function's backlog.
    pub fn bytes(&self) -> i64 {
        let headers: usize = self.head.headers.iter().map(|(name, value)| name.len() + value.len()).sum();
        (self.head.target.len() + headers + self.body.len()) as i64
    }
}

impl Db {
    /// Returns an invocation's request or response, with at most `max_bytes` of its body.
    pub async fn message(&self, id: &str, kind: MessageKind, max_bytes: i32) -> Result<Option<Message>> {
        let select = query("SELECT head, substr(body, 1, $1) FROM messages WHERE invocation = $2 AND kind = $3");
        let Some(row) = select.bind(max_bytes).bind(id).bind(kind.name()).fetch_optional(&self.pool).await? else {
            return Ok(None);
        };

        // SQLite returns NULL for an empty substring.
        let body = row.try_get::<Option<Vec<u8>>, _>(1)?.unwrap_or_default();
        Ok(Some(Message { head: json_column(&row, "head")?, body: body.into() }))
    }
}
