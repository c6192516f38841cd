//! Whatever was made from a release keeps that release when its tag moves.

use hearth_harness::eventually;

use super::*;

/// What was seen, in this order, after the tag `t` moved from a release with `old` in `/word` to one with `new`.
struct MovedTag {
    /// `/word` in an old sandbox, in its fork, and in a sandbox from its snapshot.
    words_of_old_sandboxes: Vec<String>,
    word_of_new_sandbox: String,
    /// `/word` in an old function, and the copy that its build made, with a line added.
    words_of_old_function: String,
    removal_under_function: Output,
    removal_under_snapshot: Output,
    removal_when_unused: Output,
}

static MOVED_TAG: Shared<MovedTag> = Shared::new(|| {
    let mut server = started();
    let build = |word: &str| server.build("t", &format!("from = 'base'\nsteps = ['echo {word} > /word']")).success();
    build("old");
    server.cli(&["template", "tag", "t", "t:v1"]).success();
    server.deploy("template = 't'\npool.warm = 0\nbuild = ['cp /word built']").success();
    let original = server.create(json!({"template": "t"}));
    server.try_act(&original, "snapshots", json!({"name": "kept", "kind": "disk"})).expect(201);
    build("new");

    // After this, everything must come from the store.
    server.stop();
    fs::remove_dir_all(server.data.join("cache")).unwrap();
    fs::remove_dir_all(server.data.join("layers")).unwrap();
    server.start();

    let mut old_sandboxes = server.fork(&original, json!({"kind": "disk"}));
    old_sandboxes.extend([server.create(json!({"snapshot": "kept"})), original]);
    let words_of_old_sandboxes = old_sandboxes.iter().map(|sandbox| server.run(sandbox, "cat /word")).collect();
    let word_of_new_sandbox = run_in_template(&server, "t", "cat /word");
    let words_of_old_function = server.shell("echo mine >> built; cat /word built");

    let removal_under_function = server.cli(&["template", "rm", "t:v1"]);
    server.cli(&["function", "rm", "probe"]).success();
    for sandbox in &old_sandboxes {
        server.delete(sandbox);
    }
    let removal_under_snapshot = server.cli(&["template", "rm", "t"]);
    server.cli(&["snapshot", "rm", "kept"]).success();

    // Removing the template must delete both of its releases, and end its warm sandboxes.
    let releases = server.stored("release").len();
    let removal_when_unused = server.cli(&["template", "rm", "t"]);
    eventually(|| server.stored("release").len(), |&count| count == releases - 2);
    eventually(|| server.sandboxes(), Vec::is_empty);
    MovedTag {
        words_of_old_sandboxes,
        word_of_new_sandbox,
        words_of_old_function,
        removal_under_function,
        removal_under_snapshot,
        removal_when_unused,
    }
});

#[test]
fn a_sandbox_passes_its_release_on_to_its_copies() {
    assert_eq!(MOVED_TAG.get().words_of_old_sandboxes, ["old\n"; 3]);
}

#[test]
fn a_new_sandbox_follows_the_tag() {
    assert_eq!(MOVED_TAG.get().word_of_new_sandbox, "new\n");
}

#[test]
fn a_function_keeps_its_release() {
    assert_eq!(MOVED_TAG.get().words_of_old_function, "old\nold\nmine\n");
}

#[test]
fn a_release_can_be_removed_only_once_nothing_uses_it() {
    let moved = MOVED_TAG.get();
    moved.removal_under_function.failure(1, "in use by the function probe, the sandbox sb-");
    moved.removal_under_snapshot.failure(1, "in use by the snapshot");
    assert_eq!(moved.removal_when_unused.code, 0, "{:?}", moved.removal_when_unused);
}
