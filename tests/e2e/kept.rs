//! Helpers for the tests of sessions and kept sandboxes.

use std::path::Path;

use hearth_harness::{Reply, Sandbox, Server, Wire, eventually};
use rustix::process::Signal;
use serde_json::Value;

use crate::probe::NamedProbe;

/// The fail points that a snapshot passes as it is captured and stored, in order, up to its commit.
pub const SAVING: [&str; 5] =
    ["capture-halted", "capture-files-saved", "capture-done", "store-reserved", "store-written"];

/// The warnings that the death and the recovery of a sandbox cause.
pub const RECOVERY_WARNINGS: &[&str] =
    &["Its next use goes back to", "the sandbox has started", "the sandbox has gone back", "was lost"];

/// Kills a sandbox's kernel process behind the server's back, and does not wait for the server to notice.
pub fn kill_now(server: &Server, sandbox: &Sandbox) {
    for sentry in server.sentries() {
        if sentry.arguments.contains(&sandbox.0) {
            sentry.signal(Signal::KILL);
        }
    }
}

/// Kills a sandbox's kernel process, and waits until the server has noticed.
pub fn kill(server: &Server, sandbox: &Sandbox) {
    kill_now(server, sandbox);
    server.await_state(sandbox, "failed");
}

/// Calls the sessions of the probe.
pub trait Sessions {
    /// Has the session `name` evaluate a Python expression, and returns the reply whatever its status.
    fn try_in_session(&self, name: &str, expression: &str) -> Reply;

    /// Returns the sandbox of a session that exists.
    fn session(&self, name: &str) -> Sandbox;

    /// Returns the value of a Python expression in the session `name`. The first call creates the session.
    #[track_caller]
    fn in_session(&self, name: &str, expression: &str) -> Value {
        self.try_in_session(name, expression).expect(200).json()
    }
}

impl Sessions for Server {
    fn try_in_session(&self, name: &str, expression: &str) -> Reply {
        NamedProbe::new(self, "probe").try_in_session(name, expression)
    }

    fn session(&self, name: &str) -> Sandbox {
        NamedProbe::new(self, "probe").session(name)
    }
}

/// Waits until the server has reached a fail point that was armed with `wait`, or the point's file has been removed.
pub fn await_arrival(point: &Path) {
    eventually(|| std::fs::read_to_string(point).unwrap_or("waiting".into()), |state| state == "waiting");
}

/// A running command whose output arrives as lines of JSON. Dropping it hangs up.
pub struct Streamed {
    wire: Wire,
    pub pid: Value,
}

/// Starts a command in a sandbox, and asks for its output as a stream.
pub fn stream(server: &Server, sandbox: &Sandbox, options: Value) -> Streamed {
    let body = options.to_string();
    let length = body.len().to_string();
    let headers = [("X-API-Key", &*server.key), ("Accept", "application/x-ndjson"), ("Content-Length", &length)];
    let mut wire = server.wire();
    wire.send_head(&format!("POST /v1/sandboxes/{}/exec", sandbox.0), &headers).write(body.as_bytes());
    wire.head().expect(200);

    let mut streamed = Streamed { wire, pid: Value::Null };
    streamed.pid = streamed.line()["pid"].take();
    streamed
}

impl Streamed {
    /// Reads the next line of the stream.
    pub fn line(&mut self) -> Value {
        serde_json::from_slice(&self.wire.chunk().unwrap()).unwrap()
    }

    /// Reads to the end. Returns the rest of stdout, the rest of stderr, and the line that says how the command ended.
    pub fn rest(&mut self) -> (String, String, Value) {
        let mut stdout = String::new();
        let mut stderr = String::new();
        loop {
            let line = self.line();
            if !line["stdout"].is_string() && !line["stderr"].is_string() {
                return (stdout, stderr, line);
            }
            stdout += line["stdout"].as_str().unwrap_or_default();
            stderr += line["stderr"].as_str().unwrap_or_default();
        }
    }
}
