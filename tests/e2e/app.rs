//! Helpers for tests that bring their own program, which is deployed as the function `app`.

use hearth_harness::{Output, Reply, Sandbox, Server};

/// Deploys and calls the function `app`.
pub trait App {
    /// Deploys `files`, each a path and a text, with `settings` as their `hearth.toml`.
    fn deploy_files(&self, settings: &str, files: &[(&str, &str)]) -> Output;

    /// Sends a `GET` to a session of the function.
    fn call_session(&self, session: &str) -> Reply;

    /// Returns the sandbox of a session that exists.
    fn session_of_app(&self, session: &str) -> Sandbox;
}

impl App for Server {
    fn deploy_files(&self, settings: &str, files: &[(&str, &str)]) -> Output {
        self.deploy_folder(&self.folder("app", &[files, &[("hearth.toml", settings)]].concat()))
    }

    fn call_session(&self, session: &str) -> Reply {
        self.send("GET /fn/app", &[("Hearth-Session", session)], b"")
    }

    fn session_of_app(&self, session: &str) -> Sandbox {
        let listed = self.get(&format!("/v1/sandboxes?function=app&session={session}")).expect(200);
        Sandbox::of(&listed.json()["items"][0])
    }
}
