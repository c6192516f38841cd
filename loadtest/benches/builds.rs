//! Measures the time that a base snapshot and cached dependencies save, for a function that imports pandas.

use std::fs;

use hearth_harness::{Sandbox, Server};
use serde_json::json;

use crate::measure::{median, time_seconds};
use crate::setup::started_server;

const ROUNDS: usize = 5;

pub fn run() -> bool {
    let server = started_server();
    server.cli(&["new", "python", "frames"]).success();
    let folder = server.root.path().join("frames");
    let code = fs::read_to_string(folder.join("main.py")).unwrap();
    let settings = fs::read_to_string(folder.join("hearth.toml")).unwrap();
    fs::write(folder.join("hearth.toml"), format!("{settings}isolation = 'request'\npool.warm = 0")).unwrap();
    fs::write(folder.join("requirements.txt"), "pandas").unwrap();

    // The round's number changes the code, but not its dependencies.
    let time_deploy = |round: usize| {
        fs::write(folder.join("main.py"), format!("import pandas  # {round}\n{code}")).unwrap();
        time_seconds(|| {
            server.deploy_folder(&folder).success();
        })
    };
    println!("the first deploy took {:.1} s", time_deploy(0));

    let mut redeploys = Vec::new();
    let mut restores = Vec::new();
    let mut boots = Vec::new();
    for round in 1..=ROUNDS {
        redeploys.push(time_deploy(round));
        restores.push(time_restore(&server));
        boots.push(time_boot(&server));
    }

    let redeploy = median(redeploys);
    let restore = median(restores);
    let boot = median(boots);
    println!(
        "an answer from a boot {boot:.2} s, from the base snapshot {restore:.2} s: {:.1} times (at least 5)",
        boot / restore
    );
    println!("a redeploy of changed code {redeploy:.2} s: the boot and {:.2} s (at most 2)", redeploy - boot);
    boot >= 5.0 * restore && redeploy <= boot + 2.0
}

/// Returns the seconds to an answer from a sandbox that is restored from the base snapshot.
fn time_restore(server: &Server) -> f64 {
    time_seconds(|| assert_eq!(server.get("/fn/frames").expect(200).header("hearth-start"), "restore"))
}

/// Returns the seconds to an answer from a sandbox that boots. To force a boot, this resumes a session from its disk
/// alone, on which the session has written no files.
fn time_boot(server: &Server) -> f64 {
    let call = || server.send("GET /fn/frames", &[("Hearth-Session", "booted")], b"").expect(200);
    let session = Sandbox(call().header("hearth-sandbox").into());
    server.act(&session, "suspend");

    let seconds = time_seconds(|| {
        assert_eq!(server.try_act(&session, "resume", json!({"kind": "disk"})).expect(200).json()["start"], "boot");
        call();
    });
    server.delete(&session);
    seconds
}
