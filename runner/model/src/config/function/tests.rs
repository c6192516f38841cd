//! Tests of `hearth.toml`. The tests of project detection are in the `hearth-templates` crate.

use std::fs;
use std::path::Path;

use hearth_templates::image::Defaults;
use hearth_templates::project::Step;
use tempfile::TempDir;

use super::*;

fn project(files: &[(&str, &[u8])]) -> Result<Project, String> {
    let folder = TempDir::new().unwrap();
    for (name, content) in files {
        fs::write(folder.path().join(name), content).unwrap();
    }
    Project::read(folder.path(), Path::new("app")).map_err(|error| error.0)
}

fn read(files: &[(&str, &[u8])]) -> Result<Settings, String> {
    project(files)?.settings(&Defaults::default()).map_err(|error| error.0)
}

fn read_toml(toml: impl AsRef<[u8]>) -> Result<Settings, String> {
    read(&[("main.py", b""), ("hearth.toml", toml.as_ref())])
}

/// Checks that each piece of TOML is refused, with an error that names its first line and holds the given cause.
#[track_caller]
fn assert_errors_at_their_line(cases: &[(&str, &str)]) {
    for (toml, cause) in cases {
        let message = read_toml(format!("# one\r\n{toml}\r\n")).unwrap_err();
        assert!(message.starts_with("app/hearth.toml, line 2: ") && message.contains(cause), "{toml}: {message}");
    }
}

/// Databases hold this JSON, so it must always parse.
#[test]
fn defaults_are_the_documented_ones_in_the_stored_form() {
    let stored = r#"{"template":"base","command":["python3","main.py"],"user":"sandbox","public":false,
        "isolation":"reuse","concurrency":1,"timeout_millis":60000,
        "limits":{"memory_bytes":536870912,"cpus":1.0,"disk_bytes":1073741824},
        "warmup":[],"after_restore":null,"env":{},"port":8080,"warm":2,"max":32,"queue":1000}"#;
    assert_eq!(read(&[("main.py", b"")]).unwrap(), serde_json::from_str(stored).unwrap());
}

#[test]
fn the_default_of_warm_is_at_most_max() {
    assert_eq!(read_toml("pool.max = 1").unwrap().warm, 1);
}

#[test]
fn a_node_project_gets_the_node_template() {
    assert_eq!(read(&[("index.js", b"")]).unwrap().template, "node");
}

#[test]
fn build_steps_reach_the_plan() {
    let project = project(&[("main.py", b""), ("hearth.toml", b"build = ['make']")]).unwrap();
    assert_eq!(project.plan.with_code, [Step::Shell("make".into())]);
}

#[test]
fn a_folder_with_nothing_to_run_is_told_what_was_looked_for() {
    let message = read(&[("notes.txt", b"")]).unwrap_err();
    assert!(
        message.starts_with("nothing says what to run") && message.contains("looked for a `web:` line in Procfile")
    );
}

#[test]
fn an_images_own_command_runs_as_in_a_container() {
    let image = Defaults { command: vec!["serve".into()], ..Defaults::default() };
    let program = project(&[("hearth.toml", b"image = 'a'")]).unwrap().settings(&image).unwrap().program("f");
    assert_eq!(program.argv, ["serve"]);
    assert_eq!(program.user, "root");
    assert_eq!(program.dir, "/");
}

#[test]
fn the_functions_own_variables_override_hearths() {
    let env = read_toml("handler = 'main.run'\nenv.AWS_REGION = 'eu-west-1'").unwrap().program("f").env;
    assert_eq!(env["AWS_REGION"], "eu-west-1");
    assert_eq!(env["AWS_DEFAULT_REGION"], "eu-west-1");
}

#[test]
fn a_variable_may_be_text_a_number_or_a_boolean() {
    let settings = read_toml("[env]\nGREETING = 'grüß'\nPORT = 3000\nDEBUG = true").unwrap();
    assert_eq!(settings.env["GREETING"], "grüß");
    assert_eq!(settings.port, 3000);
    assert_eq!(settings.env["DEBUG"], "true");
}

