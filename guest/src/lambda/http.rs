//! A minimal HTTP/1.1 server connection, for the Runtime API.
//!
//! No server library would do. Every snapshot holds an open request for the next event, and a restored copy has a new
//! event loop. The socket, and the bytes that have been read from it, must therefore outlive the task that serves them.

use std::cell::RefCell;
use std::io;

use httparse::Status;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// A connection is given up when more than this has arrived and cannot be consumed, as with an endless head.
const MAX_BUFFERED_BYTES: usize = 1 << 20;
const MAX_HEADERS: usize = 64;
const READ_BYTES: usize = 32 << 10;

/// The part of a connection that survives a restore.
pub struct Connection {
    socket: std::net::TcpStream,
    /// The bytes that have arrived and have not been consumed. A request's head stays here while that request waits.
    buffered: RefCell<Vec<u8>>,
}

impl Connection {
    pub fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        Ok(Self { socket: socket.into_std()?, buffered: RefCell::default() })
    }

    /// Registers the connection with this incarnation's event loop.
    pub fn activate(&self) -> io::Result<ActiveConnection<'_>> {
        let socket = TcpStream::from_std(self.socket.try_clone()?)?;
        Ok(ActiveConnection { socket, buffered: &self.buffered, scratch: Vec::new() })
    }
}

/// The headers or the trailers of a request, with their names in lower case.
#[derive(Default)]
pub struct Headers(Vec<(String, String)>);

impl Headers {
    fn new(parsed: &[httparse::Header<'_>]) -> Self {
        let pairs = parsed
            .iter()
            .map(|header| (header.name.to_ascii_lowercase(), String::from_utf8_lossy(header.value).into()));
        Self(pairs.collect())
    }

    /// Returns the first value for `name`, or an empty string if there is none.
    pub fn get(&self, name: &str) -> &str {
        match self.0.iter().find(|(other, _)| other == name) {
            Some((_, value)) => value.trim(),
            None => "",
        }
    }
}

/// The request line and the headers of a request.
pub struct RequestHead {
    pub method: String,
    pub path: String,
    pub headers: Headers,
    /// How many bytes the head takes up in the buffer.
    length: usize,
}

/// The progress of reading a request's body.
pub struct Body {
    /// The unread bytes of the whole body or, if the body is chunked, of the current chunk.
    remaining: u64,
    has_more_chunks: bool,
    /// These are empty until a chunked body has been read to its end.
    pub trailers: Headers,
}

/// A [`Connection`] that is registered with the current event loop, and so can be read and written.
pub struct ActiveConnection<'a> {
    socket: TcpStream,
    buffered: &'a RefCell<Vec<u8>>,
    /// Reads go here first, because `buffered` must not stay borrowed while a read waits.
    scratch: Vec<u8>,
}

