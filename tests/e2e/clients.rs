//! The template `code-runtime`. Its programs must work, and pass the gateway, without any flags or changes.

use std::process::Command;

use hearth_harness::{Internet, Shared, TemporarySandbox, eventually, fresh_postgres_database};
use serde_json::json;

use crate::outside::{SECRET, set_secret};
use crate::*;

/// A shell script that makes a git repository, a wheel and an npm package for the upstreams to serve.
const PUBLISH: &str = r#"
git init -q work && git -C work -c user.name=test -c user.email=test@test commit -q --allow-empty -m cloned
git clone -q --bare work repo.git && git -C repo.git update-server-info
mkdir tiny-1.dist-info package && touch tiny.py package/index.js tiny-1.dist-info/RECORD
printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1\n' > tiny-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > tiny-1.dist-info/WHEEL
python3 -m zipfile -c tiny-1-py3-none-any.whl tiny.py tiny-1.dist-info
echo '{"name": "tiny", "version": "1.0.0"}' > package/package.json && tar -czf tiny.tgz package
"#;

/// For each HTTP client: a part of the first request that it makes, and its command line.
const CLIENTS: [(&str, &str); 8] = [
    ("/curl", "curl -fsS https://$HOST/curl"),
    ("/urllib", "python3 -c \"import urllib.request as u; u.urlopen('https://$HOST/urllib')\""),
    ("/requests", "python3 -c \"import requests; requests.get('https://$HOST/requests').raise_for_status()\""),
    ("/httpx", "python3 -c \"import httpx; httpx.get('https://$HOST/httpx').raise_for_status()\""),
    (
        "/fetch",
        "node -e \"fetch('https://$HOST/fetch').then(r => r.text()).then(t => process.exit(+(t != 'from upstream')))\"",
    ),
    ("/repo.git/", "git clone -q https://me:$KEY@$HOST/files/repo.git"),
    (".whl", "pip install -q --no-index --no-cache-dir --target . https://$HOST/files/tiny-1-py3-none-any.whl"),
    (".tgz", "npm install --prefix . --cache cache --no-audit --no-update-notifier https://$HOST/files/tiny.tgz"),
];

/// A program that evaluates its argument in the Jupyter kernel, and prints the value.
/// The heartbeat is off, because on a busy machine it would take the kernel for dead.
const IN_KERNEL: &str = "import sys, jupyter_client
client = jupyter_client.BlockingKernelClient(connection_file='/tmp/kernel.json')
client.load_connection_file()
client.start_channels(hb=False)
print(client.execute('', user_expressions={'it': sys.argv[1]}, reply=True, timeout=80)['content']['user_expressions']['it']['data']['text/plain'])";

/// The user `me` with the password `SECRET`, as basic authentication encodes them.
const BASIC_CREDENTIAL: &str = "bWU6c2stMDEyMzQ1Njc4OS10aGUtcmVhbC1vbmU=";

/// A server with the template `clients`, which is `code-runtime` with a few more programs.
struct CodeRuntime {
    server: Server,
    internet: Internet,
    /// The URL by which a sandbox reaches a PostgreSQL database.
    database: String,
}

static CODE_RUNTIME: Shared<CodeRuntime> = Shared::new(|| {
    let mut server = unstarted();
    let mut internet = Internet::new(&server, &["plain", "woken", "forked"]);
    let database = fresh_postgres_database();
    let database_address = database.split(['@', '/']).nth(3).unwrap();
    internet.routes += &format!("'db.mock.test:5432' = '{database_address}'");
    Output::of(Command::new("sh").args(["-ec", PUBLISH]).current_dir(&internet.files)).success();
    set_secret(internet.connect(&mut server), "key", SECRET);

    let recipe = "from = 'code-runtime'\npackages = ['postgresql-client', 'python3-httpx', 'python3-requests']";
    server.build("clients", recipe).success();
    CodeRuntime { server, internet, database: database.replace(database_address, "db.mock.test") }
});

