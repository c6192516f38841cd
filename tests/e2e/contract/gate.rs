//! What a sandbox has answered for survives its death, although its memory was never saved.

use hearth_harness::Shared;
use serde_json::json;

use crate::kept::{RECOVERY_WARNINGS, kill};
use crate::*;

const FIRST_CHANGES: &str = "mkdir -p a/b; echo moved > a/b/file; echo 1 > removed; printf .... | tee appended mapped";
const LATER_CHANGES: &str =
    "mv a c; rm removed; echo more >> appended; chmod 600 appended; ln appended hard; ln -s c soft";
/// Keeps a file mapped, and stores into it once the file `/tmp/go` exists.
const MAPPER: &str = r#"
import mmap, os, time
with open("mapped", "r+b") as file:
    mapping = mmap.mmap(file.fileno(), 0)
open("/tmp/mapped", "w")
while not os.path.exists("/tmp/go"):
    time.sleep(0.1)
mapping[:2] = b"ab"
open("/tmp/stored", "w")
time.sleep(3600)
"#;

/// What a sandbox showed after its death.
struct Recovered {
    names: String,
    contents: String,
    mapped: String,
    /// The answer to a command whose commit failed.
    withheld: Reply,
}

static RECOVERED: Shared<Recovered> = Shared::new(|| {
    let mut server = started();
    let sandbox = server.allow_warnings(RECOVERY_WARNINGS).allow_warning("the fail point").create(json!({}));
    server.run(&sandbox, FIRST_CHANGES);
    // The background command also keeps the sandbox from being saved for idleness.
    server.exec(&sandbox, json!({"command": ["python3", "-c", MAPPER], "background": true}));
    server.run(&sandbox, "until test -e /tmp/mapped; do sleep 0.1; done");
    server.run(&sandbox, LATER_CHANGES);
    server.run(&sandbox, "touch /tmp/go; until test -e /tmp/stored; do sleep 0.1; done");
    kill(&server, &sandbox);

    let names = server.run(&sandbox, "stat -c '%n %F %h' appended soft; stat -c %a hard; ls -m");
    let contents = server.run(&sandbox, "cat soft/b/file hard");
    let mapped = server.run(&sandbox, "cat mapped");
    server.arm("commit-fetched", "fail");
    let withheld = server.try_act(&sandbox, "exec", json!({"command": "touch new"}));
    server.delete(&sandbox);
    Recovered { names, contents, mapped, withheld }
});

#[test]
fn renames_removals_links_and_modes_survive() {
    let expected = "appended regular file 2\nsoft symbolic link 1\n600\nappended, c, hard, mapped, soft\n";
    assert_eq!(RECOVERED.get().names, expected);
}

#[test]
fn writes_survive() {
    assert_eq!(RECOVERED.get().contents, "moved\n....more\n");
}

#[test]
fn a_store_into_a_mapped_file_survives() {
    assert_eq!(RECOVERED.get().mapped, "ab..");
}

#[test]
fn a_result_whose_commit_fails_is_withheld() {
    RECOVERED.get().withheld.expect_error(503, "unavailable", "could not be saved");
}
