//! Lambda handlers, under AWS's own runtimes and Hearth's for Node.

use std::path::{Path, PathBuf};
use std::process::Command;

use hearth_harness::eventually;
use serde_json::json;

use crate::*;

const NODE: &str = include_str!("index.cjs");

fn deploy(server: &Server, settings: &str, files: &[(&str, &str)]) -> Output {
    deploy_with(server, settings, files, &[])
}

/// `copied` are files and folders of this machine.
fn deploy_with(server: &Server, settings: &str, files: &[(&str, &str)], copied: &[PathBuf]) -> Output {
    let folder = server.folder("it", &[files, &[("hearth.toml", settings)]].concat());
    for path in copied {
        Output::of(Command::new("cp").arg("-r").arg(path).arg(&folder)).success();
    }
    server.deploy_folder(&folder)
}

#[test]
fn a_python_handler_needs_only_its_name_and_has_snapstarts_hooks() {
    let mut server = started();
    let app = include_str!("app.py");
    server
        .allow_warning("the handler failed")
        .allow_warning("exited with code 3")
        .allow_warning("did not answer within");
    server.allow_warning("starts the program again").allow_warning("over 16MiB");
    server.cli(&["new", "lambda", "starter"]).success();
    server.cli(&["deploy", "starter"]).success();
    assert_eq!(server.get("/fn/starter/?name=you").expect(200).json()["message"], "Hello, you!");
    server.cli(&["function", "rm", "starter"]).success();

    let settings = format!("handler = 'app.handler'\n{UNUSED}");
    for (more, code, cause) in [
        ("", "import nothing_like_it", "No module named 'nothing_like_it'"),
        ("", &format!("{app}\nregister_after_restore(lambda: 1 / 0)"), "a restore hook failed: ZeroDivisionError"),
        ("warmup = ['/']", app, "line 3: a Lambda runtime's snapshot"),
        ("command = 'true'", app, "in place of `command`"),
    ] {
        deploy(&server, &format!("{settings}{more}"), &[("app.py", code)]).failure(1, cause);
    }
    deploy(&server, &settings, &[("app.py", app)]).success();
    let call = |line: &str, eval: &str, headers: &[(&str, &str)], body: &[u8]| {
        server.send(line, &[headers, &[("X-Eval", eval)]].concat(), body)
    };
    let eval = |eval: &str| call("GET /fn/it", eval, &[], b"");
    let stories = [(); 2].map(|()| eval("story").expect(200).json());
    assert_eq!([&stories[0][0], &stories[0][1]], ["loaded", "before"]);
    assert_ne!(stories[0][2], stories[1][2]);

    let headers = [("Cookie", "a=1; b=2"), ("X-Twice", "1"), ("X-Twice", "2")];
    let reply = call("PUT /fn/it/a%20b?x=1&x=%C3%A9+2", "[event, context.aws_request_id]", &headers, b"\xff");
    let event = &reply.json()[0];
    assert_eq!(reply.json()[1], reply.header("hearth-invocation"));
    let seen = ["rawPath", "cookies", "queryStringParameters", "body", "isBase64Encoded"].map(|name| &event[name]);
    assert_eq!(json!(seen), json!(["/a%20b", ["a=1", "b=2"], {"x": "1,é 2"}, "/w==", true]));
    assert_eq!([&event["headers"]["x-twice"], &event["requestContext"]["http"]["method"]], ["1,2", "PUT"]);
    let mirror = "{**event, 'statusCode': 206, 'headers': {}, 'cookies': ['a=1', 'b=2']}";
    let largest = vec![0xfe; 6 << 20];
    let reply = call("POST /fn/it", mirror, &[], &largest).expect(206);
    assert!(reply.body == largest && reply.all("set-cookie") == ["a=1", "b=2"]);
    call("POST /fn/it", "1", &[], &[&largest[..], b"!"].concat()).expect_error(413, "too_large", "of a Lambda handler");
    // With its quotes, the first is 16 MiB.
    eval("'a' * ((16 << 20) - 2)").expect(200);
    eval("'a' * ((16 << 20) - 1)").expect_error(502, "function_failed", "over 16MiB");
    eval("{}['nothing']").expect_error(502, "function_failed", "KeyError: 'nothing'");
    eval("os._exit(3)").expect_error(502, "function_failed", "exited with code 3");

    // A session keeps its runtime through errors and wakes, and gets a new one after a timeout.
    deploy(&server, &format!("{settings}timeout = '5s'"), &[("app.py", app)]).success();
    let in_session = |eval: &str| call("GET /fn/it", eval, &[("Hearth-Session", "a")], b"");
    let session = Sandbox(in_session("next(counter)").expect(200).header("hearth-sandbox").into());
    in_session("1 / 0").expect_error(502, "function_failed", "ZeroDivisionError");
    server.act(&session, "suspend");
    assert_eq!(in_session("[next(counter), len(story)]").expect(200).json(), json!([1, 3]));
    in_session("time.sleep(600)").expect_error(504, "timeout", "");
    eventually(|| in_session("next(counter)"), |reply| reply.status == 200 && reply.json().as_u64() < Some(2));
}

