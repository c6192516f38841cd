//! An HTTP/1.1 client that adds, decodes and retries nothing, so that tests see what is really sent.

use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::timeout;

#[derive(Clone)]
pub struct Reply {
    pub status: u16,
    /// In order, with names in lower case.
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {:?} {:?}",
            self.status,
            self.headers,
            String::from_utf8_lossy(&self.body[..self.body.len().min(2000)])
        )
    }
}

impl Reply {
    pub fn all(&self, name: &str) -> Vec<&str> {
        self.headers.iter().filter(|(found, _)| found == name).map(|(_, value)| value.as_str()).collect()
    }

    /// Empty if there is none.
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

    #[track_caller]
    pub fn expect(self, status: u16) -> Self {
        assert!(self.status == status && self.header("hearth-error").is_empty(), "expected {status}, got {self:?}");
        self
    }

    /// Asserts one of Hearth's own errors, whose detail holds `words`.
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

pub struct Wire(pub BufReader<TcpStream>);

impl Wire {
    pub fn connect(address: &str) -> Self {
        let socket = TcpStream::connect(address).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(timeout())).unwrap();
        socket.set_write_timeout(Some(timeout())).unwrap();
        Self(BufReader::new(socket))
    }

    /// `line` is the method and the target. Only `Host` is added, and only if it is missing.
    pub fn send_head(&mut self, line: &str, headers: &[(&str, &str)]) -> &mut Self {
        let host = if headers.iter().any(|(name, _)| *name == "Host") { "" } else { "Host: hearth.test\r\n" };
        let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        self.write(format!("{line} HTTP/1.1\r\n{host}{headers}\r\n").as_bytes())
    }

    /// A server may answer and close before it has read everything, so a failed write is left for the read to find.
    pub fn write(&mut self, bytes: &[u8]) -> &mut Self {
        let _ = self.0.get_mut().write_all(bytes);
        self
    }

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

    #[track_caller]
    pub fn head(&mut self) -> Reply {
        let line = self.line().unwrap();
        let status = line.strip_prefix("HTTP/1.1 ").unwrap_or_else(|| panic!("not a status line: {line:?}"))[..3]
            .parse()
            .unwrap();
        let lines = std::iter::from_fn(|| Some(self.line().unwrap()).filter(|line| !line.is_empty()));
        let headers = lines
            .map(|line| line.split_once(':').map(|(name, value)| (name.to_lowercase(), value.trim().into())).unwrap());
        Reply { status, headers: headers.collect(), body: Vec::new() }
    }

    /// The last one is empty.
    pub fn chunk(&mut self) -> io::Result<Vec<u8>> {
        let mut chunk = vec![0; usize::from_str_radix(&self.line()?, 16).unwrap()];
        self.0.read_exact(&mut chunk)?;
        self.line().map(|_| chunk)
    }

    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        let mut reply = self.head();
        if reply.header("transfer-encoding") == "chunked" {
            reply.body = std::iter::from_fn(|| Some(self.chunk().unwrap()).filter(|chunk| !chunk.is_empty()))
                .flatten()
                .collect();
        } else if ![204, 304].contains(&reply.status) {
            reply.body = vec![0; reply.header("content-length").parse().expect("the body has no stated end")];
            self.0.read_exact(&mut reply.body).unwrap();
        }
        reply
    }
}
