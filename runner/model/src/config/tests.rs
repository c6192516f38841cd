use std::fs;
use std::path::Path;

use hearth_templates::project::{Step, Text};
use tempfile::TempDir;

use super::*;

fn project(files: &[(&str, &[u8])]) -> Result<Project, String> {
    let folder = TempDir::new().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
    }
    Project::read(folder.path(), Path::new("app")).map_err(|error| error.0)
}

fn read(files: &[(&str, &[u8])]) -> Result<Settings, String> {
    project(files)?.settings(&Default::default()).map_err(|error| error.0)
}

fn read_toml(toml: impl AsRef<[u8]>) -> Result<Settings, String> {
    read(&[("main.py", b""), ("hearth.toml", toml.as_ref())])
}

/// This is also what databases hold, so it must always parse.
#[test]
fn defaults_are_the_documented_ones_in_the_stored_form() {
    let stored = r#"{"template":"base","command":["python3","main.py"],"user":"sandbox","public":false,
        "isolation":"reuse","concurrency":1,"timeout_millis":60000,
        "limits":{"memory_bytes":536870912,"cpus":1.0,"disk_bytes":1073741824},
        "warmup":[],"after_restore":null,"env":{},"port":8080,"warm":2,"max":32,"queue":1000}"#;
    assert_eq!(read(&[("main.py", b"")]).unwrap(), serde_json::from_str(stored).unwrap());
    assert_eq!(read_toml("pool.max = 1").unwrap().warm, 1);
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let plain = "command = '''\none\ntwo'''\n[env]\nGREETING = 'grüß'\nPORT = 3000\nDEBUG = true\n";
    let expected = read_toml(plain).unwrap();
    assert_eq!((expected.port, &*expected.env["GREETING"], &*expected.env["DEBUG"]), (3000, "grüß", "true"));
    let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
    let utf16 = |unit: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(unit).collect::<Vec<u8>>();
    for saved in
        [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), windows.clone().into(), plain.replace('\n', "\r").into()]
    {
        assert_eq!(read_toml(saved).unwrap(), expected);
    }
}

#[test]
fn mistakes_name_the_file_the_line_and_the_way_out() {
    let whole = read_toml("# one\n\nmemroy = '1GiB'").unwrap_err();
    assert_eq!(whole, "app/hearth.toml, line 3: unknown key `memroy`; did you mean `memory`?\n    memroy = '1GiB'");
    for (line, cause) in [
        ("pool = { wram = 1 }", "did you mean `warm`?"),
        ("pool.timeout = '1s'", "This table takes warm, max, queue"),
        ("isolation = 'sometimes'", "expected `reuse` or `request`"),
        ("timeout = 30", "such as \"60s\""),
        ("timeout = '99999999999999y'", "is not a duration"),
        ("memory = '512'", "such as \"512MiB\""),
        ("memory = '1MiB'", "from 64MiB to 1TiB"),
        ("cpus = nan", "from 0.1 to 256"),
        ("pool.max = 0", "from 1 to 1000"),
        ("pool.warm = 33", "more than `max` (32)"),
        ("name = 'My App'", "lower-case letters"),
        ("name = 'api'", "reserved"),
        ("command = []", "a shell line"),
        ("command = “run”", "curly quotes"),
        ("warmup = '/'", "a list"),
        ("after_restore = 'reseed'", "must start with /"),
        ("env.VERSION = 3.10", "put it in quotes"),
        ("env.PORT = 'http'", "from 1 to 65535"),
        ("concurrency = 2\nisolation = 'request'", "must be 1"),
        ("handler = 'app'", "such as \"app.handler\""),
        ("webhook = [{ scheme = 'github' }]", "needs the key `secret`"),
        ("webhook = [{ scheme = 'gitlab', secret = 's' }]", "expected one of `github`"),
        ("webhook = [{ scheme = 'hmac', secret = 's' }]", "needs `header`"),
        ("webhook = [{ scheme = 'slack', secret = 's', prefix = 'v' }]", "only `scheme = \"hmac\"`"),
        ("webhook = [{ scheme = 'slack', secret = [] }]", "a list of 1 to 4"),
        ("webhook = [{ scheme = 'slack', secret = 's', session = 'event.ts' }]", "not a JSON pointer"),
        ("webhook = [{ scheme = 'slack', secret = 's' }, { scheme = 'slack', secret = 't' }]", "its own `name`"),
        ("webhook = { scheme = 'slack', secret = 's' }", "two brackets"),
        ("schedule = [{ cron = '* * * *' }]", "not 5 fields"),
        ("schedule = [{ cron = '0 22-2 * * *' }]", "wraps"),
        ("schedule = [{ cron = '*/90 * * * *' }]", "this one is longer"),
        ("schedule = '@daily'", "[[schedule]]"),
        ("retry = { backoff = '1m', max_backoff = '1s' }", "less than `backoff`"),
        ("schedule = [{ cron = '0 0 30 2 *' }]", "never comes"),
        ("schedule = [{ cron = '@daily', timezone = 'berlin' }]", "such as \"Europe/Berlin\""),
        ("schedule = [{ cron = '@daily' }, { cron = '@daily' }]", "there twice"),
        ("retry.attempts = 0", "from 1 to 10000"),
        ("egress.allow = ['https://a.test/v1']", "give only its host, \"a.test\""),
        ("egress.alow = []", "did you mean `allow`"),
        ("allow = []", "put it under `[egress]`"),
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
        ("secret_env.A = 's'\nenv.A = 'x'", "set elsewhere too"),
        ("image = 'Python 3'", "is not an image"),
        ("image = 'python'\ntemplate = 'base'", "not both"),
        ("protocol = 'grpc'", "or \"lambda\""),
        ("build = ['']", "none is empty"),
        ("env = { public = true }", "move it above the first [table]"),
        ("session.pause_after = 30", "or \"never\""),
        ("warm = 1", "put it under `[pool]`"),
        ("port = 3000", "put `PORT` under `[env]`"),
        ("template = 'library/node'", "goes in `image`"),
    ] {
        let message = read_toml(format!("# one\r\n{line}\r\n")).unwrap_err();
        assert!(message.starts_with("app/hearth.toml, line 2: ") && message.contains(cause), "{line}: {message}");
    }
    assert_eq!(read_toml("[env]\n'timeout' = 5").unwrap().env["timeout"], "5");
    assert!(read(&[("Hearth.toml.txt", b"")]).unwrap_err().contains("rename it to hearth.toml"));
    assert!(read_toml(b"\n# gr\xfc\xdf").unwrap_err().contains("line 2: this is not UTF-8"));
}

