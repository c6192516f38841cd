//! Ordinary projects, with no `hearth.toml`. Their packages really come from this machine's indexes.

mod compiled;
mod node;
mod python;
mod release;

use std::fs;

use hearth_harness::{Shared, eventually};
use serde_json::json;

use crate::*;

/// A function with code of a test's own, on a shared server. Dropping it removes the function and its sessions.
pub struct Project<'a> {
    server: &'a Server,
    name: &'a str,
}

impl<'a> Project<'a> {
    /// Refers to the function `name`, which need not exist yet.
    pub fn new(server: &'a Server, name: &'a str) -> Self {
        Self { server, name }
    }

    /// Deploys `files`, with `settings` as their `hearth.toml`. No sandbox is kept warm.
    pub fn deploy(&self, settings: &str, files: &[(&str, &str)]) -> Output {
        let settings = format!("pool.warm = 0\n{settings}");
        self.server.deploy_folder(&self.server.folder(self.name, &[files, &[("hearth.toml", &settings)]].concat()))
    }

    pub fn get(&self, path: &str) -> Reply {
        self.server.get(&format!("/fn/{}{path}", self.name))
    }

    /// Evaluates Python in the function, which must be the probe.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        NamedProbe::new(self.server, self.name).eval(expression)
    }

    pub fn call_session(&self, session: &str) -> Reply {
        self.server.send(&format!("GET /fn/{}", self.name), &[("Hearth-Session", session)], b"")
    }

    pub fn session(&self, session: &str) -> Sandbox {
        NamedProbe::new(self.server, self.name).session(session)
    }

    /// Returns when the function's base snapshot was `taken`, and the `reason`.
    pub fn snapshot(&self) -> Value {
        self.server.get(&format!("/v1/functions/{}", self.name)).expect(200).json()["snapshot"].take()
    }

    /// Asserts that the function's sandboxes are copies of its running program.
    #[track_caller]
    pub fn assert_after_start(&self) {
        let snapshot = self.snapshot();
        assert_eq!(snapshot["taken"], "after_start", "{snapshot}");
    }
}

impl Drop for Project<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // The status is not checked, because the deploy may have been refused.
            self.server.api(&format!("DELETE /functions/{}?force=true", self.name), Value::Null);
        }
    }
}

static SERVER: Shared<Server> = Shared::new(started);

const FLASK: &str = "from flask import Flask
app = Flask(__name__)
@app.get('/')
def index(): return 'WORD'
app.run() if __name__ == '__main__' else 0";

/// What was seen as a Flask project was deployed, then changed, and then given a requirement that does not exist.
struct FlaskDeploys {
    first: Output,
    first_answer: String,
    snapshot: Value,
    with_changed_code: Output,
    with_bad_requirement: Output,
    last_answer: String,
}

static FLASK_DEPLOYS: Shared<FlaskDeploys> = Shared::new(|| {
    let server = SERVER.get();
    let project = Project::new(&server, "site");
    let folder = server.folder("site", &[("app.py", FLASK), (".venv/pyvenv.cfg", "")]);
    // PowerShell's `pip freeze >` writes UTF-16.
    let requirements = "\u{feff}# pinned\r\nFlask==3.0.3\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    fs::write(folder.join("requirements.txt"), Vec::from_iter(requirements)).unwrap();
    let first = server.deploy_folder(&folder);
    assert_eq!(first.code, 0, "{first:?}");
    let first_answer = project.get("").expect(200).text();
    let snapshot = project.snapshot();

    fs::write(folder.join("app.py"), FLASK.replace("WORD", "changed")).unwrap();
    let with_changed_code = server.deploy_folder(&folder);

    fs::write(folder.join("requirements.txt"), "flask==0.0.404").unwrap();
    let with_bad_requirement = server.deploy_folder(&folder);
    let last_answer = project.get("").expect(200).text();
    FlaskDeploys { first, first_answer, snapshot, with_changed_code, with_bad_requirement, last_answer }
});

