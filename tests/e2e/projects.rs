//! Ordinary projects, with no `hearth.toml`. Their packages really come from this machine's indexes.

use std::fs;

use hearth_harness::eventually;
use serde_json::json;

use crate::*;

#[track_caller]
fn assert_is_copied_as_it_runs(server: &Server, function: &str) {
    let snapshot = server.get(&format!("/v1/functions/{function}")).json()["snapshot"].take();
    assert_eq!(snapshot["taken"], "after_start", "{snapshot}");
}

#[test]
fn flask_and_fastapi_deploy_as_they_are_and_a_change_of_code_installs_nothing() {
    let server = started();
    let flask = "from flask import Flask\napp = Flask(__name__)\n@app.get('/')\ndef index(): return 'WORD'\napp.run() if __name__ == '__main__' else 0";
    let folder = server.folder("site", &[("app.py", flask), (".venv/pyvenv.cfg", "")]);
    fs::write(
        folder.join("requirements.txt"),
        "\u{feff}# pinned\r\nFlask==3.0.3\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    )
    .unwrap();
    let first = server.deploy_folder(&folder);
    assert!(
        first.code == 0 && first.stderr.contains("Successfully installed") && first.stderr.contains("along): .venv"),
        "{first:?}"
    );
    assert_eq!(server.get("/fn/site").expect(200).text(), "WORD");
    assert_is_copied_as_it_runs(&server, "site");
    fs::write(folder.join("app.py"), flask.replace("WORD", "changed")).unwrap();
    assert!(server.deploy_folder(&folder).stderr.contains("==> cached"));
    fs::write(folder.join("requirements.txt"), "flask==0.0.404").unwrap();
    server.deploy_folder(&folder).failure(1, "requirements.txt` failed");
    assert_eq!(server.get("/fn/site").expect(200).text(), "changed");

    let fastapi = "from fastapi import FastAPI\napi = FastAPI()\n@api.get('/twice/{number}')\ndef twice(number: int): return 2 * number";
    let files = [
        ("app/__init__.py", ""),
        ("app/main.py", fastapi),
        ("pyproject.toml", "[project]\nname = 'a'\ndependencies = ['fastapi']"),
    ];
    server.deploy_folder(&server.folder("maths", &files)).success();
    assert_eq!(server.get("/fn/maths/twice/21").expect(200).json(), 42);
    assert_is_copied_as_it_runs(&server, "maths");
}

#[test]
fn express_and_the_node_starter_deploy_as_they_are() {
    let server = started();
    let package = json!({"scripts": {"start": "node server.js"}, "dependencies": {"express": "^4.21.0"}}).to_string();
    let express = "require('express')().get('/', (_, response) => response.json(process.env.NODE_ENV)).listen(3000)";
    let folder = server
        .folder("web", &[("server.js", express), ("package.json", &package), ("node_modules/express/index.js", "")]);
    // A first version makes the lock file.
    fs::write(folder.join("hearth.toml"), "build = ['npm install --package-lock-only', 'cat package-lock.json > /srv/lock']\ncommand = 'cat /srv/lock'\nprotocol = 'stdio'").unwrap();
    server.deploy_folder(&folder).success();
    fs::write(folder.join("package-lock.json"), server.get("/fn/web").expect(200).body).unwrap();
    fs::remove_file(folder.join("hearth.toml")).unwrap();
    let deployed = server.deploy_folder(&folder);
    assert!(deployed.stderr.contains("npm ci") && deployed.stderr.contains("listens on 3000"), "{deployed:?}");
    assert_eq!(server.get("/fn/web").expect(200).json(), "production");
    assert_is_copied_as_it_runs(&server, "web");

    server.cli(&["new", "node", "starter"]).success();
    server.cli(&["deploy", "starter"]).success();
    assert_is_copied_as_it_runs(&server, "starter");
    let numbers = ["a", "b"]
        .map(|name| server.send("GET /fn/starter?name=x", &[("Hearth-Session", name)], b"").expect(200).json());
    assert!(numbers[0]["message"] == "Hello, x!" && numbers[0] != numbers[1], "{numbers:?}");
}

#[test]
fn up_deploys_again_on_each_save_and_outlasts_a_bad_one() {
    let mut server = unstarted();
    let settings = |word: &str| format!("protocol = 'stdio'\ncommand = 'echo {word}'");
    let file = server.folder("live", &[("hearth.toml", &settings("one"))]).join("hearth.toml");
    server.start_with(&["up", "--watch", "functions/live"]);
    for (saves, text, answer) in
        [(1, None, "one\n"), (2, Some("wrong".into()), "one\n"), (3, Some(settings("two")), "two\n")]
    {
        text.into_iter().for_each(|text| fs::write(&file, text).unwrap());
        eventually(|| server.log(), |log| log.matches("watching for changes").count() >= saves);
        assert_eq!(server.get("/fn/live").expect(200).text(), answer);
    }
}
