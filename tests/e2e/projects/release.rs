//! A Procfile's `release:` line runs once for each deploy, as the function would, before traffic moves.

use super::*;

fn deploy_with_release(project: &Project, settings: &str, line: &str) -> Output {
    let procfile = format!("release: {line}\nweb: python3 main.py");
    project.deploy(settings, &[("main.py", PROBE), ("Procfile", &procfile)])
}

#[test]
fn the_release_line_has_the_functions_user_variables_and_secrets() {
    let server = SERVER.get();
    outside::set_secret(&server, "release-key", "hidden-word");
    let project = Project::new(&server, "released");
    let settings = "env.COLOUR = 'red'\nsecret_env.KEY = 'release-key'";
    deploy_with_release(&project, settings, "echo $(id -un) $COLOUR $KEY > made").success();
    assert_eq!(project.eval("open('made').read()"), "sandbox red hidden-word\n");
}

#[test]
fn the_release_line_can_write_to_the_code_folder_as_any_user() {
    let server = SERVER.get();
    deploy_with_release(&Project::new(&server, "owned"), "user = 'user'", "touch made").success();
}

#[test]
fn the_release_line_runs_even_if_nothing_has_changed() {
    let server = SERVER.get();
    let project = Project::new(&server, "repeated");
    for _ in 0..2 {
        assert_contains(&deploy_with_release(&project, "", "echo ran-$((6 * 7))").stderr, "ran-42");
    }
}

#[test]
fn the_release_line_follows_the_functions_egress_rules() {
    let server = SERVER.get();
    let project = Project::new(&server, "confined");
    let deployed = deploy_with_release(&project, "egress.deny = ['denied.test']", "curl -sS http://denied.test/");
    assert_contains(&deployed.stderr, "egress_denied");
}

#[test]
fn a_failed_release_leaves_the_last_version_serving() {
    let server = SERVER.get();
    let project = Project::new(&server, "unreleased");
    deploy_with_release(&project, "", "echo first > made").success();
    deploy_with_release(&project, "", "echo second > made; false").failure(1, "false` failed");
    assert_eq!(project.eval("open('made').read()"), "first\n");
}

#[test]
fn what_a_release_writes_never_replaces_a_sessions_data() {
    let server = SERVER.get();
    let project = Project::new(&server, "migrated");
    let probe = NamedProbe::new(&server, "migrated");
    deploy_with_release(&project, "", "echo schema-1 > database").success();
    probe.in_session("a", "sh('echo row >> database')");

    deploy_with_release(&project, "", "echo schema-2 > database").success();
    server.act(&probe.session("a"), "upgrade");
    assert_eq!(probe.in_session("a", "open('database').read()"), "schema-1\nrow\n");
}
