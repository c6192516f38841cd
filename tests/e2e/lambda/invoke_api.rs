//! Lambda's Invoke API, as boto3 uses it with the variables of `hearth env aws`.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_harness::{Cluster, S3Server, eventually};

use super::*;

const NODE_HANDLER: &str = "exports.streams = awslambda.streamifyResponse(async (event, stream, context) => {
  if (event.fail === 'early') throw new RangeError('at once');
  stream.write(context.clientContext?.custom.word ?? 'first');
  await new Promise((resolve) => setTimeout(resolve, 100));
  if (event.fail === 'late') throw new TypeError('halfway');
  stream.end(' second');
});";

/// The server, once the functions `events` and `event-stream` are deployed to it.
static DEPLOYED: Shared<Arc<Server>> = Shared::new(|| {
    let server = SERVER.get();
    deploy_events(&server, "events", "");
    let files = [("index.js", NODE_HANDLER), ("hearth.toml", "handler = 'index.streams'")];
    server.deploy_folder(&server.folder("event-stream", &files)).success();
    server
});

fn deploy_events(server: &Server, name: &str, more_settings: &str) {
    let settings = format!("handler = 'events.handler'\n{more_settings}");
    let files = [("events.py", include_str!("events.py")), ("hearth.toml", &settings)];
    server.deploy_folder(&server.folder(name, &files)).success();
}

/// The environment of a client that has the credentials of one key.
struct Client(BTreeMap<String, String>);

impl Client {
    fn of_key(server: &Server, key: &str) -> Self {
        let mut command = server.command(&["env", "aws", "--json"]);
        Self(serde_json::from_str(&Output::of(command.env("HEARTH_API_KEY", key)).success()).unwrap())
    }

    fn of_operator() -> Self {
        let server = DEPLOYED.get();
        Self::of_key(&server, &server.key)
    }

    /// Returns the client of a new key that may invoke only `function`, and that key's id.
    fn limited_to(function: &str) -> (Self, String) {
        let key = DEPLOYED.get().api("POST /keys", json!({"functions": [function]})).expect(201).json();
        (Self::of_key(&DEPLOYED.get(), key["api_key"].as_str().unwrap()), key["id"].as_str().unwrap().into())
    }

    /// Returns the value of an expression in `invoke_api.py`.
    fn eval(&self, expression: &str) -> Value {
        // Without this variable, boto3 would call AWS itself.
        assert!(self.0["AWS_ENDPOINT_URL_LAMBDA"].starts_with("http://127.0.0.1:"));
        let mut python = Command::new(format!("{}/bin/python", test_tools()));
        python.env_clear().envs(&self.0).args(["-c", include_str!("invoke_api.py"), expression]);
        serde_json::from_str(&Output::of(&mut python).success()).unwrap()
    }
}

/// Evaluates an expression with the operator's credentials.
fn boto3(expression: &str) -> Value {
    Client::of_operator().eval(expression)
}

#[track_caller]
fn assert_refused(answer: &Value, exception: &str, words: &str) {
    assert_eq!(answer["refused"], exception, "{answer}");
    assert_contains(answer["message"].as_str().unwrap(), words);
}

/// Waits until the queued invocation of an answer has the given state, and returns that invocation.
fn await_state(answer: &Value, state: &str) -> Value {
    let target = format!("/v1/invocations/{}", answer["id"].as_str().unwrap());
    eventually(|| DEPLOYED.get().get(&target).expect(200).json(), |invocation| invocation["state"] == state)
}

#[test]
fn the_event_and_the_result_pass_unchanged() {
    let event = json!({"statusCode": 404, "Records": [{"body": "é"}]});
    let answer = boto3(&format!("invoke('events', {event})"));
    assert_eq!([&answer["result"], &answer["error"]], [&event, &Value::Null]);
}

#[test]
fn a_missing_payload_is_an_empty_object() {
    assert_eq!(boto3("json.load(client.invoke(FunctionName='events')['Payload'])"), json!({}));
}

#[test]
fn a_function_can_be_named_by_its_arn() {
    assert_eq!(boto3("invoke('arn:aws:lambda:eu-west-1:123456789012:function:events:$LATEST', 7)")["result"], 7);
}

