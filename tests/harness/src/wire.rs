//! An HTTP/1.1 client that adds, decodes and retries nothing, so that tests see what is really sent.

use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::timeout;

/// How much of a body a failed assertion shows.
const SHOWN_BODY_BYTES: usize = 2000;

/// An HTTP response.
#[derive(Clone)]
pub struct Reply {
    pub status: u16,
    /// The headers in the order of their arrival, with names in lower case.
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let body = String::from_utf8_lossy(&self.body[..self.body.len().min(SHOWN_BODY_BYTES)]);
        write!(f, "{} {:?} {body:?}", self.status, self.headers)
    }
}

impl Reply {
    /// Returns every value of a header. `name` must be in lower case.
    pub fn all(&self, name: &str) -> Vec<&str> {
        self.headers.iter().filter(|(found, _)| found == name).map(|(_, value)| value.as_str()).collect()
    }

    /// Returns the first value of a header, or an empty string if there is none.
    pub fn header(&self, name: &str) -> &str {
        self.all(name).first().copied().unwrap_or_default()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }

    /// Asserts the status, and that the response is not one of Hearth's own errors.
    #[track_caller]
    pub fn expect(self, status: u16) -> Self {
        assert!(self.status == status && self.header("hearth-error").is_empty(), "expected {status}, got {self:?}");
        self
    }

    /// Asserts that the response is one of Hearth's own errors, and that its detail contains `words`.
    #[track_caller]
    pub fn expect_error(&self, status: u16, code: &str, words: &str) {
        let seen = (self.status, self.header("hearth-error"), self.header("content-type"));
        assert_eq!(seen, (status, code, "application/problem+json"), "{self:?}");
        assert!(
            self.json()["code"] == code && self.json()["detail"].as_str().unwrap().contains(words),
            "no {words:?} in {self:?}"
        );
    }
}

/// One connection. A read or a write that takes longer than [`timeout`] fails.
pub struct Wire(pub BufReader<TcpStream>);

impl Wire {
    pub fn connect(address: &str) -> Self {
        let socket = TcpStream::connect(address).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(timeout())).unwrap();
        socket.set_write_timeout(Some(timeout())).unwrap();
        Self(BufReader::new(socket))
    }

    /// Sends the head of a request. `line` is the method and the target. Only `Host` is added, if it is missing.
    pub fn send_head(&mut self, line: &str, headers: &[(&str, &str)]) -> &mut Self {
        let host = if headers.iter().any(|(name, _)| *name == "Host") { "" } else { "Host: hearth.test\r\n" };
        let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        self.write(format!("{line} HTTP/1.1\r\n{host}{headers}\r\n").as_bytes())
    }

    /// Sends bytes, and ignores a failure, because a server may answer and close before it has read everything.
    pub fn write(&mut self, bytes: &[u8]) -> &mut Self {
        let _ = self.0.get_mut().write_all(bytes);
        self
    }

    /// Sends a whole request, and reads its whole response.
    pub fn exchange(&mut self, line: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
        let length = body.len().to_string();
        let framing = if body.is_empty() { &[][..] } else { &[("Content-Length", &*length)] };
        self.send_head(line, &[headers, framing].concat()).write(body);
        if line.starts_with("HEAD ") { self.head() } else { self.reply() }
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = Vec::new();
        match self.0.read_until(b'\n', &mut line)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(String::from_utf8_lossy(&line).trim_end().into()),
        }
    }

    /// Reads the head of a response, and leaves its body unread.
    #[track_caller]
    pub fn head(&mut self) -> Reply {
        let status_line = self.line().unwrap();
        let Some(status) = status_line.strip_prefix("HTTP/1.1 ") else { panic!("not a status line: {status_line:?}") };
        let mut reply = Reply { status: status[..3].parse().unwrap(), headers: Vec::new(), body: Vec::new() };
        loop {
            let line = self.line().unwrap();
            if line.is_empty() {
                return reply;
            }
            let (name, value) = line.split_once(':').unwrap();
            reply.headers.push((name.to_lowercase(), value.trim().into()));
        }
    }

    /// Reads the next chunk of a chunked body. The last chunk is empty.
    pub fn chunk(&mut self) -> io::Result<Vec<u8>> {
        let mut chunk = vec![0; usize::from_str_radix(&self.line()?, 16).unwrap()];
        self.0.read_exact(&mut chunk)?;
        let _line_end = self.line()?;
        Ok(chunk)
    }

    /// Reads a whole response.
    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        let mut reply = self.head();
        if reply.header("transfer-encoding") == "chunked" {
            loop {
                let chunk = self.chunk().unwrap();
                if chunk.is_empty() {
                    break;
                }
                reply.body.extend(chunk);
            }
        } else if ![204, 304].contains(&reply.status) {
            reply.body = vec![0; reply.header("content-length").parse().expect("the body has no stated end")];
            self.0.read_exact(&mut reply.body).unwrap();
        }
        reply
    }
}