#[test]
fn flask_deploys_as_it_is() {
    let deploys = FLASK_DEPLOYS.get();
    assert_contains(&deploys.first.stderr, "+ flask==3.0.3");
    assert_eq!(deploys.first_answer, "WORD");
    assert_eq!(deploys.snapshot["taken"], "after_start", "{}", deploys.snapshot);
}

#[test]
fn a_virtual_environment_is_not_uploaded() {
    assert_contains(&FLASK_DEPLOYS.get().first.stderr, "along): .venv");
}

#[test]
fn a_change_of_code_installs_nothing() {
    assert_contains(&FLASK_DEPLOYS.get().with_changed_code.stderr, "==> cached");
}

#[test]
fn a_failed_install_leaves_the_last_version_serving() {
    let deploys = FLASK_DEPLOYS.get();
    deploys.with_bad_requirement.failure(1, "requirements.txt` failed");
    assert_eq!(deploys.last_answer, "changed");
}

#[test]
fn fastapi_deploys_as_it_is() {
    let server = SERVER.get();
    let project = Project::new(&server, "maths");
    let main = "from fastapi import FastAPI\napi = FastAPI()\n\
                @api.get('/twice/{number}')\ndef twice(number: int): return 2 * number";
    let pyproject = "[project]\nname = 'a'\ndependencies = ['fastapi']";
    let files = [("app/__init__.py", ""), ("app/main.py", main), ("pyproject.toml", pyproject)];

    server.deploy_folder(&server.folder("maths", &files)).success();
    assert_eq!(project.get("/twice/21").expect(200).json(), 42);
    project.assert_after_start();
}

/// The settings of a function that answers with the lock file for its `package.json`.
const MAKE_LOCK_FILE: &str = "protocol = 'stdio'
build = ['npm install --package-lock-only', 'cat package-lock.json > /srv/lock']
command = 'cat /srv/lock'";

#[test]
fn express_deploys_as_it_is() {
    let server = SERVER.get();
    let project = Project::new(&server, "web");
    let package = json!({"scripts": {"start": "node server.js"}, "dependencies": {"express": "^4.21.0"}}).to_string();
    let main = "require('express')().get('/', (_, response) => response.json(process.env.NODE_ENV)).listen(3000)";
    let files = [("server.js", main), ("package.json", &package), ("node_modules/express/index.js", "")];
    project.deploy(MAKE_LOCK_FILE, &files).success();
    let folder = server.folder("web", &files);
    fs::write(folder.join("package-lock.json"), project.get("").expect(200).body).unwrap();

    let deployed = server.deploy_folder(&folder);
    assert_contains(&deployed.stderr, "npm ci");
    assert_contains(&deployed.stderr, "listens on 3000");
    assert_eq!(project.get("").expect(200).json(), "production");
    project.assert_after_start();
}

#[test]
fn the_node_starter_deploys_as_it_is() {
    let server = SERVER.get();
    let project = Project::new(&server, "starter");
    server.cli(&["new", "node", "starter"]).success();
    server.cli(&["deploy", "starter"]).success();
    project.assert_after_start();

    let ask = |session| server.send("GET /fn/starter?name=x", &[("Hearth-Session", session)], b"").expect(200).json();
    let first = ask("a");
    assert_eq!(first["message"], "Hello, x!");
    assert_ne!(ask("b"), first, "each answer should hold a random number");
}

fn echoing(word: &str) -> String {
    format!("protocol = 'stdio'\ncommand = 'echo {word}'")
}

#[test]
fn up_serves_the_last_good_save() {
    let mut server = unstarted();
    let settings = server.folder("live", &[("hearth.toml", &echoing("one"))]).join("hearth.toml");
    server.start_with(&["up", "--watch", "functions/live"]);
    let answer_after_deploys = |count: usize| {
        eventually(|| server.log(), |log| log.matches("watching for changes").count() >= count);
        server.get("/fn/live").expect(200).text()
    };

    assert_eq!(answer_after_deploys(1), "one\n");
    fs::write(&settings, "wrong").unwrap();
    assert_eq!(answer_after_deploys(2), "one\n");
    fs::write(&settings, echoing("two")).unwrap();
    assert_eq!(answer_after_deploys(3), "two\n");
}
