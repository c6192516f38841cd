//! The HTTP of one connection from a runtime. No server library would do: a request for the next event is open in every
//! snapshot, and a copy has a new event loop. So the socket and what has been read from it outlive the task.

use std::cell::RefCell;
use std::io;

use httparse::Status;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_HEAD: usize = 1 << 20;
const MAX_HEADERS: usize = 64;
const PIECE: usize = 32 << 10;

pub struct Connection {
    socket: std::net::TcpStream,
    /// A request's head stays here until it is consumed.
    unread: RefCell<Vec<u8>>,
}

impl Connection {
    pub fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        Ok(Self { socket: socket.into_std()?, unread: RefCell::default() })
    }

    pub fn register(&self) -> io::Result<Wire<'_>> {
        Ok(Wire { socket: TcpStream::from_std(self.socket.try_clone()?)?, unread: &self.unread, piece: Vec::new() })
    }
}

#[derive(Default)]
pub struct Headers(Vec<(String, String)>);

impl Headers {
    fn of(parsed: &[httparse::Header<'_>]) -> Self {
        Self(parsed.iter().map(|it| (it.name.to_ascii_lowercase(), String::from_utf8_lossy(it.value).into())).collect())
    }

    /// Empty if there is none.
    pub fn get(&self, name: &str) -> &str {
        self.0.iter().find(|(other, _)| other == name).map_or("", |(_, value)| value.trim())
    }
}

pub struct Head {
    pub method: String,
    pub path: String,
    pub headers: Headers,
    length: usize,
}

/// How far a request's body has been read.
pub struct Body {
    /// Of the whole, or of this chunk.
    left: u64,
    has_more_chunks: bool,
    pub trailers: Headers,
}

pub struct Wire<'a> {
    socket: TcpStream,
    unread: &'a RefCell<Vec<u8>>,
    piece: Vec<u8>,
}

impl Wire<'_> {
    /// Cancel safe. Fails at the connection's end.
    async fn fill(&mut self) -> io::Result<()> {
        self.piece.clear();
        self.piece.reserve(PIECE);
        if self.unread.borrow().len() > MAX_HEAD || self.socket.read_buf(&mut self.piece).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.unread.borrow_mut().extend_from_slice(&self.piece);
        Ok(())
    }

    pub async fn closed(&mut self) {
        while self.fill().await.is_ok() {}
    }

    async fn parse<T>(&mut self, parse: impl Fn(&[u8]) -> io::Result<Status<T>>) -> io::Result<T> {
        loop {
            if let Status::Complete(parsed) = parse(&self.unread.borrow())? {
                return Ok(parsed);
            }
            self.fill().await?;
        }
    }

    fn skip(&self, count: usize) -> Vec<u8> {
        self.unread.borrow_mut().drain(..count).collect()
    }

    pub async fn peek_head(&mut self) -> io::Result<Head> {
        self.parse(|bytes| {
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let mut request = httparse::Request::new(&mut headers);
            let Status::Complete(length) = request.parse(bytes).map_err(io::Error::other)? else {
                return Ok(Status::Partial);
            };
            let method = request.method.unwrap_or_default().into();
            let path = request.path.unwrap_or_default().into();
            Ok(Status::Complete(Head { method, path, headers: Headers::of(request.headers), length }))
        })
        .await
    }

    pub async fn consume(&mut self, head: &Head) -> io::Result<Body> {
        self.skip(head.length);
        if head.headers.get("expect").eq_ignore_ascii_case("100-continue") {
            self.socket.write_all(b"HTTP/1.1 100 Continue\r\n\r\n").await?;
        }
        let has_more_chunks = head.headers.get("transfer-encoding").eq_ignore_ascii_case("chunked");
        let left = head.headers.get("content-length").parse().ok().filter(|_| !has_more_chunks).unwrap_or(0);
        Ok(Body { left, has_more_chunks, trailers: Headers::default() })
    }

    pub async fn next_piece(&mut self, body: &mut Body) -> io::Result<Option<Vec<u8>>> {
        if body.left == 0 && body.has_more_chunks {
            let size = |bytes: &[u8]| {
                // The chunk before this one ends with a line break.
                let start = bytes.iter().take(2).take_while(|byte| b"\r\n".contains(byte)).count();
                Ok(match httparse::parse_chunk_size(&bytes[start..]).map_err(|_| io::ErrorKind::InvalidData)? {
                    Status::Complete((length, size)) => Status::Complete((start + length, size)),
                    Status::Partial => Status::Partial,
                })
            };
            let (length, size) = self.parse(size).await?;
            self.skip(length);
            (body.left, body.has_more_chunks) = (size, size > 0);
            if size == 0 {
                body.trailers = self.trailers().await?;
            }
        }
        if body.left == 0 {
            return Ok(None);
        }
        if self.unread.borrow().is_empty() {
            self.fill().await?;
        }
        let count = body.left.min(self.unread.borrow().len() as u64);
        body.left -= count;
        Ok(Some(self.skip(count as usize)))
    }

    async fn trailers(&mut self) -> io::Result<Headers> {
        let parse = |bytes: &[u8]| {
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            Ok(match httparse::parse_headers(bytes, &mut headers).map_err(io::Error::other)? {
                Status::Complete((length, headers)) => Status::Complete((length, Headers::of(headers))),
                Status::Partial => Status::Partial,
            })
        };
        let (length, trailers) = self.parse(parse).await?;
        self.skip(length);
        Ok(trailers)
    }

    /// Each line of `headers` ends with CRLF.
    pub async fn respond(&mut self, status: &str, headers: &str, body: &[u8]) -> io::Result<()> {
        let length = body.len();
        let head =
            format!("HTTP/1.1 {status}\r\nContent-Type: application/json\r\n{headers}Content-Length: {length}\r\n\r\n");
        self.socket.write_all(&[head.as_bytes(), body].concat()).await
    }
}
