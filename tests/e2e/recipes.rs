//! Recipes, the cache of their steps, and releases.

use std::fs;

use hearth_harness::{Internet, eventually};
use serde_json::json;

use crate::outside::SECRET;
use crate::*;

#[test]
fn steps_run_in_a_sandbox_and_those_that_have_not_changed_are_cached() {
    let server = started();
    let marker = server.root.path().join("made-by-a-step");
    server.folder("conf", &[("a.sh", "#!/bin/sh\r\necho $GREETING\r\n")]);
    let recipe = |last: &str| {
        let steps =
            [&format!("mkdir -p /opt{0} {0}; od -N8 -An /dev/urandom > /random; hi/a.sh", marker.display()), last];
        format!(
            "from = 'base'\nworkdir = '/opt'\nsteps = {steps:?}\nenv.GREETING = 'hello'\nfiles.'/opt/hi' = 'functions/conf'"
        )
    };
    let failed = server.build("tools", &recipe("seq 100; exit 3"));
    failed.failure(1, "the step `seq 100; exit 3` failed: it exited with code 3. Its last output:\n    81\n");
    assert!(failed.stderr.contains("\nhello\n") && !marker.exists(), "{failed:?}");
    server.api("POST /sandboxes", json!({"template": "tools"})).expect_error(404, "not_found", "no template \"tools\"");

    let random = || server.run(&server.create(json!({"template": "tools"})), "cat /random last; hi/a.sh");
    let mended = server.build("tools", &recipe("echo one > last"));
    assert!(mended.stderr.contains("2/3 (cached)") && !mended.stderr.contains("\nhello\n"), "{mended:?}");
    let first = random();
    let release = mended.success();
    assert!(first.ends_with("one\nhello\n"));
    server.build("tools", &recipe("echo two > last")).success();
    assert_eq!(random(), first.replace("one", "two"));
    assert_eq!(server.build("tools", &recipe("echo one > last")).success(), release);
    assert_ne!(server.cli(&["template", "build", "tools.toml", "--no-cache"]).success(), release);
    assert_ne!(random(), first);

    let key = server.cli(&["org", "create", "acme"]).success();
    let as_acme = |arguments: &[&str]| Output::of(server.command(arguments).env("HEARTH_API_KEY", key.trim()));
    as_acme(&["sandbox", "create", "--template", "tools"]).failure(1, "no template");
    as_acme(&["template", "build", "base"]).failure(1, "the operator's key");
    assert!(!as_acme(&["template", "build", "tools.toml"]).stderr.contains("cached"));

    fs::write(server.root.path().join("b.toml"), "from = 'a'").unwrap();
    server.build("a", "from = 'b'").failure(1, "the parents form a cycle: a -> b -> a");
    server.build("a", "from = 'tools:absent'").failure(1, "has no tag \"absent\", only latest");
    server.build("a", "from = 'tolos'").failure(1, "did you mean \"tools\"?");
    server.build("a", "from = 'base'\nuser = 'ghost'").failure(1, "has no user `ghost`");
    server.cli(&["template", "build", "Dockerfile"]).failure(1, "`docker save`");
    server.build("node", "from = 'base'").failure(1, "built in");
}

#[test]
fn what_exists_keeps_its_release_when_a_tag_moves_and_one_in_use_cannot_be_removed() {
    let mut server = started();
    let build = |server: &Server, word: &str| {
        server.build("t", &format!("from = 'base'\nsteps = ['echo {word} > /word']")).success()
    };
    build(&server, "old");
    server.cli(&["template", "tag", "t", "t:v1"]).success();
    server.deploy("template = 't'\npool.warm = 0\nbuild = ['cp /word built']").success();
    let sandbox = server.create(json!({"template": "t"}));
    server.try_act(&sandbox, "snapshots", json!({"name": "kept", "kind": "disk"})).expect(201);
    build(&server, "new");
    server.stop();
    ["cache", "layers"].iter().for_each(|folder| fs::remove_dir_all(server.data.join(folder)).unwrap());
    server.start();
    let mut all = server.fork(&sandbox, json!({"kind": "disk"}));
    all.extend([server.create(json!({"snapshot": "kept"})), sandbox, server.create(json!({"template": "t"}))]);
    assert_eq!(all.iter().map(|sandbox| server.run(sandbox, "cat /word")).collect::<String>(), "old\nold\nold\nnew\n");
    assert_eq!(server.shell("echo mine >> built; cat /word built"), "old\nold\nmine\n");

    server.cli(&["template", "rm", "t:v1"]).failure(1, "in use by the function probe, the sandbox sb-");
    server.cli(&["function", "rm", "probe"]).success();
    all.iter().for_each(|sandbox| server.delete(sandbox));
    server.cli(&["template", "rm", "t"]).failure(1, "in use by the snapshot");
    server.cli(&["snapshot", "rm", "kept"]).success();
    let before = server.stored("release").len();
    server.cli(&["template", "rm", "t"]).success();
    eventually(|| server.stored("release").len(), |&count| count == before - 2);
    eventually(|| server.sandboxes(), Vec::is_empty);
}

#[test]
fn the_default_orgs_builds_get_the_hosts_indexes_and_never_hold_their_tokens() {
    let mut server = unstarted();
    let internet = Internet::new(&server, &["pip", "npm"]);
    let npmrc = server.root.path().join("npmrc");
    fs::write(&npmrc, "@team:registry=https://npm.mock.test/team/\n//npm.mock.test/team/:_authToken=${TOKEN}\n")
        .unwrap();
    server.set_variable("PIP_INDEX_URL", "https://me:p%40ssword@pip.mock.test/simple");
    internet.connect(server.set_variable("npm_config_userconfig", npmrc).set_variable("TOKEN", SECRET));
    let step = "env; cat $npm_config_userconfig; for url in $PIP_INDEX_URL $(cut -sd= -f2 $npm_config_userconfig | grep mock); do curl -fsS $url; done";
    let recipe = format!("from = 'base'\nsteps = [{step:?}]");
    let built = server.build("fetcher", &recipe);
    assert!(built.code == 0 && built.stderr.contains("PIP_INDEX_URL=https://pip.mock.test/simple"), "{built:?}");
    assert!(!built.stderr.contains(SECRET) && !built.stderr.contains("ssword"));
    assert_eq!(internet["pip"].last().headers["authorization"], "Basic bWU6cEBzc3dvcmQ=");
    assert_eq!(internet["npm"].last().headers["authorization"], format!("Bearer {SECRET}"));
    assert!(!server.run(&server.create(json!({"template": "fetcher"})), "env; ls -A /tmp").contains("mock.test"));

    let key = server.cli(&["org", "create", "acme"]).success();
    let theirs = Output::of(server.command(&["template", "build", "fetcher.toml"]).env("HEARTH_API_KEY", key.trim()));
    assert!(
        theirs.code == 0 && !theirs.stderr.contains("https://pip.mock") && internet["npm"].seen().len() == 1,
        "{theirs:?}"
    );
}
