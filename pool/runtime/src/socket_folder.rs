//! Listens in the one folder of the host in which a gVisor sandbox's guest can connect to a socket.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use tokio::net::{UnixListener, UnixStream};

/// That folder. It is outside the root that user code sees.
#[derive(Clone)]
pub struct SocketFolder(pub(crate) PathBuf);

/// A socket that takes one connection. Its file exists only until then, or until this is dropped.
pub struct SingleListener {
    listener: UnixListener,
    path: String,
    /// `path` leads through this descriptor, because a socket's path is limited to 107 bytes.
    _folder: File,
}

impl SocketFolder {
    pub fn listen(&self, name: &str) -> io::Result<SingleListener> {
        let folder = File::open(&self.0)?;
        let path = format!("/proc/self/fd/{}/{name}", folder.as_raw_fd());
        // An earlier server may have left its socket behind.
        let _ = fs::remove_file(&path);
        Ok(SingleListener { listener: UnixListener::bind(&path)?, path, _folder: folder })
    }
}

impl SingleListener {
    pub async fn accept(self) -> io::Result<UnixStream> {
        Ok(self.listener.accept().await?.0)
    }
}

impl Drop for SingleListener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