#[test]
fn a_quoted_variable_may_have_the_name_of_a_setting() {
    assert_eq!(read_toml("[env]\n'timeout' = 5").unwrap().env["timeout"], "5");
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let plain = "command = '''\none\ntwo'''\n[env]\nGREETING = 'grüß'\nPORT = 3000\nDEBUG = true\n";
    let expected = read_toml(plain).unwrap();
    let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
    let utf16 = |unit: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(unit).collect::<Vec<u8>>();
    for saved in
        [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), windows.clone().into(), plain.replace('\n', "\r").into()]
    {
        assert_eq!(read_toml(saved).unwrap(), expected);
    }
}

#[test]
fn a_file_that_is_not_utf8_is_refused_at_its_line() {
    assert!(read_toml(b"\n# gr\xfc\xdf").unwrap_err().contains("line 2: this is not UTF-8"));
}

#[test]
fn a_misnamed_file_is_refused() {
    assert!(read(&[("Hearth.toml.txt", b"")]).unwrap_err().contains("rename it to hearth.toml"));
}

#[test]
fn a_link_in_place_of_hearth_toml_is_not_followed() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("private"), "a secret").unwrap();
    std::os::unix::fs::symlink(folder.path().join("private"), folder.path().join("hearth.toml")).unwrap();
    assert_eq!(
        Project::read(folder.path(), Path::new("")).err().unwrap().0,
        "hearth.toml must be a file, and not a link or a folder"
    );
}

#[test]
fn an_error_names_the_file_and_quotes_the_line() {
    let whole = read_toml("# one\n\nmemroy = '1GiB'").unwrap_err();
    assert_eq!(whole, "app/hearth.toml, line 3: unknown key `memroy`; did you mean `memory`?\n    memroy = '1GiB'");
}

#[test]
fn an_unknown_or_misplaced_key_is_refused_with_advice() {
    assert_errors_at_their_line(&[
        ("pool = { wram = 1 }", "did you mean `warm`?"),
        ("pool.timeout = '1s'", "This table takes warm, max, queue"),
        ("egress.alow = []", "did you mean `allow`"),
        ("allow = []", "put it under `[egress]`"),
        ("env = { public = true }", "move it above the first [table]"),
        ("warm = 1", "put it under `[pool]`"),
        ("durable = 'none'", "put it under `[session]`"),
        ("port = 3000", "put `PORT` under `[env]`"),
    ]);
}

#[test]
fn a_wrong_value_is_refused_with_an_example() {
    assert_errors_at_their_line(&[
        ("isolation = 'sometimes'", "expected `reuse` or `request`"),
        ("timeout = 30", "such as \"60s\""),
        ("timeout = '99999999999999y'", "is not a duration"),
        ("memory = '512'", "such as \"512MiB\""),
        ("memory = '1MiB'", "from 64MiB to 1TiB"),
        ("cpus = nan", "from 0.1 to 256"),
        ("pool.max = 0", "from 1 to 1000"),
        ("name = 'My App'", "lower-case letters"),
        ("name = 'api'", "reserved"),
        ("command = []", "a shell line"),
        ("command = “run”", "curly quotes"),
        ("warmup = '/'", "a list"),
        ("after_restore = 'reseed'", "must start with /"),
        ("env.VERSION = 3.10", "put it in quotes"),
        ("env.PORT = 'http'", "from 1 to 65535"),
        ("handler = 'app'", "such as \"app.handler\""),
        ("retry.attempts = 0", "from 1 to 10000"),
        ("image = 'Python 3'", "is not an image"),
        ("protocol = 'grpc'", "or \"lambda\""),
        ("build = ['']", "none is empty"),
        ("session.pause_after = 30", "or \"never\""),
        ("template = 'library/node'", "goes in `image`"),
    ]);
}