impl CodeRuntime {
    /// Creates a sandbox that has a credential for every upstream except `plain`.
    fn sandbox(&self) -> TemporarySandbox<'_> {
        let credential = |host| json!({"host": host, "basic_user": "me", "secret": "key", "env": "KEY"});
        self.server.create_temporary(json!({
            "template": "clients",
            "credentials": [credential("woken.mock.test"), credential("forked.mock.test")],
            "egress": {"allow": ["plain.mock.test", "db.mock.test:5432"]},
        }))
    }

    /// Asserts that each HTTP client reaches the upstream `name`, and that `psql` reaches the database.
    /// No two tests may use the same upstream.
    fn assert_clients_work(&self, sandbox: &Sandbox, name: &str) {
        let upstream = &self.internet[name];
        for (expected_request, line) in CLIENTS {
            upstream.take_seen();
            self.server.run(sandbox, &format!("cd $(mktemp -d) && HOST={name}.mock.test && {line}"));

            let first = upstream.seen().remove(0);
            assert_contains(&first.line, expected_request);
            let has_credential = format!("{:?}", first.headers).contains(BASIC_CREDENTIAL);
            assert_eq!(has_credential, name != "plain", "{line}: {first:?}");
        }
        assert_eq!(self.server.run(sandbox, &format!("psql -XAtc 'select 6 * 7' {}", self.database)), "42\n");
    }

    /// Returns what the sandbox's Jupyter kernel prints for an expression.
    fn in_kernel(&self, sandbox: &Sandbox, expression: &str) -> Value {
        let mut outcome = self.server.exec(sandbox, json!({"command": ["python3", "-c", IN_KERNEL, expression]}));
        eprintln!("{}", outcome["stderr"]);
        outcome["stdout"].take()
    }
}

#[test]
#[ignore = "tests/run --large runs it"]
fn the_c_compiler_works() {
    let runtime = CODE_RUNTIME.get();
    let line = "echo 'int main() { return 7; }' | cc -xc -; ./a.out; echo $?";
    assert_eq!(runtime.server.run(&runtime.sandbox(), line), "7\n");
}

#[test]
#[ignore = "tests/run --large runs it"]
fn real_clients_reach_an_allowed_host_without_a_credential() {
    let runtime = CODE_RUNTIME.get();
    runtime.assert_clients_work(&runtime.sandbox(), "plain");
}

#[test]
#[ignore = "tests/run --large runs it"]
fn real_clients_get_their_credential_after_a_wake() {
    let runtime = CODE_RUNTIME.get();
    let sandbox = runtime.sandbox();

    runtime.server.act(&sandbox, "suspend");

    runtime.assert_clients_work(&sandbox, "woken");
}

#[test]
#[ignore = "tests/run --large runs it"]
fn real_clients_get_their_credential_in_a_fork() {
    let runtime = CODE_RUNTIME.get();
    let parent = runtime.sandbox();

    let child = runtime.server.fork_temporary(&parent, json!({}));

    runtime.assert_clients_work(&child, "forked");
}

#[test]
#[ignore = "tests/run --large runs it"]
fn a_jupyter_kernel_keeps_its_state_through_snapshots() {
    let runtime = CODE_RUNTIME.get();
    let parent = runtime.sandbox();
    runtime.server.exec(&parent, json!({"command": "python3 -m ipykernel -f /tmp/kernel.json", "background": true}));
    let start_counting = "(counter := iter(range(9))) and next(counter)";
    eventually(|| runtime.in_kernel(&parent, start_counting), |count| count == "0\n");

    runtime.server.act(&parent, "suspend");
    assert_eq!(runtime.in_kernel(&parent, "next(counter)"), "1\n");

    let child = runtime.server.fork_temporary(&parent, json!({}));
    assert_eq!(runtime.in_kernel(&child, "next(counter)"), "2\n");
    assert_eq!(runtime.in_kernel(&parent, "next(counter)"), "2\n");
}