#[test]
fn a_handler_sees_its_own_name_and_the_requests_id() {
    let answer = boto3(r#"invoke('events', {'eval': '[os.environ["_HANDLER"], context.aws_request_id]'})"#);
    assert_eq!(answer["result"], json!(["events.handler", answer["id"]]));
}

#[test]
fn a_handlers_error_comes_whole_with_the_status_200() {
    let answer = boto3("invoke('events', {'eval': '1 / 0'})");
    assert_eq!([&answer["status"], &answer["error"]], [&json!(200), &json!("Unhandled")]);
    assert_eq!(answer["result"]["errorType"], "ZeroDivisionError");
    assert!(answer["result"]["stackTrace"].is_array(), "{answer}");
}

#[test]
fn a_crash_is_an_error_of_the_function_so_that_no_client_retries() {
    deploy_events(&DEPLOYED.get(), "crashing", "");
    let answer = boto3("invoke('crashing', {'eval': 'os._exit(3)'})");
    assert_eq!(answer["error"], "Unhandled", "{answer}");
    assert_contains(&answer["result"]["errorMessage"].to_string(), "exited with code 3");
}

#[test]
fn a_runtime_that_exits_after_an_error_does_not_fail_the_next_event() {
    // The listener makes the exit slow, so that the next event is sure to arrive before it.
    let code = "process.on('exit', () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1000));
        exports.run = async (event) => event || new Promise(() => Promise.reject(new Error('stray')));";
    let server = DEPLOYED.get();
    let files = [("index.js", code), ("hearth.toml", "handler = 'index.run'\npool = { warm = 1, max = 1 }")];
    server.deploy_folder(&server.folder("rejecting", &files)).success();
    let answers = boto3("[invoke('rejecting', event)['result'] for event in (0, 7)]");
    assert_eq!([&answers[0]["errorMessage"], &answers[1]], [&json!("stray"), &json!(7)]);
}

#[test]
fn a_timeout_is_an_error_of_the_function() {
    deploy_events(&DEPLOYED.get(), "hasty", "timeout = '1s'");
    assert_eq!(boto3("invoke('hasty', {'eval': 'time.sleep(600)'})")["result"]["errorType"], "Sandbox.Timedout");
}

#[test]
fn the_log_has_the_output_of_one_invocation_alone() {
    deploy_events(&DEPLOYED.get(), "talkative", "pool = { warm = 1, max = 1 }");
    // Every other call asks for no log, and so prints as soon as it has the sandbox.
    let call = "lambda n: invoke('talkative', {'eval': f'print({n})'}, LogType='None' if n % 2 else 'Tail')['log']";
    let logs = boto3(&format!("in_parallel({call}, range(40))[::2]"));
    assert_eq!(logs, json!(Vec::from_iter((0..40).step_by(2).map(|number| format!("{number}\n")))));
}

#[test]
fn the_client_context_reaches_handlers_in_both_languages() {
    let context = BASE64_STANDARD.encode(r#"{"custom": {"word": "é"}}"#);
    let python =
        boto3(&format!("invoke('events', {{'eval': 'context.client_context.custom'}}, ClientContext='{context}')"));
    assert_eq!(python["result"], json!({"word": "é"}));
    assert_eq!(boto3(&format!("stream('event-stream', {{}}, ClientContext='{context}')"))["text"], "é second");
}

#[test]
fn a_queued_event_reaches_its_handler_unchanged() {
    let answer = boto3("invoke('events', {'eval': '6 * 7'}, InvocationType='Event')");
    assert_eq!(answer["status"], 202);
    assert_eq!(await_state(&answer, "succeeded")["response"]["body"], "42");
}

#[test]
fn a_queued_event_whose_handler_fails_is_tried_again() {
    deploy_events(&DEPLOYED.get(), "failing", "retry = { attempts = 2, backoff = '1s' }");
    let answer = boto3("invoke('failing', {'eval': '1 / 0'}, InvocationType='Event')");
    let failed = await_state(&answer, "failed");
    assert_eq!(failed["attempts"], 2);
    assert_contains(&failed["error"].to_string(), "ZeroDivisionError");
}

#[test]
fn a_dry_run_only_checks_the_request() {
    deploy_events(&DEPLOYED.get(), "dry", "pool = { warm = 1, max = 1 }");
    assert_eq!(boto3(r#"invoke('dry', {'eval': 'os.mkdir("/tmp/ran")'}, InvocationType='DryRun')"#)["status"], 204);
    assert_eq!(boto3(r#"invoke('dry', {'eval': 'os.path.exists("/tmp/ran")'})"#)["result"], false);
}

#[test]
fn a_streamed_result_ends_with_a_completion() {
    assert_eq!(boto3("stream('event-stream', {})"), json!({"text": "first second"}));
}

#[test]
fn an_error_before_a_stream_is_in_its_completion() {
    assert_eq!(boto3("stream('event-stream', {'fail': 'early'})")["ErrorCode"], "RangeError");
}

#[test]
fn an_error_during_a_stream_is_in_its_completion() {
    let answer = boto3("stream('event-stream', {'fail': 'late'})");
    assert_eq!(answer["text"], "first");
    assert_contains(&answer["ErrorDetails"].to_string(), "TypeError: halfway");
}

#[test]
fn a_caller_of_a_url_cannot_send_a_raw_event() {
    let reply =
        DEPLOYED.get().send("POST /fn/events", &[("Hearth-Lambda-Invocation-Type", "Event")], br#"{"eval": "7"}"#);
    assert_eq!(reply.expect(200).json()["rawPath"], "/");
}

#[test]
fn another_orgs_function_is_not_found() {
    let org = DEPLOYED.get().api("POST /orgs", json!({"name": "stranger"})).expect(201).json();
    let answer = Client::of_key(&DEPLOYED.get(), org["api_key"].as_str().unwrap()).eval("invoke('events', {})");
    assert_refused(&answer, "ResourceNotFoundException", "events");
}

#[test]
fn a_qualifier_is_refused_by_name() {
    assert_refused(&boto3("invoke('events', {}, Qualifier='live')"), "ResourceNotFoundException", "\"live\"");
}

#[test]
fn a_payload_must_be_json() {
    let answer = boto3("client.invoke(FunctionName='events', Payload='{')");
    assert_refused(&answer, "InvalidRequestContentException", "not JSON");
}

#[test]
fn the_rest_of_lambdas_api_is_refused() {
    assert_refused(&boto3("client.list_functions()"), "UnknownOperationException", "only Invoke");
}

#[test]
fn a_draining_host_forwards_a_signed_request() {
    let cluster = Cluster::<2>::unstarted(unstarted(), S3Server::started()).start();
    let [near, far] = &cluster.hosts;
    let files = [("index.js", NODE_HANDLER), ("hearth.toml", "handler = 'index.streams'")];
    near.deploy_folder(&near.folder("moving", &files)).success();
    far.cli(&["node", "drain", &far.node()]).success();

    let client = Client::of_key(far, &near.key);
    let call = "client.invoke(FunctionName='moving')['ResponseMetadata']['HTTPHeaders']['hearth-node']";
    eventually(|| client.eval(call), |node| *node == near.node());
}

#[test]
fn a_wrong_secret_is_refused() {
    let mut client = Client::of_operator();
    client.0.insert("AWS_SECRET_ACCESS_KEY".into(), "wrong".into());
    assert_refused(&client.eval("invoke('events', {})"), "AccessDeniedException", "hearth env aws");
}

#[test]
fn credentials_end_with_their_key() {
    let (client, key_id) = Client::limited_to("events");
    assert_eq!(client.eval("invoke('events', 7)")["result"], 7);
    DEPLOYED.get().cli(&["key", "revoke", &key_id]).success();
    assert_refused(&client.eval("invoke('events', 7)"), "AccessDeniedException", "valid key");
}

#[test]
fn a_limited_key_invokes_only_its_functions() {
    let answer = Client::limited_to("events").0.eval("invoke('event-stream', {})");
    assert_refused(&answer, "AccessDeniedException", "may only invoke events");
}

#[test]
fn a_limited_key_reads_no_log() {
    let answer = Client::limited_to("events").0.eval("invoke('events', {}, LogType='Tail')");
    assert_refused(&answer, "AccessDeniedException", "may not read logs");
}

#[test]
fn a_limited_key_cannot_imitate_a_trigger() {
    deploy_events(&DEPLOYED.get(), "scheduled", "[[schedule]]\ncron = '0 0 29 2 *'");
    let answer = Client::limited_to("scheduled").0.eval("invoke('scheduled', {})");
    assert_refused(&answer, "AccessDeniedException", "a key of the whole org");
}
