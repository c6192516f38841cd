//! The sandbox API, as tests and benchmarks use it.

use std::fs;

use serde_json::{Value, json};

use crate::{Reply, S3Server, Server, eventually};

pub struct Sandbox(pub String);

impl Server {
    /// `line` is the method and the target beneath `/v1`.
    pub fn api(&self, line: &str, body: Value) -> Reply {
        self.send(
            &line.replacen(" /", " /v1/", 1),
            &[],
            if body.is_null() { String::new() } else { body.to_string() }.as_bytes(),
        )
    }

    #[track_caller]
    pub fn create(&self, settings: Value) -> Sandbox {
        Sandbox::of(&self.api("POST /sandboxes", settings).expect(201).json())
    }

    #[track_caller]
    pub fn show(&self, sandbox: &Sandbox) -> Value {
        self.api(&format!("GET /sandboxes/{}", sandbox.0), Value::Null).expect(200).json()
    }

    pub fn try_act(&self, sandbox: &Sandbox, action: &str, body: Value) -> Reply {
        self.api(&format!("POST /sandboxes/{}/{action}", sandbox.0), body)
    }

    #[track_caller]
    pub fn act(&self, sandbox: &Sandbox, action: &str) -> Value {
        self.try_act(sandbox, action, Value::Null).expect(200).json()
    }

    #[track_caller]
    pub fn fork(&self, sandbox: &Sandbox, options: Value) -> Vec<Sandbox> {
        self.try_act(sandbox, "fork", options).expect(201).json()["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(Sandbox::of)
            .collect()
    }

    #[track_caller]
    pub fn delete(&self, sandbox: &Sandbox) {
        self.api(&format!("DELETE /sandboxes/{}", sandbox.0), Value::Null).expect(204);
    }

    #[track_caller]
    pub fn exec(&self, sandbox: &Sandbox, options: Value) -> Value {
        self.try_act(sandbox, "exec", options).expect(200).json()
    }

    /// What a shell line prints. It must succeed.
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

    pub fn use_s3(&mut self) -> &mut Self {
        let s3 = S3Server::started();
        s3.variables().into_iter().for_each(|(name, value)| _ = self.set_variable(name, value));
        self.s3 = Some(s3);
        self
    }

    /// The folders in the store that hold something of an object of this kind.
    pub fn stored(&self, kind: &str) -> Vec<std::path::PathBuf> {
        let objects =
            fs::read_dir(self.s3.as_ref().map_or(self.data.join("store"), S3Server::objects_folder)).unwrap().flatten();
        objects
            .filter(|object| object.file_name().to_str().unwrap().starts_with(&format!("{kind}-")))
            .map(|object| object.path())
            .collect()
    }

    /// Runs statements on its SQLite database.
    pub fn sql(&self, statements: &str) {
        let script = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])";
        let mut python = std::process::Command::new("python3");
        crate::Output::of(python.args(["-c", script]).arg(self.data.join("hearth.db")).arg(statements)).success();
    }

    /// `action` is `fail`, `crash` or `wait`. Returns the point's file.
    pub fn arm(&self, point: &str, action: &str) -> std::path::PathBuf {
        let file = self.root.path().join(point);
        fs::write(&file, action).unwrap();
        file
    }
}

impl Sandbox {
    pub fn of(shown: &Value) -> Self {
        Self(shown["id"].as_str().unwrap().into())
    }
}
