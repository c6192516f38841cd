//! Compatibility with E2B: its own SDKs, and the parts of its API that they do not show.

mod api;
mod sdks;
pub mod templates;

use std::process::Command;

use serde_json::json;

use crate::*;

/// Calls E2B's API, which takes a key of Hearth's with another prefix.
pub fn call(server: &Server, line: &str, key: &str, body: Value) -> Reply {
    server.wire().exchange(line, &[("X-API-Key", &key.replace("hth_", "e2b_"))], body.to_string().as_bytes())
}

/// Returns a command whose environment points E2B's SDKs at `server`.
pub fn sdk_command(server: &Server, program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", std::env::var("PATH").unwrap()).env("TEST_TOOLS", test_tools());
    command.current_dir(&server.root);

    let exports = server.cli(&["env", "e2b"]).success();
    // Without either of these, an SDK would call the hosted service.
    assert!(exports.contains("export E2B_SANDBOX_URL=") || exports.contains("export E2B_DOMAIN="), "{exports}");
    for line in exports.lines().filter(|line| line.starts_with("export ")) {
        let assignment = shlex::split(line).unwrap().remove(1);
        let (name, value) = assignment.split_once('=').unwrap();
        command.env(name, value);
    }
    command
}

/// Makes `base` the default template of E2B's API, unless that has been replaced already. The built-in one is large.
pub fn use_small_default(server: &Server) {
    let templates = server.cli(&["template", "list"]).success();
    if templates.lines().any(|line| line.starts_with("agent-base") && line.contains("not built")) {
        server.cli(&["template", "tag", "base", "agent-base"]).success();
    }
}

/// A sandbox that was created through E2B's API.
pub struct E2bSandbox {
    pub id: Sandbox,
    /// The token that admits requests to the sandbox's files and commands.
    token: String,
}

impl E2bSandbox {
    /// Creates a sandbox through the first version of the route, as SDKs before 2.51 do.
    pub fn create(server: &Server) -> Self {
        use_small_default(server);
        let settings = json!({"templateID": "base", "secure": true});
        let created = call(server, "POST /sandboxes", &server.key, settings).expect(201).json();
        Self {
            id: Sandbox(created["sandboxID"].as_str().unwrap().into()),
            token: created["envdAccessToken"].as_str().unwrap().into(),
        }
    }

    /// Sends a request to the sandbox itself, with its token.
    pub fn send(&self, server: &Server, line: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
        let headers = [headers, &[("E2b-Sandbox-Id", &self.id.0), ("X-Access-Token", &self.token)]].concat();
        server.wire().exchange(line, &headers, body)
    }
}
