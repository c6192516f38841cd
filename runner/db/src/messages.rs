//! The stored requests and responses of queued invocations. They are encrypted under their org's key.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use hearth_model::config::Repository;
use hearth_store::{DataKey, Encrypted};
use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use sqlx::{Row, query};

use super::{Db, Result, json_column, to_json};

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
    /// The repository that a verified delivery from GitHub is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repository: Option<Repository>,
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

    pub(crate) fn encrypt(&self, key: &DataKey, invocation: &str, kind: MessageKind) -> Result<EncryptedMessage> {
        let head = key.encrypt(to_json(&self.head)?.as_bytes(), &context("head", invocation, kind))?;
        let body = key.encrypt(&self.body, &context("body", invocation, kind))?;
        Ok(EncryptedMessage { head: BASE64_STANDARD.encode(head), body })
    }

    /// Returns the size that the message counts for in a function's backlog.
    pub fn bytes(&self) -> i64 {
        let headers: usize = self.head.headers.iter().map(|(name, value)| name.len() + value.len()).sum();
        (self.head.target.len() + headers + self.body.len()) as i64
    }
}

/// The columns in which a message is stored.
pub(crate) struct EncryptedMessage {
    pub head: String,
    pub body: Vec<u8>,
}

/// Returns the text to which an encrypted part of a message is bound.
fn context(part: &str, invocation: &str, kind: MessageKind) -> String {
    format!("{invocation}/{}/{part}", kind.name())
}

impl Db {
    /// Returns an invocation's request or response, with at most `max_bytes` of its body.
    pub async fn message(&self, id: &str, kind: MessageKind, max_bytes: i32) -> Result<Option<Message>> {
        let max_bytes = u64::from(max_bytes.unsigned_abs());
        let stored_bytes = i32::try_from(Encrypted::stored_length(max_bytes)).unwrap_or(i32::MAX);
        let select =
            query("SELECT head, substr(body, 1, $1), is_encrypted FROM messages WHERE invocation = $2 AND kind = $3");
        let Some(row) = select.bind(stored_bytes).bind(id).bind(kind.name()).fetch_optional(&self.pool).await? else {
            return Ok(None);
        };

        // SQLite returns NULL for an empty substring.
        let mut body = row.try_get::<Option<Vec<u8>>, _>(1)?.unwrap_or_default();
        if row.try_get::<i64, _>("is_encrypted")? == 0 {
            body.truncate(max_bytes as usize);
            return Ok(Some(Message { head: json_column(&row, "head")?, body: body.into() }));
        }

        let head = BASE64_STANDARD.decode(row.try_get::<String, _>("head")?).map_err(sqlx::Error::decode)?;
        let head = self.decrypt(head, &context("head", id, kind), u64::MAX).await?;
        let body = self.decrypt(body, &context("body", id, kind), max_bytes).await?;
        Ok(Some(Message { head: serde_json::from_slice(&head).map_err(sqlx::Error::decode)?, body: body.into() }))
    }
}
