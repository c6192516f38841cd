//! For tests that bring their own program, which is deployed as the function `app`.

use hearth_harness::{Output, Reply, Sandbox, Server};

pub trait App {
    fn deploy_files(&self, settings: &str, files: &[(&str, &str)]) -> Output;
    fn call_session(&self, session: &str) -> Reply;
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
        Sandbox::of(&self.get(&format!("/v1/sandboxes?function=app&session={session}")).expect(200).json()["items"][0])
    }
}
