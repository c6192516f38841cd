//! What the tests of sessions and sandboxes share.

use std::path::Path;

use hearth_harness::{Reply, Sandbox, Server, Wire, eventually};
use serde_json::Value;

/// The fail points of a capture and of its storing, up to the commit.
pub const SAVING: [&str; 5] =
    ["capture-halted", "capture-files-saved", "capture-done", "store-reserved", "store-written"];

/// Makes two tests of each function, which is given a server that has not started.
macro_rules! on_both_stores {
    ($($test:ident),+) => {
        mod in_a_folder {
            $(#[test]
            fn $test() {
                super::$test(crate::unstarted());
            })+
        }

        mod in_s3 {
            $(#[test]
            fn $test() {
                let mut server = crate::unstarted();
                server.use_s3();
                super::$test(server);
            })+
        }
    };
}

/// Sessions of the probe.
pub trait Sessions {
    fn try_in_session(&self, name: &str, expression: &str) -> Reply;
    fn session(&self, name: &str) -> Sandbox;

    #[track_caller]
    fn in_session(&self, name: &str, expression: &str) -> Value {
        self.try_in_session(name, expression).expect(200).json()
    }
}

impl Sessions for Server {
    fn try_in_session(&self, name: &str, expression: &str) -> Reply {
        self.send("POST /fn/probe/eval", &[("Hearth-Session", name)], expression.as_bytes())
    }

    fn session(&self, name: &str) -> Sandbox {
        Sandbox::of(&self.get(&format!("/v1/sandboxes?function=probe&session={name}")).expect(200).json()["items"][0])
    }
}

/// Until the server waits at a fail point, or has been let past it.
pub fn await_arrival(point: &Path) {
    eventually(|| std::fs::read_to_string(point).unwrap_or("waiting".into()), |state| state == "waiting");
}

pub struct Streamed {
    wire: Wire,
    pub pid: Value,
}

pub fn stream(server: &Server, sandbox: &Sandbox, options: Value) -> Streamed {
    let mut wire = server.wire();
    let body = options.to_string();
    let headers =
        [("X-API-Key", &*server.key), ("Accept", "application/x-ndjson"), ("Content-Length", &body.len().to_string())];
    wire.send_head(&format!("POST /v1/sandboxes/{}/exec", sandbox.0), &headers)
        .write(body.as_bytes())
        .head()
        .expect(200);
    let mut streamed = Streamed { wire, pid: Value::Null };
    streamed.pid = streamed.line()["pid"].take();
    streamed
}

impl Streamed {
    pub fn line(&mut self) -> Value {
        serde_json::from_slice(&self.wire.chunk().unwrap()).unwrap()
    }

    /// stdout, stderr and the last line.
    pub fn rest(&mut self) -> (String, String, Value) {
        let mut stdout = String::new();
        let mut stderr = String::new();
        loop {
            let line = self.line();
            match (line["stdout"].as_str(), line["stderr"].as_str()) {
                (None, None) => return (stdout, stderr, line),
                (out, err) => (stdout += out.unwrap_or_default(), stderr += err.unwrap_or_default()),
            };
        }
    }
}
