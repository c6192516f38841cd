//! Compares how long installs take with an earlier release, which used pip, and Debian's Node.

use std::cell::Cell;

use hearth_harness::Server;

use crate::measure::Target::{AtLeast, AtMost};
use crate::measure::{Figure, check_ratio, medians_in_turns, time_seconds};
use crate::setup::{HELLO, earlier_server, started_server, unstarted_earlier_server, unstarted_server};

const ROUNDS: usize = 3;

pub fn run() -> bool {
    // The first server to start sets the machine up, so that must be this build's.
    let server = started_server();
    let Some(earlier) = earlier_server() else { return true };
    check_python_packages(&server, &earlier) & check_first_node_deploy()
}

/// Times deploys that have to install a project's packages, on servers that have done so before.
fn check_python_packages(server: &Server, earlier: &Server) -> bool {
    let deploys = Cell::new(0);
    let time_deploy = |server: &Server| {
        // A new comment makes the deploy install again.
        let requirements = format!("fastapi\nsqlalchemy\npandas\n# {}", deploys.replace(deploys.get() + 1));
        let settings = "protocol = 'stdio'\ncommand = 'true'\npool.warm = 0";
        let folder = server.folder("frames", &[("requirements.txt", &requirements), ("hearth.toml", settings)]);
        time_seconds(|| drop(server.deploy_folder(&folder).success()))
    };
    time_deploy(server);
    time_deploy(earlier);
    let (now, before) = medians_in_turns(ROUNDS, server, earlier, time_deploy);
    let title = "installing FastAPI, SQLAlchemy and pandas";
    check_ratio(title, "s", Figure("the earlier release", before), Figure("this build", now), AtLeast(2.0))
}

fn check_first_node_deploy() -> bool {
    let Some(earlier) = unstarted_earlier_server() else { return true };
    let now = Figure("this build", time_first_node_deploy(unstarted_server()));
    let before = Figure("the earlier release", time_first_node_deploy(earlier));
    check_ratio("the first deploy of a Node function", "s", now, before, AtMost(0.5))
}

/// Times a deploy on a server whose machine has only the template `base`.
fn time_first_node_deploy(mut server: Server) -> f64 {
    // Each release builds its own `base`.
    server.use_own_cache();
    server.cli(&["setup", "--minimal"]).success();
    server.start();
    let folder = server.folder("hello", &[("index.js", HELLO)]);
    time_seconds(|| drop(server.deploy_folder(&folder).success()))
}
