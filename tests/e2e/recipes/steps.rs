//! A recipe's steps run in a sandbox, and those that have not changed are cached.

use super::*;

static SERVER: Shared<Server> = Shared::new(started);

/// What was seen, in this order, as the template `tools` was built with several last steps.
///
/// Its first step writes random bytes to `/random`, and prints `hello`. Each `files_` field holds `/random`, then what
/// the last step wrote, and then `hello`.
struct Builds {
    failed: Output,
    step_reached_the_host: bool,
    sandbox_after_failure: Reply,
    first: Output,
    files_of_first: String,
    files_of_second: String,
    release_of_first_again: String,
    release_without_cache: String,
    files_without_cache: String,
    other_orgs_sandbox: Output,
    other_orgs_build: Output,
}

static BUILDS: Shared<Builds> = Shared::new(|| {
    let server = SERVER.get();
    let marker = server.root.path().join("made-by-a-step");
    server.folder("conf", &[("a.sh", "#!/bin/sh\r\necho $GREETING\r\n")]);
    let first_step = format!("mkdir -p /opt{0} {0}; od -N8 -An /dev/urandom > /random; hi/a.sh", marker.display());
    let build = |last_step: &str| {
        let settings = "from = 'base'\nworkdir = '/opt'\nenv.GREETING = 'hello'\nfiles.'/opt/hi' = 'functions/conf'";
        server.build("tools", &format!("{settings}\nsteps = {:?}", [&first_step, last_step]))
    };
    let read_files = || run_in_template(&server, "tools", "cat /random last; hi/a.sh");

    let failed = build("seq 100; exit 3");
    let sandbox_after_failure = server.api("POST /sandboxes", json!({"template": "tools"}));
    let first = build("echo one > last");
    let files_of_first = read_files();
    build("echo two > last").success();
    let files_of_second = read_files();
    let release_of_first_again = build("echo one > last").success();
    let release_without_cache = server.cli(&["template", "build", "tools.toml", "--no-cache"]).success();
    let files_without_cache = read_files();

    let key = server.cli(&["org", "create", "acme"]).success();
    Builds {
        failed,
        step_reached_the_host: marker.exists(),
        sandbox_after_failure,
        first,
        files_of_first,
        files_of_second,
        release_of_first_again,
        release_without_cache,
        files_without_cache,
        other_orgs_sandbox: cli_with_key(&server, &key, &["sandbox", "create", "--template", "tools"]),
        other_orgs_build: cli_with_key(&server, &key, &["template", "build", "tools.toml"]),
    }
});

#[test]
fn a_step_runs_in_a_sandbox() {
    let builds = BUILDS.get();
    assert_contains(&builds.failed.stderr, "\nhello\n");
    assert!(!builds.step_reached_the_host);
}

#[test]
fn a_failed_step_is_reported_with_its_last_output() {
    let report = "the step `seq 100; exit 3` failed: it exited with code 3. Its last output:\n    81\n";
    BUILDS.get().failed.failure(1, report);
}

#[test]
fn a_failed_build_makes_no_template() {
    BUILDS.get().sandbox_after_failure.expect_error(404, "not_found", "no template \"tools\"");
}

#[test]
fn the_steps_before_a_failed_one_are_cached() {
    let build = &BUILDS.get().first;
    assert!(
        build.code == 0 && build.stderr.contains("2/3 (cached)") && !build.stderr.contains("\nhello\n"),
        "{build:?}"
    );
}

#[test]
fn a_sandbox_has_all_that_its_recipe_set_up() {
    let files = &BUILDS.get().files_of_first;
    assert!(files.ends_with("one\nhello\n"), "{files}");
}

#[test]
fn only_the_changed_step_runs_again() {
    let builds = BUILDS.get();
    assert_eq!(builds.files_of_second, builds.files_of_first.replace("one", "two"));
}

#[test]
fn the_same_recipe_gives_the_same_release() {
    let builds = BUILDS.get();
    assert_eq!(builds.release_of_first_again, builds.first.stdout);
}

#[test]
fn no_cache_runs_every_step_again() {
    let builds = BUILDS.get();
    assert_ne!(builds.release_without_cache, builds.first.stdout);
    assert_ne!(builds.files_without_cache, builds.files_of_first);
}

#[test]
fn another_org_cannot_use_a_template() {
    BUILDS.get().other_orgs_sandbox.failure(1, "no template");
}

#[test]
fn another_org_does_not_share_the_cache() {
    let build = &BUILDS.get().other_orgs_build;
    assert!(!build.stderr.contains("cached"), "{build:?}");
}

#[test]
fn only_the_operator_rebuilds_a_built_in_template() {
    let server = SERVER.get();
    let key = server.cli(&["org", "create", "rebuilder"]).success();
    cli_with_key(&server, &key, &["template", "build", "base"]).failure(1, "the operator's key");
}

#[test]
fn a_recipe_cannot_take_a_built_in_name() {
    SERVER.get().build("node", "from = 'base'").failure(1, "built in");
}

#[test]
fn a_cycle_of_parents_is_refused() {
    let server = SERVER.get();
    fs::write(server.root.path().join("b.toml"), "from = 'a'").unwrap();
    server.build("a", "from = 'b'").failure(1, "the parents form a cycle: a -> b -> a");
}

#[test]
fn a_parent_that_does_not_exist_gets_a_suggestion() {
    let server = SERVER.get();
    server.build("kitchen", "from = 'base'").success();
    server.build("child", "from = 'kitchen:absent'").failure(1, "has no tag \"absent\", only latest");
    server.build("child", "from = 'kitchne'").failure(1, "did you mean \"kitchen\"?");
}

#[test]
fn a_user_that_does_not_exist_is_refused() {
    SERVER.get().build("haunted", "from = 'base'\nuser = 'ghost'").failure(1, "has no user `ghost`");
}
