//! Calls Firecracker's HTTP API, which listens on a Unix socket in the jail.
//!
//! Every path in a request is relative to the jail. A snapshot records those paths, so it can be loaded in any jail.

use std::path::{Path, PathBuf};
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::{Method, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};

use super::jail::{self, API_SOCKET, DISK, INITRAMFS, KERNEL, STATE, VSOCK_SOCKET};
use super::machine::Machine;
use crate::Error;
use crate::image::{DIFF, MEMORY};

/// How long one request may take. It is long because a snapshot writes and syncs all the memory that has changed.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_RESPONSE_BYTES: usize = 64 << 10;
/// How much of Firecracker's error message is kept.
const MAX_FAULT_CHARS: usize = 1000;
/// The guest's vsock address. Each VM has a vsock device of its own, so all can use the same address.
const GUEST_CID: u32 = 3;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A client for one Firecracker process. It opens a new connection for each request.
pub struct Api {
    socket: PathBuf,
}

impl Api {
    pub fn new(jail_root: &Path) -> Self {
        Self { socket: jail_root.join(API_SOCKET) }
    }

    /// Configures the machine, its kernel and its devices, and starts it. This does not wait for the guest.
    pub async fn boot(&self, machine: &Machine) -> Result<(), Error> {
        let ram_mib = machine.ram_bytes >> 20;
        let config = json!({"vcpu_count": machine.cores, "mem_size_mib": ram_mib, "track_dirty_pages": true});
        self.put("/machine-config", config).await?;

        let boot_args = machine.command_line();
        let source = json!({"kernel_image_path": KERNEL, "initrd_path": INITRAMFS, "boot_args": boot_args});
        self.put("/boot-source", source).await?;

        self.add_drive(DISK).await?;
        for number in 0..machine.layers {
            self.add_drive(&jail::layer_name(number)).await?;
        }

        self.put("/vsock", json!({"guest_cid": GUEST_CID, "uds_path": VSOCK_SOCKET})).await?;
        self.put("/actions", json!({"action_type": "InstanceStart"})).await
    }

    /// Attaches the jail's file `name` as a drive. Only [`DISK`] is writable.
    async fn add_drive(&self, name: &str) -> Result<(), Error> {
        let read_only = name != DISK;
        let drive = json!({"drive_id": name, "path_on_host": name, "is_root_device": false, "is_read_only": read_only});
        self.put(&format!("/drives/{name}"), drive).await
    }

    /// Loads the snapshot in the jail, and resumes the VM. The memory file is mapped privately, so all VMs that use the
    /// file share the pages that they have not written.
    pub async fn load_snapshot(&self) -> Result<(), Error> {
        let memory = json!({"backend_type": "File", "backend_path": MEMORY});
        let load = json!({"snapshot_path": STATE, "mem_backend": memory, "track_dirty_pages": true, "resume_vm": true});
        self.put("/snapshot/load", load).await
    }

    /// Pauses the VM. Call `create_snapshot` before `resume`, or vsock stalls for good on Firecracker 1.16.1.
    pub async fn pause(&self) -> Result<(), Error> {
        self.set_state("Paused").await
    }

    /// Writes the state and the changed memory of a paused VM.
    ///
    /// Firecracker adds the pages that have changed since its last snapshot to the existing diff file. That file thus
    /// holds every change since the VM started, and a snapshot that fails or is discarded cannot spoil a later one.
    pub async fn create_snapshot(&self) -> Result<(), Error> {
        let snapshot = json!({"snapshot_type": "Diff", "snapshot_path": STATE, "mem_file_path": DIFF});
        self.put("/snapshot/create", snapshot).await
    }

    /// Lets a paused VM run again.
    pub async fn resume(&self) -> Result<(), Error> {
        self.set_state("Resumed").await
    }

    pub async fn is_paused(&self) -> Result<bool, Error> {
        let description = self.call(Method::GET, "/", Value::Null).await?;
        Ok(description["state"] == "Paused")
    }

    async fn set_state(&self, state: &str) -> Result<(), Error> {
        self.call(Method::PATCH, "/vm", json!({"state": state})).await?;
        Ok(())
    }

    async fn put(&self, path: &str, body: Value) -> Result<(), Error> {
        self.call(Method::PUT, path, body).await?;
        Ok(())
    }

