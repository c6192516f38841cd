//! Compatibility with E2B: its own SDKs, and the parts of its API that they do not show.

mod api;
mod sdks;

use serde_json::json;

use crate::*;

/// Calls E2B's API, which takes a key of Hearth's with another prefix.
fn call(server: &Server, line: &str, key: &str, body: Value) -> Reply {
    server.wire().exchange(line, &[("X-API-Key", &key.replace("hth_", "e2b_"))], body.to_string().as_bytes())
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
