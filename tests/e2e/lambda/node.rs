//! Node handlers. Most tests run under both Hearth's runtime and AWS's, which must behave alike.

use std::sync::Arc;

use super::*;
use crate::observability::await_log;

const CODE: (&str, &str) = ("lib/index.cjs", include_str!("index.cjs"));
/// The functions whose handler takes a callback, one under each runtime.
const WITH_CALLBACK: [&str; 2] = ["own-callback", "aws-callback"];
/// The functions whose handler streams, one under each runtime.
const STREAMING: [&str; 2] = ["own-stream", "aws-stream"];

fn deploy_under_hearths_runtime(server: &Server, name: &str, handler: &str) {
    let settings = format!("handler = '{handler}'\npool.warm = 0");
    server.deploy_folder(&server.folder(name, &[CODE, ("hearth.toml", &settings)])).success();
}

fn deploy_under_aws_runtime(server: &Server, name: &str, handler: &str) {
    let start = "import('./dist/index.mjs').then((ric) => ric.run('/app', process.argv[1]))";
    let settings = format!("protocol = 'lambda'\ncommand = ['node', '-e', \"{start}\", '{handler}']\npool.warm = 0");
    let folder = server.folder(name, &[CODE, ("hearth.toml", &settings)]);
    copy_into(&folder, &Path::new(&test_tools()).join("node_modules/aws-lambda-ric/dist"));
    server.deploy_folder(&folder).success();
}

/// The server, once all four functions are deployed to it.
static DEPLOYED: Shared<Arc<Server>> = Shared::new(|| {
    let server = SERVER.get();
    for ([own, aws], handler) in [(WITH_CALLBACK, "lib/index.nested.callback"), (STREAMING, "lib/index.streams")] {
        deploy_under_hearths_runtime(&server, own, handler);
        deploy_under_aws_runtime(&server, aws, handler);
    }
    server
});

#[test]
fn a_callbacks_result_is_sent_once_the_event_loop_is_empty() {
    let server = DEPLOYED.get();
    for function in WITH_CALLBACK {
        assert_eq!(server.get(&format!("/fn/{function}/path")).expect(200).json(), json!([function, "/path"]));
    }
}

#[test]
fn a_callbacks_error_gives_a_502() {
    let server = DEPLOYED.get();
    for function in WITH_CALLBACK {
        let reply = server.send(&format!("POST /fn/{function}"), &[("Content-Type", "text/plain")], b"as asked");
        reply.expect_error(502, "function_failed", "RangeError: as asked");
    }
}

#[test]
fn a_stream_needs_no_head() {
    let server = DEPLOYED.get();
    for function in STREAMING {
        assert_eq!(server.get(&format!("/fn/{function}/bare")).expect(200).text(), "bare");
    }
}

#[test]
fn an_error_before_a_stream_begins_gives_a_502() {
    let server = DEPLOYED.get();
    for function in STREAMING {
        server.get(&format!("/fn/{function}/early")).expect_error(502, "function_failed", "at once");
    }
}

/// Reads a stream's head and first chunk while the handler waits, and then lets the handler go on.
fn read_first_half(server: &Server, function: &str, path: &str) -> Wire {
    // Only a session's sandbox takes the command below.
    let headers = [("X-API-Key", &*server.key), ("Hearth-Session", path)];
    let mut wire = server.wire();
    let head = wire.send_head(&format!("GET /fn/{function}/{path}"), &headers).head().expect(201);
    assert_eq!(head.header("x-thing"), "kept");
    assert_eq!(head.header("set-cookie"), "a=1");
    assert_eq!(wire.chunk().unwrap(), b"first");
    server.run(&Sandbox(head.header("hearth-sandbox").into()), "touch /tmp/go");
    wire
}

#[test]
fn a_stream_arrives_as_it_is_written() {
    let server = DEPLOYED.get();
    for function in STREAMING {
        let mut wire = read_first_half(&server, function, "whole");
        assert_eq!(wire.chunk().unwrap(), b"second");
        assert_eq!(wire.chunk().unwrap(), b"");
    }
}

#[test]
fn an_error_during_a_stream_breaks_it_off() {
    let server = DEPLOYED.get();
    for function in STREAMING {
        let mut wire = read_first_half(&server, function, "late");
        assert!(wire.chunk().is_err());
        await_log(&server, function, "the response was cut off");
        await_log(&server, function, "halfway");
    }
}

const ES_MODULE: (&str, &str) = ("index.mjs", "const loaded = await 7; export const handler = async () => loaded");

#[test]
fn a_handler_may_be_an_es_module_that_awaits() {
    let server = DEPLOYED.get();
    let project = Project::new(&server, "module");
    project.deploy("handler = 'index.handler'", &[ES_MODULE]).success();
    assert_eq!(project.get("").expect(200).text(), "7");
}

#[test]
fn a_handler_that_is_not_exported_fails_the_deploy() {
    let deployed = Project::new(&DEPLOYED.get(), "unexported").deploy("handler = 'index.other'", &[ES_MODULE]);
    deployed.failure(1, "exports no function other");
}