    /// Sends a request, and returns the JSON of a successful response. `Value::Null` stands for an empty body.
    async fn call(&self, method: Method, path: &str, body: Value) -> Result<Value, Error> {
        let request = format!("{method} {path}");
        let failure = |output: String| Error::Command { command: format!("firecracker {request}"), output };

        let (status, answer) = match tokio::time::timeout(REQUEST_TIMEOUT, self.send(method, path, &body)).await {
            Ok(Ok(response)) => response,
            Ok(Err(error)) => return Err(failure(error.to_string())),
            Err(elapsed) => return Err(failure(elapsed.to_string())),
        };

        // An end-to-end test compares these log lines with `exchanges.jsonl`.
        let exchange = || json!({"request": request, "body": body, "status": status.as_u16(), "answer": answer});
        tracing::debug!("firecracker exchange {}", exchange());

        if !status.is_success() {
            let fault = answer["fault_message"].as_str().unwrap_or(status.as_str());
            return Err(failure(fault.chars().take(MAX_FAULT_CHARS).collect()));
        }
        Ok(answer)
    }

    /// Makes one HTTP exchange. A response that is not JSON is returned as `Value::Null`.
    async fn send(&self, method: Method, path: &str, body: &Value) -> Result<(StatusCode, Value), BoxError> {
        let socket = TokioIo::new(jail::connect(&self.socket).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
        tokio::spawn(connection);

        let body = if body.is_null() { String::new() } else { body.to_string() };
        let request = hyper::Request::builder().method(method).uri(path).body(body)?;
        let response = sender.send_request(request).await?;

        let status = response.status();
        let bytes = Limited::new(response.into_body(), MAX_RESPONSE_BYTES).collect().await?.to_bytes();
        Ok((status, serde_json::from_slice(&bytes).unwrap_or(Value::Null)))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Read, Write};
    use std::os::unix::net::{UnixListener, UnixStream};
    use std::sync::mpsc;

    use super::*;
    use crate::Limits;

    /// Returns a request's method and path as one string, and its JSON body.
    fn read_request(socket: &UnixStream) -> (String, Value) {
        let mut reader = BufReader::new(socket);
        let head: Vec<_> = (&mut reader).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let body = serde_json::from_reader(reader.take(length.unwrap_or(0))).unwrap_or(Value::Null);
        (head[0].strip_suffix(" HTTP/1.1").unwrap().into(), body)
    }

    fn write_response(mut socket: &UnixStream, exchange: &Value) {
        let status = &exchange["status"];
        let body = if exchange["answer"].is_null() { String::new() } else { exchange["answer"].to_string() };
        let response = format!("HTTP/1.1 {status} \r\nContent-Length: {}\r\n\r\n{body}", body.len());
        socket.write_all(response.as_bytes()).unwrap();
    }

    /// Starts a mock that answers as real Firecracker did. The receiver gets each request's index in `recorded`.
    fn replay(jail_root: &Path, recorded: Vec<Value>) -> mpsc::Receiver<usize> {
        let listener = UnixListener::bind(jail_root.join(API_SOCKET)).unwrap();
        let (sender, receiver) = mpsc::channel();
        std::thread::spawn(move || {
            for socket in listener.incoming() {
                let socket = socket.unwrap();
                let (request, body) = read_request(&socket);
                let index = recorded.iter().position(|known| known["request"] == request && known["body"] == body);
                let index = index.unwrap_or_else(|| panic!("real Firecracker has never been sent {request} {body}"));
                sender.send(index).unwrap();
                write_response(&socket, &recorded[index]);
            }
        });
        receiver
    }

    #[tokio::test]
    async fn every_request_is_one_that_real_firecracker_has_accepted() {
        let recorded: Vec<Value> = include_str!("exchanges.jsonl").lines().map(|line| line.parse().unwrap()).collect();
        let all_in_order: Vec<_> = (0..recorded.len()).collect();
        let jail_root = tempfile::TempDir::new().unwrap();
        let received = replay(jail_root.path(), recorded);

        let api = Api::new(jail_root.path());
        let limits = Limits { memory_bytes: 512 << 20, cpus: 1.0, disk_bytes: 1 << 30 };
        api.boot(&Machine::new(&limits, 2)).await.unwrap();
        api.pause().await.unwrap();
        api.create_snapshot().await.unwrap();
        api.resume().await.unwrap();
        api.load_snapshot().await.unwrap();
        assert!(api.is_paused().await.unwrap());

        assert_eq!(received.try_iter().collect::<Vec<_>>(), all_in_order);
    }
}
