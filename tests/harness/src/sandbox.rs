//! The sandbox API, as tests and benchmarks use it.

use std::ops::Deref;

use serde_json::{Value, json};

use crate::{Reply, Server, eventually};

/// The id of a kept sandbox.
pub struct Sandbox(pub String);

impl Sandbox {
    /// Takes the id from the API's description of a sandbox.
    pub fn of(shown: &Value) -> Self {
        Self(shown["id"].as_str().unwrap().into())
    }
}

/// A sandbox that is deleted when it is dropped.
///
/// Use it on a shared server, which would otherwise keep the sandbox running, and spend time suspending it at the end.
pub struct TemporarySandbox<'a> {
    server: &'a Server,
    sandbox: Sandbox,
}

impl Deref for TemporarySandbox<'_> {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Drop for TemporarySandbox<'_> {
    fn drop(&mut self) {
        // After a failure the server may be unreachable, and a second panic would abort all tests.
        if !std::thread::panicking() {
            // The status is not checked, because the test may have deleted the sandbox itself.
            self.server.api(&format!("DELETE /sandboxes/{}", self.sandbox.0), Value::Null);
        }
    }
}

impl Server {
    /// Creates a sandbox that is deleted when it is dropped.
    #[track_caller]
    pub fn create_temporary(&self, settings: Value) -> TemporarySandbox<'_> {
        TemporarySandbox { server: self, sandbox: self.create(settings) }
    }

    /// Forks a sandbox once. The child is deleted when it is dropped.
    #[track_caller]
    pub fn fork_temporary(&self, parent: &Sandbox, options: Value) -> TemporarySandbox<'_> {
        TemporarySandbox { server: self, sandbox: self.fork(parent, options).remove(0) }
    }

    /// Creates a sandbox.
    #[track_caller]
    pub fn create(&self, settings: Value) -> Sandbox {
        Sandbox::of(&self.api("POST /sandboxes", settings).expect(201).json())
    }

    /// Returns the API's description of a sandbox.
    #[track_caller]
    pub fn show(&self, sandbox: &Sandbox) -> Value {
        self.api(&format!("GET /sandboxes/{}", sandbox.0), Value::Null).expect(200).json()
    }

    /// Posts to one of a sandbox's actions, such as `suspend` or `exec`, and returns the reply whatever its status.
    pub fn try_act(&self, sandbox: &Sandbox, action: &str, body: Value) -> Reply {
        self.api(&format!("POST /sandboxes/{}/{action}", sandbox.0), body)
    }

    /// Posts to an action that takes no options and must succeed. Returns the sandbox's new description.
    #[track_caller]
    pub fn act(&self, sandbox: &Sandbox, action: &str) -> Value {
        self.try_act(sandbox, action, Value::Null).expect(200).json()
    }

    /// Forks a sandbox, and returns its children.
    #[track_caller]
    pub fn fork(&self, sandbox: &Sandbox, options: Value) -> Vec<Sandbox> {
        let children = self.try_act(sandbox, "fork", options).expect(201).json();
        children["items"].as_array().unwrap().iter().map(Sandbox::of).collect()
    }

    #[track_caller]
    pub fn delete(&self, sandbox: &Sandbox) {
        self.api(&format!("DELETE /sandboxes/{}", sandbox.0), Value::Null).expect(204);
    }

    /// Runs a command, and returns its exit code and output as the API gives them.
    #[track_caller]
    pub fn exec(&self, sandbox: &Sandbox, options: Value) -> Value {
        self.try_act(sandbox, "exec", options).expect(200).json()
    }

    /// Runs a shell line that must succeed, and returns its stdout.
    #[track_caller]
    pub fn run(&self, sandbox: &Sandbox, line: &str) -> String {
        let done = self.exec(sandbox, json!({"command": line}));
        assert_eq!(done["exit_code"], 0, "{done}");
        done["stdout"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn await_state(&self, sandbox: &Sandbox, state: &str) {
        eventually(|| self.show(sandbox), |shown| shown["state"] == state);
    }
}
