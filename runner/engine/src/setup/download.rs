//! Downloads a release.

use std::time::Duration;

use anyhow::ensure;

const MAX_DOWNLOAD: usize = 256 << 20;
/// Enough for 100 MB at one megabit a second.
pub const RELEASE_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// Call it on one of tokio's blocking threads.
pub fn get(url: &str, timeout: Duration) -> anyhow::Result<Vec<u8>> {
    tokio::runtime::Handle::current().block_on(async {
        let client = crate::net::client_builder().read_timeout(Duration::from_secs(60)).timeout(timeout).build()?;
        let mut response = client.get(url).send().await?.error_for_status()?;
        let mut bytes = Vec::new();
        while let Some(piece) = response.chunk().await? {
            bytes.extend_from_slice(&piece);
            ensure!(bytes.len() <= MAX_DOWNLOAD, "{url} is larger than 256 MiB");
        }
        Ok(bytes)
    })
}

/// Serves `answer` on loopback, which is given the request's first line. Returns the server's URL.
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