/// The template, the command, and the steps before and after the code comes. Files are `name=content`.
fn detected(files: &[&str]) -> Result<String, String> {
    let files: Vec<_> = files
        .iter()
        .map(|file| file.split_once('=').map_or((*file, &b""[..]), |(name, text)| (name, text.as_bytes())))
        .collect();
    let project = project(&files)?;
    let settings = read(&files)?;
    let spell = |steps: &[Step]| {
        let spell = |step: &Step| match step {
            Step::Shell(line) => {
                line.rsplit("|| ").next().unwrap().replace("python3 -m ", "").split(" --").next().unwrap().into()
            }
            Step::Files(files) => files.iter().map(|file| &*file.path).collect::<Vec<_>>().join(" "),
            Step::Packages(names) => names.join(" "),
        };
        steps.iter().map(spell).collect::<Vec<_>>().join(", ")
    };
    let command = settings.command.join(" ").replace("/bin/sh -c ", "").replace("exec python3 -m ", "");
    let command = command.split(" --port").next().unwrap().split(" --bind").next().unwrap();
    Ok([&settings.template, command, &spell(&project.plan.dependencies), &spell(&project.plan.with_code)].join(" | "))
}

#[test]
fn the_template_the_command_and_the_build_follow_from_the_files() {
    const FLASK: &str = "app.py=import flask\r\nsite: flask.Flask = flask.Flask(__name__)";
    const STAGED: &str = "/tmp/requirements/requirements.txt, pip install -r /tmp/requirements/requirements.txt";
    let cases: [(&[&str], &str); 14] = [
        (
            &["src/svc/main.py=from fastapi import FastAPI\napp = FastAPI()", "requirements.txt=fastapi"],
            &format!("base | uvicorn svc.main:app --app-dir src/ | venv, {STAGED}, pip install uvicorn websockets | "),
        ),
        (&["app.py", "requirements.txt=# none\r\n"], "base | python3 app.py |  | "),
        (&["app.py", "Procfile=worker: a\r\nweb: b $PORT\r\n"], "base | b $PORT |  | "),
        (&[FLASK], "base | gunicorn 'app:site' | venv, pip install flask, pip install gunicorn | "),
        (&[FLASK, "hearth.toml=build = []"], "base | python3 app.py |  | "),
        (
            &[FLASK, "requirements.txt=flask", "hearth.toml=build = ['make']"],
            "base | gunicorn 'app:site' | venv, pip install gunicorn | make",
        ),
        (
            &[
                "web/main.py=from fastapi import FastAPI\ndef create_app():\n  return FastAPI()",
                "pyproject.toml=project.dependencies = ['fastapi']",
            ],
            &format!(
                "base | uvicorn web.main:create_app --factory | venv, {STAGED}, pip install uvicorn websockets | "
            ),
        ),
        (
            &["main.py", "requirements.txt=-r more.txt", "more.txt=a # b/c"],
            &format!("base | python3 main.py | venv, {} | ", STAGED.replacen(",", " /tmp/requirements/more.txt,", 1)),
        ),
        (
            &["main.py", "requirements.txt=-e ."],
            "base | python3 main.py | venv | /app/requirements.txt, pip install -r /app/requirements.txt",
        ),
        (
            &["main.py", "pyproject.toml=tool.poetry.dependencies.a = '1'"],
            "base | python3 main.py | venv | pip install .",
        ),
        (&["index.js"], "node | node index.js |  | "),
        (
            &["a.js", r#"package.json={"main": "a.js", "dependencies": {"b": "1"}}"#, "package-lock.json"],
            "node | node a.js | /app/package.json /app/package-lock.json, npm ci | ",
        ),
        (
            &[r#"package.json={"scripts": {"start": "node dist", "build": "tsc"}, "devDependencies": {"c": "1"}}"#],
            "node | node dist | /app/package.json, npm install | npm run build",
        ),
        (&["index.js", r#"package.json={"dependencies": {"d": "file:d"}}"#], "node | node index.js |  | npm install"),
    ];
    for (files, expected) in cases {
        assert_eq!(detected(files).unwrap(), expected, "{files:?}");
    }
    for (files, cause) in [
        (&["notes.txt"][..], "looked for a `web:` line in Procfile"),
        (&["package.json={\n'a'}"], "package.json, line 2: this is not a JSON object"),
        (&["main.py", "Pipfile"], "Pipfile is not read"),
        (&["site/app.py=import flask\ndef create_app(config): flask.Flask('a')"], "nothing says what to run"),
        (&["main.py", "Requirements.txt.txt"], "rename it to requirements.txt"),
    ] {
        assert!(detected(files).unwrap_err().contains(cause), "{files:?}");
    }
}

#[test]
fn a_wrong_recipe_is_refused_at_its_line() {
    let folder = TempDir::new().unwrap();
    std::os::unix::fs::symlink("/etc", folder.path().join("link")).unwrap();
    let read = |toml: &str| Recipe::read(&Text::decode(toml.as_bytes(), "r.toml").unwrap(), folder.path());
    for (line, cause) in [
        ("image = 'a'", "one source"),
        ("env.user = 'root'", "move it above the first [table]"),
        ("pakages = []", "did you mean `packages`"),
        ("packages = ['git make']", "list each by itself"),
        ("packages = ['--force-yes']", "not a package's name"),
        ("workdir = 'app'", "an absolute path"),
        ("files.a = 'b'", "must be absolute"),
        ("files.'/a' = '../b'", "not beneath the recipe's folder"),
        ("files.'/a' = 'link/passwd'", "is a link"),
        ("files.'/a' = 'absent'", "cannot read absent"),
    ] {
        let message = read(&format!("from = 'base'\n{line}")).err().unwrap().0;
        assert!(message.starts_with("r.toml, line 2: ") && message.contains(cause), "{line}: {message}");
    }
    assert!(read("steps = ['true']").err().unwrap().0.contains("one source"));
    let path =
        read("from = 'base'\nenv.PATH = '/mine:$PATH'").unwrap().defaults(&Default::default()).env.remove("PATH");
    assert!(path.unwrap().starts_with("/mine:/usr/local/sbin:"));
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
fn server_flags_beat_variables_which_beat_the_file() {
    let folder = TempDir::new().unwrap();
    let load = |toml: &str, variables: &[(&str, &str)]| {
        let config = folder.path().join("server.toml");
        fs::write(&config, toml).unwrap();
        let flags = ServerFlags {
            runtime: RuntimeFlags { config: Some(config), runtime: None },
            listen: Some("flag:1".into()),
            ..ServerFlags::default()
        };
        ServerSettings::from_sources(flags, variables.iter().map(|&(name, value)| (name.into(), value.into())))
    };
    let file = "listen = 'file:1'\nadmin_listen = 'file:2'\nlimits.body = '1MiB'";
    let settings =
        load(file, &[("HEARTH_LISTEN", "env:1"), ("HEARTH_LIMITS__BODY", "2KiB"), ("HEARTH_PORT", "x")]).unwrap();
    assert_eq!((&*settings.listen, &*settings.admin_listen, settings.door.max_body), ("flag:1", "file:2", 2048));

    let file = "domain = 'Fn.Test.'\ntrusted_proxies = ['::1']\n[tls]\ncert = 'c.pem'";
    let settings =
        load(file, &[("HEARTH_TLS__KEY", "k.pem"), ("HEARTH_TRUSTED_PROXIES", "10.0.0.0/8, 192.0.2.1")]).unwrap();
    assert_eq!(settings.tls, Some(TlsFiles { cert: folder.path().join("c.pem"), key: "k.pem".into() }));
    assert_eq!(
        (&*settings.door.domain, format!("{:?}", settings.door.trusted_proxies)),
        ("fn.test", "[10.0.0.0/8, 192.0.2.1/32]".into())
    );

    let refusal = |toml, variables| load(toml, variables).unwrap_err().0;
    assert!(refusal("[gateway]\nallow_private = ['127.0.0.1']", &[]).contains("line 2: 127.0.0.1/32 is a loopback"));
    assert!(refusal("gateway.hosts = {'a.test' = 'b:1'}", &[]).contains("not a host and a port"));
    assert!(refusal("", &[("HEARTH_GATEWAY_ALLOW_PRIVATE", "x")]).contains("HEARTH_GATEWAY__ALLOW_PRIVATE"));
    assert!(!refusal("gateway.upstream_proxy = 'socks5://me:hunter2@p'", &[]).contains("hunter2"));
    assert!(refusal("", &[("HEARTH_STORE__URL", "http://b")]).contains("HEARTH_STORE__URL: `store.url` is s3://"));
    assert!(refusal("", &[("HEARTH_LIMITS__BDOY", "1MiB")]).contains("is not a setting"));
    assert!(refusal("", &[("HEARTH_FIRECRACKER__MODULES", "m")]).contains("name that too"));
    assert!(refusal("", &[("HEARTH_LIMITS_BODY", "1MiB")]).contains("HEARTH_LIMITS__BODY"));
    assert!(refusal("tls.cert = 'c.pem'", &[]).contains("needs both"));
    assert!(refusal("domain = '*.fn.test'", &[]).contains("line 1: `domain` is a bare host name"));
    assert!(refusal("trusted_proxies = ['lb']", &[]).contains("not an address or a range"));
    assert!(!refusal("database = 'mysql://me:password@db'", &[]).contains("password"));
}

#[test]
fn a_signing_secret_that_was_pasted_in_place_of_its_name_is_not_repeated() {
    let refusal = read_toml("[[webhook]]\nscheme = 'stripe'\nsecret = 'whsec_abc123'").unwrap_err();
    assert!(refusal.contains("line 3: `secret` is a secret's name") && !refusal.contains("abc123"), "{refusal}");
}

#[test]
fn requirements_that_include_themselves_are_read_once_under_any_spelling() {
    let spellings: String = (1..50).map(|depth| format!("-r {}requirements.txt\n", ".//".repeat(depth))).collect();
    let project = project(&[("main.py", b""), ("requirements.txt", spellings.as_bytes())]).unwrap();
    let count = |step: &Step| if let Step::Files(files) = step { files.len() } else { 0 };
    assert_eq!(project.plan.dependencies.iter().chain(&project.plan.with_code).map(count).sum::<usize>(), 1);
}

#[test]
fn requirements_and_their_includes_are_bounded_together() {
    let half = vec![b'#'; 4 << 20];
    let files =
        [("main.py", &b""[..]), ("requirements.txt", b"-r a.txt\n-r b.txt"), ("a.txt", &half), ("b.txt", &half)];
    let error = project(&files).err().unwrap();
    assert!(error.contains("larger than 8MiB together"), "{error}");
}

#[test]
fn a_manifest_over_1_mib_is_not_parsed() {
    let manifest = format!("{{}}{}", " ".repeat(1 << 20));
    let error = project(&[("index.js", b""), ("package.json", manifest.as_bytes())]).err().unwrap();
    assert!(error.contains("package.json is larger than 1MiB"), "{error}");
}
