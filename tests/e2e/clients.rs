//! Unmodified programs in `code-runtime`, with no flags.

use std::process::Command;

use hearth_harness::{Internet, fresh_postgres_database};
use serde_json::json;

use crate::outside::*;
use crate::*;

/// A repository, a wheel and an npm package, to be served as files.
const PUBLISH: &str = r#"
git init -q work && git -C work -c user.name=test -c user.email=test@test commit -q --allow-empty -m cloned
git clone -q --bare work repo.git && git -C repo.git update-server-info
mkdir tiny-1.dist-info package && touch tiny.py package/index.js tiny-1.dist-info/RECORD
printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1\n' > tiny-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > tiny-1.dist-info/WHEEL
python3 -m zipfile -c tiny-1-py3-none-any.whl tiny.py tiny-1.dist-info
echo '{"name": "tiny", "version": "1.0.0"}' > package/package.json && tar -czf tiny.tgz package
"#;

/// Each with a part of the first request that it makes.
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

/// Runs its arguments in the kernel, and prints the value. A busy machine would make the heartbeat take it for dead.
const IN_KERNEL: &str = "import sys, jupyter_client
client = jupyter_client.BlockingKernelClient(connection_file='/tmp/kernel.json')
client.load_connection_file()
client.start_channels(hb=False)
print(client.execute('', user_expressions={'it': sys.argv[1]}, reply=True, timeout=80)['content']['user_expressions']['it']['data']['text/plain'])";

/// One test, as each server takes long to take in so large a template.
#[test]
fn code_runtime_keeps_a_jupyter_kernel_and_its_real_clients_pass_the_gateway_after_a_wake_and_a_fork() {
    let mut server = unstarted();
    let mut internet = Internet::new(&server, &["api", "plain"]);
    let database = fresh_postgres_database();
    let address = database.split(['@', '/']).nth(3).unwrap();
    internet.routes += &format!("'db.mock.test:5432' = '{address}'");
    Output::of(Command::new("sh").args(["-ec", PUBLISH]).current_dir(&internet.files)).success();
    set_secret(internet.connect(&mut server), "key", SECRET);

    server
        .build(
            "clients",
            "from = 'code-runtime'\npackages = ['postgresql-client', 'python3-httpx', 'python3-requests']",
        )
        .success();

    let credential = json!({"host": "api.mock.test", "basic_user": "me", "secret": "key", "env": "KEY"});
    let sandbox = server
        .create(json!({"template": "clients", "credentials": [credential], "egress": {"allow": ["plain.mock.test", "db.mock.test:5432"]}}));
    let use_all = |sandbox: &Sandbox, name: &str| {
        for (mark, line) in CLIENTS {
            let before = internet[name].seen().len();
            server.run(sandbox, &format!("cd $(mktemp -d) && HOST={name}.mock.test && {line}"));
            let seen = &internet[name].seen()[before];
            let is_injected = format!("{:?}", seen.headers).contains("bWU6c2stMDEyMzQ1Njc4OS10aGUtcmVhbC1vbmU=");
            assert!(seen.line.contains(mark) && is_injected == (name == "api"), "{line}: {seen:?}");
        }
        let query = format!("psql -XAtc 'select 6 * 7' {}", database.replace(address, "db.mock.test"));
        assert_eq!(server.run(sandbox, &query), "42\n");
    };
    let in_kernel = |sandbox: &Sandbox, code: &str| {
        let mut outcome = server.exec(sandbox, json!({"command": ["python3", "-c", IN_KERNEL, code]}));
        eprintln!("{}", outcome["stderr"]);
        outcome["stdout"].take()
    };
    server.exec(&sandbox, json!({"command": "python3 -m ipykernel -f /tmp/kernel.json", "background": true}));
    hearth_harness::eventually(
        || in_kernel(&sandbox, "(counter := iter(range(9))) and next(counter)"),
        |value| value == "0\n",
    );
    assert_eq!(server.run(&sandbox, "echo 'int main() { return 7; }' | cc -xc -; ./a.out; echo $?"), "7\n");
    use_all(&sandbox, "plain");
    server.act(&sandbox, "suspend");
    assert_eq!(in_kernel(&sandbox, "next(counter)"), "1\n");
    use_all(&sandbox, "api");
    let child = server.fork(&sandbox, json!({})).remove(0);
    assert_eq!([&child, &sandbox].map(|sandbox| in_kernel(sandbox, "next(counter)")), ["2\n"; 2]);
    use_all(&child, "api");
}
