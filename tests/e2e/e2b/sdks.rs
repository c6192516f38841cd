//! E2B's own SDKs, set up by `hearth env e2b`. The checks themselves are in `sdk.py` and `sdk.mjs`.

use std::fs;

use hearth_harness::Internet;
use serde_json::json;

use super::{sdk_command, use_small_default};
use crate::outside::{SECRET, connected};
use crate::*;

/// Runs some checks of `sdk.py`, which prints the name of each check that passes. `flavour` is `sync` or `async`.
fn run_python(server: &Server, flavour: &str, checks: &[&str], trusted_certificates: &str) -> Output {
    use_small_default(server);
    fs::write(server.root.path().join("sdk.py"), include_str!("sdk.py")).unwrap();
    let mut python = sdk_command(server, &format!("{}/bin/python", test_tools()));
    Output::of(python.env("SSL_CERT_FILE", trusted_certificates).args(["sdk.py", flavour]).args(checks))
}

/// One run of `sdk.py` with all of its usual checks. They run in one process, because each needs the server to itself.
struct PythonRun {
    output: Output,
    internet: Internet,
    /// The state afterwards of a sandbox that was created through Hearth's own API.
    bystander_state: Value,
    /// The content of the files at the top of the data dir, which include the database.
    stored: String,
}

impl PythonRun {
    fn new(flavour: &str) -> Self {
        let (server, internet) = connected(&["api", "other"]);
        let bystander = server.create_temporary(json!({}));

        let checks = ["refusals", "lifecycle", "timeouts", "commands", "files", "ports", "network"];
        let output = run_python(&server, flavour, &checks, "/etc/ssl/certs/ca-certificates.crt");

        let mut stored = Vec::new();
        for entry in fs::read_dir(&server.data).unwrap().flatten() {
            stored.extend(fs::read(entry.path()).unwrap_or_default());
        }
        let stored = String::from_utf8_lossy(&stored).into();
        Self { output, internet, bystander_state: server.show(&bystander)["state"].take(), stored }
    }

    #[track_caller]
    fn assert_passed(&self, check: &str) {
        assert!(self.output.stdout.lines().any(|line| line == check), "{}", self.output.stderr);
    }
}

/// Makes two tests of each function, which is given a [`PythonRun`]: one for each flavour of the SDK.
macro_rules! for_both_flavours {
    ($($test:ident),+ $(,)?) => {
        for_both_flavours!(mod python, "sync", $($test),+);
        for_both_flavours!(mod async_python, "async", $($test),+);
    };
    (mod $module:ident, $flavour:literal, $($test:ident),+) => {
        mod $module {
            use hearth_harness::Shared;

            static RUN: Shared<super::PythonRun> = Shared::new(|| super::PythonRun::new($flavour));

            $(#[test]
            fn $test() {
                super::$test(&RUN.get());
            })+
        }
    };
}

for_both_flavours!(
    an_unsupported_option_is_refused_by_name,
    the_lifecycle_of_a_sandbox_works,
    a_timeout_ends_a_sandbox_as_its_lifecycle_says,
    commands_work,
    files_work,
    ports_work,
    network_rules_work,
    the_sdk_exits_cleanly,
    the_sdk_leaves_other_sandboxes_alone,
    a_rule_adds_its_headers,
    a_rule_can_name_a_stored_secret,
    a_secret_that_is_given_inline_is_not_stored_as_text,
);

fn an_unsupported_option_is_refused_by_name(run: &PythonRun) {
    run.assert_passed("refusals");
}

fn the_lifecycle_of_a_sandbox_works(run: &PythonRun) {
    run.assert_passed("lifecycle");
}

fn a_timeout_ends_a_sandbox_as_its_lifecycle_says(run: &PythonRun) {
    run.assert_passed("timeouts");
}

fn commands_work(run: &PythonRun) {
    run.assert_passed("commands");
}

fn files_work(run: &PythonRun) {
    run.assert_passed("files");
}

fn ports_work(run: &PythonRun) {
    run.assert_passed("ports");
}

fn network_rules_work(run: &PythonRun) {
    run.assert_passed("network");
}

fn the_sdk_exits_cleanly(run: &PythonRun) {
    assert_eq!(run.output.code, 0, "{}", run.output.stderr);
}

/// Code that kills every sandbox that it can list must not find those of Hearth's own API.
fn the_sdk_leaves_other_sandboxes_alone(run: &PythonRun) {
    assert_eq!(run.bystander_state, "running");
}

fn a_rule_adds_its_headers(run: &PythonRun) {
    assert_eq!(run.internet["api"].saw("Bearer sk-given-inline"), ["GET /sdk"; 2]);
    assert_eq!(run.internet["api"].last().headers["x-from"], "upstream");
}

fn a_rule_can_name_a_stored_secret(run: &PythonRun) {
    assert_eq!(run.internet["other"].saw(&format!("a {SECRET}")), ["GET /sdk"]);
}

fn a_secret_that_is_given_inline_is_not_stored_as_text(run: &PythonRun) {
    // The secret's name is there, which shows that these are the right files.
    assert!(run.stored.contains("e2b:api.mock.test:authorization"));
    assert!(!run.stored.contains("sk-given-inline"));
}

#[test]
fn the_javascript_sdk_works() {
    let (server, _internet) = connected(&["api", "other"]);
    use_small_default(&server);
    let script = server.folder("sdk", &[("sdk.mjs", include_str!("sdk.mjs"))]).join("sdk.mjs");
    assert_eq!(Output::of(sdk_command(&server, "node").arg(script)).success(), "done\n");
}

#[test]
fn an_sdk_that_has_only_a_domain_finds_its_sandbox_by_host() {
    let server = crate::tls::with_tls();
    assert_eq!(run_python(&server, "sync", &["by_host"], "site.crt").success(), "by_host\n");
}
