//! What a base snapshot and cached dependencies save a function that imports pandas.

use std::fs;

use hearth_harness::{Sandbox, Server};
use serde_json::json;

use crate::{median, seconds};

const ROUNDS: usize = 5;

pub fn run() -> bool {
    let mut server = Server::new(env!("CARGO_BIN_EXE_hearth"));
    server.start().cli(&["new", "python", "frames"]).success();
    let folder = server.root.path().join("frames");
    let [code, settings] = ["main.py", "hearth.toml"].map(|name| fs::read_to_string(folder.join(name)).unwrap());
    fs::write(folder.join("hearth.toml"), format!("{settings}isolation = 'request'\npool.warm = 0")).unwrap();
    fs::write(folder.join("requirements.txt"), "pandas").unwrap();
    let deploy = |round: usize| {
        fs::write(folder.join("main.py"), format!("import pandas  # {round}\n{code}")).unwrap();
        seconds(|| drop(server.deploy_folder(&folder).success()))
    };
    println!("the first deploy took {:.1} s", deploy(0));

    let mut times = [Vec::new(), Vec::new(), Vec::new()];
    for round in 1..=ROUNDS {
        times[0].push(deploy(round));
        times[1].push(seconds(|| assert_eq!(server.get("/fn/frames").expect(200).header("hearth-start"), "restore")));
        // A session that starts afresh on its files, of which it has none, is a boot that can be asked for.
        let call = || server.send("GET /fn/frames", &[("Hearth-Session", "booted")], b"").expect(200);
        let session = Sandbox(call().header("hearth-sandbox").into());
        server.act(&session, "suspend");
        times[2].push(seconds(|| {
            assert_eq!(server.try_act(&session, "resume", json!({"kind": "disk"})).expect(200).json()["start"], "boot");
            call();
        }));
        server.delete(&session);
    }
    let [redeploy, restore, boot] = times.map(median);
    println!(
        "an answer from a boot {boot:.2} s, from the base snapshot {restore:.2} s: {:.1} times (at least 5)",
        boot / restore
    );
    println!("a redeploy of changed code {redeploy:.2} s: the boot and {:.2} s (at most 2)", redeploy - boot);
    boot >= 5.0 * restore && redeploy <= boot + 2.0
}
