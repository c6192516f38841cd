//! The command line enforces the limits on a function's settings. `runner/model/tests` checks each of those limits.

use crate::*;

#[test]
fn a_dry_run_refuses_a_setting_beyond_its_limit() {
    let server = unstarted();
    let dry_run = |settings| {
        let folder = server.folder("edge", &[("main.py", ""), ("hearth.toml", settings)]);
        server.cli(&["deploy", "--dry-run", folder.to_str().unwrap()])
    };

    dry_run("concurrency = 1000").success();
    dry_run("concurrency = 1001").failure(1, "hearth.toml");
}