fn node_works(server: &Server, copied: &[PathBuf], settings: impl Fn(&str) -> String) {
    let deploy = |handler| deploy_with(server, &settings(handler), &[("lib/index.cjs", NODE)], copied).success();
    deploy("lib/index.nested.callback");
    assert_eq!(server.get("/fn/it/path").expect(200).json(), json!(["it", "/path"]));
    let failed = server.send("POST /fn/it", &[("Content-Type", "text/plain")], b"as asked");
    failed.expect_error(502, "function_failed", "RangeError: as asked");

    deploy("lib/index.streams");
    assert_eq!(server.get("/fn/it/bare").expect(200).text(), "bare");
    server.get("/fn/it/early").expect_error(502, "function_failed", "at once");
    for (path, is_whole) in [("whole", true), ("late", false)] {
        let mut wire = server.wire();
        let head = wire
            .send_head(&format!("GET /fn/it/{path}"), &[("X-API-Key", &server.key), ("Hearth-Session", path)])
            .head();
        assert_eq!((head.status, head.header("x-thing"), head.header("set-cookie")), (201, "kept", "a=1"));
        assert_eq!(wire.chunk().unwrap(), b"first");
        server.run(&Sandbox(head.header("hearth-sandbox").into()), "touch /tmp/go");
        let rest = wire.chunk().and_then(|second| Ok([second, wire.chunk()?].concat()));
        assert_eq!(rest.ok(), is_whole.then(|| b"second".to_vec()));
    }
    eventually(
        || server.cli(&["logs", "it"]).success(),
        |log| log.contains("the response was cut off") && log.contains("halfway"),
    );
}

#[test]
fn a_node_handler_needs_only_its_name_and_may_stream() {
    let mut server = started();
    node_works(server.allow_warning("cut off").allow_warning("the handler failed"), &[], |handler| {
        format!("handler = '{handler}'\npool.warm = 0")
    });
    let module = [("index.mjs", "const loaded = await 7; export const handler = async () => loaded")];
    deploy(&server, "handler = 'index.handler'", &module).success();
    assert_eq!(server.get("/fn/it").expect(200).text(), "7");
    deploy(&server, "handler = 'index.other'", &module).failure(1, "exports no function other");
}

#[test]
fn the_official_runtimes_for_node_and_rust_run_unchanged() {
    let mut server = started();
    let runtime = Path::new(&test_tools()).join("node_modules/aws-lambda-ric/dist");
    let start = "import('./dist/index.mjs').then((ric) => ric.run('/app', process.argv[1]))";
    node_works(server.allow_warning("cut off").allow_warning("the handler failed"), &[runtime], |handler| {
        format!("protocol = 'lambda'\ncommand = ['node', '-e', \"{start}\", '{handler}']\npool.warm = 0")
    });

    let program = Path::new(env!("CARGO_BIN_EXE_hearth")).with_file_name("examples/lambda");
    deploy_with(&server, "protocol = 'lambda'\ncommand = ['./lambda']", &[], &[program]).success();
    server.get("/fn/it/fail").expect_error(502, "function_failed", "as asked");
    assert_eq!(server.get("/fn/it/path").expect(201).json(), json!(["/path", "it"]));
}
