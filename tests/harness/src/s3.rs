//! A real S3 server on loopback, which a test can stop and start again.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::{Output, Server, eventually, random_number};

const USER: &str = "hearth";
const PASSWORD: &str = "only-for-tests";

/// A MinIO server with one bucket. Dropping it kills the process and removes its data.
pub struct S3Server {
    folder: TempDir,
    pub address: String,
    child: Option<Child>,
}

impl S3Server {
    /// Starts a server on loopback.
    pub fn started() -> Self {
        // The server has its own address, so no other test can take its port while it is stopped.
        let octet = || random_number() % 250 + 2;
        Self::started_on(&format!("127.1.{}.{}", octet(), octet()))
    }

    /// Starts a server on a free port of the IP address `host`.
    pub fn started_on(host: &str) -> Self {
        let folder = TempDir::with_prefix("hearth-s3-").unwrap();
        fs::create_dir_all(folder.path().join("data/bucket")).unwrap();
        let address = TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().to_string();
        let mut server = Self { folder, address, child: None };
        server.start();
        server
    }

    /// Starts the server again, with the same address and data, and waits until it serves.
    pub fn start(&mut self) {
        let mut minio = Command::new("minio");
        minio
            .args(["server", "--quiet", "--address", &self.address, "data"])
            .current_dir(&self.folder)
            .env("HOME", self.folder.path());
        minio.envs([
            ("MINIO_ROOT_USER", USER),
            ("MINIO_ROOT_PASSWORD", PASSWORD),
            ("MINIO_BROWSER", "off"),
            ("MINIO_UPDATE", "off"),
        ]);
        minio.stdin(Stdio::null()).stdout(Stdio::null());
        self.child = Some(minio.spawn().expect("this test needs MinIO: run it through tests/run"));

        // MinIO opens and closes its port once before it serves. It answers an unsigned request with 403 only when
        // it is fully ready.
        let mut curl = Command::new("curl");
        curl.args(["-sI", "--noproxy", "*", &format!("http://{}/bucket", self.address)]);
        eventually(|| Output::of(&mut curl).stdout, |head| head.starts_with("HTTP/1.1 403"));
    }

    pub fn stop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }

    /// Returns the environment variables that make Hearth use this store.
    /// They also keep AWS's SDK from looking for credentials anywhere else.
    pub fn variables(&self) -> [(&'static str, String); 6] {
        [
            ("HEARTH_STORE__URL", "s3://bucket/a prefix".into()),
            ("HEARTH_STORE__ENDPOINT", format!("http://{}", self.address)),
            ("AWS_ACCESS_KEY_ID", USER.into()),
            ("AWS_SECRET_ACCESS_KEY", PASSWORD.into()),
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
            ("no_proxy", "*".into()),
        ]
    }

    /// Makes `server` use this store from its next start.
    pub fn configure(&self, server: &mut Server) {
        for (name, value) in self.variables() {
            server.set_variable(name, value);
        }
    }

    /// Returns the folder in which MinIO keeps a subfolder for each object of the store.
    pub fn objects_folder(&self) -> PathBuf {
        self.folder.path().join("data/bucket/a prefix")
    }
}

impl Drop for S3Server {
    fn drop(&mut self) {
        self.stop();
    }
}
