//! Downloads the releases of gVisor and Firecracker.

use std::time::Duration;

use anyhow::ensure;

const MAX_DOWNLOAD_BYTES: usize = 256 << 20;
/// How long the server may send nothing.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// This is enough for 100 MB at one megabit a second.
pub const RELEASE_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// Returns the body at `url`. This blocks, and needs a runtime, so call it on one of tokio's blocking threads.
pub fn get(url: &str, timeout: Duration) -> anyhow::Result<Vec<u8>> {
    tokio::runtime::Handle::current().block_on(async {
        let client = crate::net::client_builder().read_timeout(READ_TIMEOUT).timeout(timeout).build()?;
        let mut response = client.get(url).send().await?.error_for_status()?;
        let mut bytes = Vec::new();
        while let Some(piece) = response.chunk().await? {
            bytes.extend_from_slice(&piece);
            ensure!(bytes.len() <= MAX_DOWNLOAD_BYTES, "{url} is larger than 256 MiB");
        }
        Ok(bytes)
    })
}

/// Starts a server on loopback for a test, and returns its URL. `answer` turns a request's first line into the body.
#[cfg(test)]
pub fn serve(answer: impl Fn(&str) -> Vec<u8> + Send + 'static) -> String {
    use std::io::{BufRead, BufReader, Write};
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().take(8).map(Result::unwrap) {
            let head: Vec<_> =
                BufReader::new(&socket).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            let body = answer(&head[0]);
            write!(socket, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
            socket.write_all(&body).unwrap();
        }
    });
    url
}
