//! What a user does with a running server: calling it, deploying to it, and reading its metrics.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::Server;
use crate::{Output, Reply, Wire, eventually};

impl Server {
    /// Opens a connection to the front door.
    pub fn wire(&self) -> Wire {
        Wire::connect(&self.address)
    }

    /// Sends a request with the operator's key. `line` is the method and the target, such as `GET /fn/probe`.
    pub fn send(&self, line: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
        self.wire().exchange(line, &[headers, &[("X-API-Key", &self.key)]].concat(), body)
    }

    /// Sends a `GET` with the operator's key.
    pub fn get(&self, target: &str) -> Reply {
        self.send(&format!("GET {target}"), &[], b"")
    }

    /// Calls the API with a JSON body, or with no body if that is null. `line` is the method and the target
    /// beneath `/v1`, such as `POST /sandboxes`.
    pub fn api(&self, line: &str, body: Value) -> Reply {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        self.send(&line.replacen(" /", " /v1/", 1), &[], body.as_bytes())
    }

    /// Writes `files`, each a path and a text, into an empty folder named `name`. Returns the folder.
    pub fn folder(&self, name: &str, files: &[(&str, &str)]) -> PathBuf {
        let folder = self.root.path().join("functions").join(name);
        let _ = fs::remove_dir_all(&folder);
        for (path, content) in files {
            let file = folder.join(path);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, content).unwrap();
        }
        folder
    }

    /// Runs `hearth deploy`. The function is named after the folder, unless its settings name it.
    pub fn deploy_folder(&self, folder: &Path) -> Output {
        self.cli(&["deploy", folder.to_str().unwrap()])
    }

    /// Writes the recipe `NAME.toml`, and builds the template `name` from it.
    pub fn build(&self, name: &str, recipe: &str) -> Output {
        let file = format!("{name}.toml");
        fs::write(self.root.path().join(&file), recipe).unwrap();
        self.cli(&["template", "build", &file])
    }

    /// Returns the counts of a function's pool, such as `warm` and `busy`.
    pub fn pool(&self, function: &str) -> Value {
        self.get(&format!("/v1/functions/{function}")).expect(200).json()["pool"].take()
    }

    /// Waits until a function has exactly `count` sandboxes, all of them warm.
    pub fn await_warm(&self, function: &str, count: usize) {
        eventually(|| self.pool(function), |pool| pool["warm"] == count && pool["live"] == count);
    }

    /// Returns the page of metrics, in Prometheus's text format.
    pub fn metrics_text(&self) -> String {
        Wire::connect(&self.admin_address).exchange("GET /metrics", &[], b"").text()
    }

    /// Returns the sum of all series of a metric.
    pub fn metric(&self, name: &str) -> f64 {
        let text = self.metrics_text();
        let series = text.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}