#[test]
fn settings_that_conflict_are_refused() {
    assert_errors_at_their_line(&[
        ("pool.warm = 33", "more than `max` (32)"),
        ("concurrency = 2\nisolation = 'request'", "must be 1"),
        ("retry = { backoff = '1m', max_backoff = '1s' }", "less than `backoff`"),
        ("secret_env.A = 's'\nenv.A = 'x'", "set elsewhere too"),
        ("image = 'python'\ntemplate = 'base'", "not both"),
    ]);
}

#[test]
fn a_wrong_webhook_is_refused() {
    assert_errors_at_their_line(&[
        ("webhook = [{ scheme = 'github' }]", "needs the key `secret`"),
        ("webhook = [{ scheme = 'gitlab', secret = 's' }]", "expected one of `github`"),
        ("webhook = [{ scheme = 'hmac', secret = 's' }]", "needs `header`"),
        ("webhook = [{ scheme = 'slack', secret = 's', prefix = 'v' }]", "only `scheme = \"hmac\"`"),
        ("webhook = [{ scheme = 'slack', secret = [] }]", "a list of 1 to 4"),
        ("webhook = [{ scheme = 'slack', secret = 's', session = 'event.ts' }]", "not a JSON pointer"),
        ("webhook = [{ scheme = 'slack', secret = 's' }, { scheme = 'slack', secret = 't' }]", "its own `name`"),
        ("webhook = { scheme = 'slack', secret = 's' }", "two brackets"),
    ]);
}

#[test]
fn a_wrong_schedule_is_refused() {
    assert_errors_at_their_line(&[
        ("schedule = [{ cron = '* * * *' }]", "not 5 fields"),
        ("schedule = [{ cron = '0 22-2 * * *' }]", "wraps"),
        ("schedule = [{ cron = '*/90 * * * *' }]", "this one is longer"),
        ("schedule = '@daily'", "[[schedule]]"),
        ("schedule = [{ cron = '0 0 30 2 *' }]", "never comes"),
        ("schedule = [{ cron = '@daily', timezone = 'berlin' }]", "such as \"Europe/Berlin\""),
        ("schedule = [{ cron = '@daily' }, { cron = '@daily' }]", "there twice"),
    ]);
}

#[test]
fn a_wrong_egress_rule_or_credential_is_refused() {
    assert_errors_at_their_line(&[
        ("egress.allow = ['https://a.test/v1']", "give only its host, \"a.test\""),
        ("[credential]\nhost = 'a.test'", "two brackets"),
        ("[[credential]]\nhost = 'a.test'", "needs the key `secret`"),
        ("[[credential]]\nhost = '*'\nsecret = 's'", "one host or `*.domain`"),
        ("[[credential]]\nhost = 'a.test:80'\nsecret = 's'", "only over TLS"),
        ("[[credential]]\nhost = 'a.test'\nsecret = 's-{user}'", "the only variable"),
        ("[[credential]]\nhost = 'a.test'\nsecret = 's'\nvalue = 'Bearer'", "with `{secret}` in it"),
        ("[[credential]]\nhost = 'a.test'\nsecret = 's'\nheader = 'Host'", "frames or routes"),
        ("[[credential]]\nhost = 'a.test'\nsecret = 's'\npath_prefix = '/v1/*'", "all beneath it"),
        (
            "[[credential]]\nhost = 'a.test'\nsecret = 's'\n[egress]\nno_intercept = ['*.test']",
            "could never be injected",
        ),
        ("[[credential]]\nhost = 'a.test'\nsecret = 's'\nvalue = '${secret}'", "no `$`"),
        ("credential = [{host = 'a.test', secret = 's'}, {host = 'a.test', secret = 't'}]", "two credentials"),
        ("egress.allow = ['none']", "An empty list is []"),
        ("secret_env.A = 'key-{session}'", "only a credential takes it"),
    ]);
}

#[test]
fn a_signing_secret_that_was_pasted_in_place_of_its_name_is_not_repeated() {
    let refusal = read_toml("[[webhook]]\nscheme = 'stripe'\nsecret = 'whsec_abc123'").unwrap_err();
    assert!(refusal.contains("line 3: `secret` is a secret's name") && !refusal.contains("abc123"), "{refusal}");
}