impl ActiveConnection<'_> {
    /// Waits for the next request's head, and leaves it in the buffer.
    pub async fn peek_head(&mut self) -> io::Result<RequestHead> {
        self.read_until_parsed(parse_head).await
    }

    /// Removes `head` from the buffer, and gets ready to read the request's body. This also sends `100 Continue` if the
    /// client expects it.
    pub async fn consume_head(&mut self, head: &RequestHead) -> io::Result<Body> {
        self.consume(head.length);
        if head.headers.get("expect").eq_ignore_ascii_case("100-continue") {
            self.socket.write_all(b"HTTP/1.1 100 Continue\r\n\r\n").await?;
        }

        let is_chunked = head.headers.get("transfer-encoding").eq_ignore_ascii_case("chunked");
        let remaining = if is_chunked { 0 } else { head.headers.get("content-length").parse().unwrap_or(0) };
        Ok(Body { remaining, has_more_chunks: is_chunked, trailers: Headers::default() })
    }

    /// Returns the next bytes of a body, or `None` at its end.
    pub async fn read_body(&mut self, body: &mut Body) -> io::Result<Option<Vec<u8>>> {
        if body.remaining == 0 && body.has_more_chunks {
            self.begin_chunk(body).await?;
        }
        if body.remaining == 0 {
            return Ok(None);
        }

        if self.buffered.borrow().is_empty() {
            self.read_more().await?;
        }
        let count = body.remaining.min(self.buffered.borrow().len() as u64);
        body.remaining -= count;
        Ok(Some(self.consume(count as usize)))
    }

    /// Sends a response with a JSON body. Each line of `extra_headers` ends with CRLF.
    pub async fn respond(&mut self, status: &str, extra_headers: &str, body: &[u8]) -> io::Result<()> {
        let length = body.len();
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: application/json\r\n{extra_headers}Content-Length: {length}\r\n\r\n"
        );
        self.socket.write_all(&[head.as_bytes(), body].concat()).await
    }

    /// Waits until the connection ends, and returns the cause. What arrives meanwhile is buffered. This is cancel safe.
    pub async fn closed(&mut self) -> io::Error {
        loop {
            if let Err(error) = self.read_more().await {
                return error;
            }
        }
    }

    /// Reads the size of the next chunk. The last chunk has the size 0, and the trailers follow it.
    async fn begin_chunk(&mut self, body: &mut Body) -> io::Result<()> {
        let (length, chunk_size) = self.read_until_parsed(parse_chunk_size).await?;
        self.consume(length);
        body.remaining = chunk_size;

        if chunk_size == 0 {
            body.has_more_chunks = false;
            let (length, trailers) = self.read_until_parsed(parse_trailers).await?;
            self.consume(length);
            body.trailers = trailers;
        }
        Ok(())
    }

    /// Reads until `parse` finds a complete item at the start of the buffer. Nothing is consumed.
    async fn read_until_parsed<T>(&mut self, parse: fn(&[u8]) -> io::Result<Option<T>>) -> io::Result<T> {
        loop {
            if let Some(parsed) = parse(&self.buffered.borrow())? {
                return Ok(parsed);
            }
            self.read_more().await?;
        }
    }

    /// Adds at least one byte to the buffer. Fails at the end of the connection, or if the buffer is over its limit.
    /// This is cancel safe.
    async fn read_more(&mut self) -> io::Result<()> {
        self.scratch.clear();
        self.scratch.reserve(READ_BYTES);
        if self.buffered.borrow().len() > MAX_BUFFERED_BYTES || self.socket.read_buf(&mut self.scratch).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.buffered.borrow_mut().extend_from_slice(&self.scratch);
        Ok(())
    }

    /// Removes `count` bytes from the start of the buffer, and returns them.
    fn consume(&self, count: usize) -> Vec<u8> {
        self.buffered.borrow_mut().drain(..count).collect()
    }
}

/// Parses a request's head. Returns `None` if it is incomplete.
fn parse_head(bytes: &[u8]) -> io::Result<Option<RequestHead>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let Status::Complete(length) = request.parse(bytes).map_err(io::Error::other)? else { return Ok(None) };
    Ok(Some(RequestHead {
        method: request.method.unwrap_or_default().into(),
        path: request.path.unwrap_or_default().into(),
        headers: Headers::new(request.headers),
        length,
    }))
}

/// Parses the line before a chunk. Returns the number of bytes parsed and the chunk's size, or `None` if the line is
/// incomplete.
fn parse_chunk_size(bytes: &[u8]) -> io::Result<Option<(usize, u64)>> {
    // The previous chunk, if there was one, ends with a line break.
    let start = bytes.iter().take(2).take_while(|byte| b"\r\n".contains(byte)).count();
    match httparse::parse_chunk_size(&bytes[start..]).map_err(|_| io::ErrorKind::InvalidData)? {
        Status::Complete((length, chunk_size)) => Ok(Some((start + length, chunk_size))),
        Status::Partial => Ok(None),
    }
}

/// Parses trailers. Returns the number of bytes parsed and the trailers, or `None` if they are incomplete.
fn parse_trailers(bytes: &[u8]) -> io::Result<Option<(usize, Headers)>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    match httparse::parse_headers(bytes, &mut headers).map_err(io::Error::other)? {
        Status::Complete((length, headers)) => Ok(Some((length, Headers::new(headers)))),
        Status::Partial => Ok(None),
    }
}
