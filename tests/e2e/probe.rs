//! Helpers for the probe, which is the function that most tests deploy. Its code is `probe.py`.
//!
//! The probe evaluates Python that a test sends it, so a test can make a function do anything without a new program.

use hearth_harness::{Output, Reply, Sandbox, Server, Wire};
use serde_json::Value;

use crate::kept::Sessions;

/// The probe's source code.
pub const PROBE: &str = include_str!("probe.py");

/// A line of settings with which every request gets a sandbox that no other request has used.
pub const UNUSED: &str = "isolation = 'request'\n";

/// A statement for [`Probe::script`] that begins a chunked response.
pub const STREAM: &str = r"write(b'HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n')";

/// Deploys and calls the probe. On a [`Server`], these act on the function named `probe`.
pub trait Probe {
    /// Deploys a new version, with `settings` as its `hearth.toml`.
    fn deploy(&self, settings: &str) -> Output;

    /// Has the probe evaluate a Python expression, and returns the reply whatever its status.
    fn try_eval(&self, expression: &str) -> Reply;

    /// Sends the head of a request, which the probe handles by running the Python in `script`.
    ///
    /// The script reads the body with `read`, and writes the raw response with `write` or `self.answer`.
    /// The test continues on the returned connection.
    fn script(&self, method: &str, headers: &[(&str, &str)], script: &str) -> Wire;

    /// Returns the value of a Python expression.
    #[track_caller]
    fn eval(&self, expression: &str) -> Value {
        self.try_eval(expression).expect(200).json()
    }

    /// Returns what a shell line prints, on stdout or stderr.
    #[track_caller]
    fn shell(&self, line: &str) -> String {
        self.eval(&format!("sh({})", Value::from(line))).as_str().unwrap().into()
    }

    /// Starts a request that takes up one slot of a sandbox until the connection is dropped.
    fn occupy(&self) -> Wire {
        let mut wire = self.script("GET", &[], &format!("{STREAM}; time.sleep(600)"));
        wire.head().expect(200);
        wire
    }
}

impl Probe for Server {
    fn deploy(&self, settings: &str) -> Output {
        NamedProbe::new(self, "probe").deploy(settings)
    }

    fn try_eval(&self, expression: &str) -> Reply {
        NamedProbe::new(self, "probe").try_eval(expression)
    }

    fn script(&self, method: &str, headers: &[(&str, &str)], script: &str) -> Wire {
        NamedProbe::new(self, "probe").script(method, headers, script)
    }
}

/// The probe under a name of the test's choice, so that tests on a shared server can each have their own settings.
pub struct NamedProbe<'a> {
    server: &'a Server,
    name: &'a str,
}

impl<'a> NamedProbe<'a> {
    /// Refers to the function `name`, which need not exist yet.
    pub fn new(server: &'a Server, name: &'a str) -> Self {
        Self { server, name }
    }

    /// Deploys the probe as the function `name`.
    #[track_caller]
    pub fn deployed(server: &'a Server, name: &'a str, settings: &str) -> Self {
        let probe = Self::new(server, name);
        probe.deploy(settings).success();
        probe
    }

    /// Sends a plain `GET` to the function.
    pub fn call(&self) -> Reply {
        self.server.get(&format!("/fn/{}", self.name))
    }
}

impl Probe for NamedProbe<'_> {
    fn deploy(&self, settings: &str) -> Output {
        let common = self.server.probe_setting;
        let settings = if common.is_empty() { settings.into() } else { format!("{common}\n{settings}") };
        self.server.deploy_folder(&self.server.folder(self.name, &[("main.py", PROBE), ("hearth.toml", &settings)]))
    }

    fn try_eval(&self, expression: &str) -> Reply {
        self.server.send(&format!("POST /fn/{}/eval", self.name), &[], expression.as_bytes())
    }

    fn script(&self, method: &str, headers: &[(&str, &str)], script: &str) -> Wire {
        let headers = [headers, &[("X-API-Key", &self.server.key), ("X-Script", script)]].concat();
        let mut wire = self.server.wire();
        wire.send_head(&format!("{method} /fn/{}", self.name), &headers);
        wire
    }
}

impl Sessions for NamedProbe<'_> {
    fn try_in_session(&self, name: &str, expression: &str) -> Reply {
        self.server.send(&format!("POST /fn/{}/eval", self.name), &[("Hearth-Session", name)], expression.as_bytes())
    }

    fn session(&self, name: &str) -> Sandbox {
        let listed = self.server.get(&format!("/v1/sandboxes?function={}&session={name}", self.name)).expect(200);
        Sandbox::of(&listed.json()["items"][0])
    }
}
