//! Firecracker's API. Every path in a request is relative to the jail, so a snapshot fits any other VM's.

use std::path::Path;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::Method;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};

use super::jail::{self, API, DISK, INITRAMFS, KERNEL, STATE, VSOCK};
use super::machine::Machine;
use crate::Error;
use crate::image::{DIFF, MEMORY};

/// A snapshot writes and syncs all the memory that has changed.
const DEADLINE: Duration = Duration::from_secs(300);
const MAX_ANSWER: usize = 64 << 10;
const GUEST_CID: u32 = 3;

/// Holds the jail's path.
pub struct Api<'a>(pub &'a Path);

impl Api<'_> {
    pub async fn boot(&self, machine: &Machine) -> Result<(), Error> {
        let size =
            json!({"vcpu_count": machine.cores, "mem_size_mib": machine.ram_bytes >> 20, "track_dirty_pages": true});
        self.put("/machine-config", size).await?;
        let source =
            json!({"kernel_image_path": KERNEL, "initrd_path": INITRAMFS, "boot_args": machine.command_line()});
        self.put("/boot-source", source).await?;
        for name in [DISK.into()].into_iter().chain((0..machine.layers).map(jail::layer)) {
            let drive =
                json!({"drive_id": name, "path_on_host": name, "is_root_device": false, "is_read_only": name != DISK});
            self.put(&format!("/drives/{name}"), drive).await?;
        }
        self.put("/vsock", json!({"guest_cid": GUEST_CID, "uds_path": VSOCK})).await?;
        self.put("/actions", json!({"action_type": "InstanceStart"})).await
    }

    /// The file is mapped privately, so all VMs that have it share the pages that they have not written.
    pub async fn load(&self) -> Result<(), Error> {
        let memory = json!({"backend_type": "File", "backend_path": MEMORY});
        let load = json!({"snapshot_path": STATE, "mem_backend": memory, "track_dirty_pages": true, "resume_vm": true});
        self.put("/snapshot/load", load).await
    }

    /// On 1.16.1, vsock stalls for good if the VM is resumed without a `save` in between.
    pub async fn pause(&self) -> Result<(), Error> {
        self.call(Method::PATCH, "/vm", json!({"state": "Paused"})).await.map(drop)
    }

    /// Firecracker writes the pages that have changed since its last snapshot into the file as it finds it. So that
    /// holds all since the start, and no snapshot that fails or is thrown away can spoil a later one.
    pub async fn save(&self) -> Result<(), Error> {
        self.put("/snapshot/create", json!({"snapshot_type": "Diff", "snapshot_path": STATE, "mem_file_path": DIFF}))
            .await
    }

    pub async fn resume(&self) -> Result<(), Error> {
        self.call(Method::PATCH, "/vm", json!({"state": "Resumed"})).await.map(drop)
    }

    pub async fn is_paused(&self) -> Result<bool, Error> {
        Ok(self.call(Method::GET, "/", Value::Null).await?["state"] == "Paused")
    }

    async fn put(&self, path: &str, body: Value) -> Result<(), Error> {
        self.call(Method::PUT, path, body).await.map(drop)
    }

    async fn call(&self, method: Method, path: &str, body: Value) -> Result<Value, Error> {
        let failed = |output: String| Error::Command { command: format!("firecracker {method} {path}"), output };
        let exchange = async {
            let socket = TokioIo::new(jail::dial(&self.0.join(API)).await?);
            let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
            tokio::spawn(connection);
            let request = hyper::Request::builder().method(&method).uri(path);
            let (head, answer) = sender
                .send_request(request.body(if body.is_null() { String::new() } else { body.to_string() })?)
                .await?
                .into_parts();
            let answer = Limited::new(answer, MAX_ANSWER).collect().await?.to_bytes();
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>((
                head.status,
                serde_json::from_slice(&answer).unwrap_or(Value::Null),
            ))
        };
        let outcome = tokio::time::timeout(DEADLINE, exchange).await.unwrap_or_else(|late| Err(late.into()));
        let (status, answer) = outcome.map_err(|error| failed(error.to_string()))?;
        let record = || json!({"request": format!("{method} {path}"), "body": body, "status": status.as_u16(), "answer": answer});
        tracing::debug!("firecracker exchange {}", record());
        match answer["fault_message"].as_str() {
            _ if status.is_success() => Ok(answer),
            fault => Err(failed(fault.unwrap_or(status.as_str()).chars().take(1000).collect())),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Read, Write};
    use std::sync::mpsc;

    use super::*;
    use crate::Limits;

    /// Answers as the real one did, and tells which of the recorded exchanges each request was.
    fn replay(jail: &Path, recorded: Vec<Value>) -> mpsc::Receiver<usize> {
        let listener = std::os::unix::net::UnixListener::bind(jail.join(API)).unwrap();
        let (tell, heard) = mpsc::channel();
        std::thread::spawn(move || {
            for socket in listener.incoming() {
                let mut socket = BufReader::new(socket.unwrap());
                let head: Vec<_> =
                    (&mut socket).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
                let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                let body = serde_json::from_reader((&mut socket).take(length.unwrap_or(0))).unwrap_or(Value::Null);
                let request = head[0].strip_suffix(" HTTP/1.1").unwrap();
                let found = recorded.iter().position(|known| known["request"] == request && known["body"] == body);
                let found = found.unwrap_or_else(|| panic!("real Firecracker has never been sent {request} {body}"));
                tell.send(found).unwrap();
                let status = &recorded[found]["status"];
                let answer = &recorded[found]["answer"];
                let answer = if answer.is_null() { String::new() } else { answer.to_string() };
                let reply = format!("HTTP/1.1 {status} \r\nContent-Length: {}\r\n\r\n{answer}", answer.len());
                socket.get_mut().write_all(reply.as_bytes()).unwrap();
            }
        });
        heard
    }

    #[tokio::test]
    async fn every_request_is_one_that_real_firecracker_has_taken() {
        let recorded: Vec<Value> = include_str!("exchanges.jsonl").lines().map(|line| line.parse().unwrap()).collect();
        let jail = tempfile::TempDir::new().unwrap();
        let count = recorded.len();
        let heard = replay(jail.path(), recorded);
        let api = Api(jail.path());
        api.boot(&Machine::new(&Limits { memory_bytes: 512 << 20, cpus: 1.0, disk_bytes: 1 << 30 }, 2)).await.unwrap();
        api.pause().await.unwrap();
        api.save().await.unwrap();
        api.resume().await.unwrap();
        api.load().await.unwrap();
        assert!(api.is_paused().await.unwrap());
        assert_eq!(heard.try_iter().collect::<Vec<_>>(), (0..count).collect::<Vec<_>>());
    }
}
