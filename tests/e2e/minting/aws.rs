//! Requests to AWS, which the gateway signs again. MinIO checks the signatures, and moto stands in for STS.

use std::collections::BTreeMap;
use std::process::Command;

use hearth_harness::S3Server;

use super::*;

const SETTINGS: &str = "handler = 'main.handler'\ntimeout = '2m'\nmemory = '1GiB'\npool.warm = 0\ncredential = [
    { host = 's3.mock.test', secret = 'aws', aws = { service = 's3', region = 'us-east-1' } },
    { host = 'role.mock.test', aws = { service = 'dynamodb', region = 'us-east-1' } },
    { host = 'tables.mock.test', secret = 'aws', aws = { service = 'dynamodb', region = 'us-east-1' } },
]";

/// Prints the signature that botocore computes for the request in its arguments.
const BOTOCORE_SIGNER: &str = "
import json, sys
from botocore import auth, awsrequest, credentials
url, body, headers, key = sys.argv[1:]
request = awsrequest.AWSRequest('POST', url, json.loads(headers), body.encode())
request.context['timestamp'] = request.headers['x-amz-date']
signer = auth.SigV4Auth(credentials.Credentials('', key), 'dynamodb', 'us-east-1')
print(signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request))
";

/// A server with the function of `handler.py`.
struct Aws {
    server: Server,
    internet: Internet,
    secret_key: String,
    moto: Helper,
    _s3: S3Server,
}

static AWS: Shared<Aws> = Shared::new(|| {
    let s3 = S3Server::started();
    let mut server = unstarted();
    let moto = Helper::start(&server, &["moto_server", "-H", "127.0.0.1", "-p", "0"], "Running on http://");
    let mut internet = Internet::new(&server, &["tables", "role", "echo"]);
    internet.add_tls_in_front_of("s3", &s3.address);
    let variables = BTreeMap::from(s3.variables());
    for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"] {
        server.set_variable(name, &variables[name]);
    }
    server.set_variable("AWS_REGION", "us-east-1").set_variable("AWS_ENDPOINT_URL", format!("http://{}", moto.address));
    internet.connect(&mut server);

    let secret_key = variables["AWS_SECRET_ACCESS_KEY"].clone();
    let keys = json!({"Credentials": {"AccessKeyId": variables["AWS_ACCESS_KEY_ID"], "SecretAccessKey": secret_key}});
    set_secret(&server, "aws", &keys.to_string());
    server.cli(&["org", "set", "default", "--aws-role", "arn:aws:iam::123456789012:role/app"]).success();
    let folder = server.folder("app", &[("main.py", include_str!("handler.py")), ("hearth.toml", SETTINGS)]);
    server.deploy_folder(&folder).success();
    Aws { server, internet, secret_key, moto, _s3: s3 }
});

/// Runs a function of `handler.py`, and returns its result.
#[track_caller]
fn run(name: &str) -> Value {
    AWS.get().server.send("POST /fn/app", &[("Content-Type", "text/plain")], name.as_bytes()).expect(200).json()
}

/// Runs curl in a sandbox whose requests to `echo.mock.test` are signed for a service, with a session token.
fn curl_signed(service: &str, arguments: &str) -> String {
    let server = &AWS.get().server;
    let keys = json!({"AccessKeyId": "id", "SecretAccessKey": "unsent-key", "SessionToken": "the-session-token"});
    set_secret(server, "session", &keys.to_string());
    let rule = json!({"host": "echo.mock.test", "secret": "session", "aws": {"service": service, "region": "a"}});
    curl(server, &server.create_temporary(json!({"credentials": [rule]})), arguments)
}

#[test]
fn the_sandbox_holds_only_placeholders() {
    let [id, secret, token]: [Option<String>; 3] = serde_json::from_value(run("keys_in_environment")).unwrap();
    assert!(id.unwrap().starts_with("hearth-placeholder-") && secret.unwrap().starts_with("hearth-placeholder-"));
    assert_eq!(token, None);
}

#[test]
fn objects_with_odd_keys_are_stored_listed_and_read() {
    assert_eq!(run("odd_keys_that_fail"), json!([]));
}

#[test]
fn a_multipart_upload_reads_back_the_same() {
    assert_eq!(run("multipart"), json!({"parts": "3", "is_same": true}));
}

#[test]
fn an_upload_is_streamed() {
    assert_eq!(run("larger_than_the_gateway_buffers"), 40);
}

#[test]
fn an_object_keeps_its_length_and_its_coding() {
    assert_eq!(run("compressed_object_is_unchanged"), true);
}

#[test]
fn a_rule_without_a_secret_signs_under_the_orgs_role() {
    let Aws { internet, moto, .. } = &*AWS.get();
    run("under_the_role");

    let state = Wire::connect(&moto.address).exchange("GET /moto-api/data.json", &[], b"").expect(200).json();
    let assumed_role = &state["sts"]["AssumedRole"][0];
    let headers = internet["role"].last().headers;
    assert_eq!(headers["x-amz-security-token"], assumed_role["session_token"].as_str().unwrap());
    assert_contains(headers["authorization"].to_str().unwrap(), assumed_role["access_key_id"].as_str().unwrap());
}

#[test]
fn another_services_signature_covers_the_body_as_botocore_computes_it() {
    let Aws { internet, secret_key, .. } = &*AWS.get();
    run("another_service");
    let post = internet["tables"].inbox("a%20b").remove(0);
    let authorization = post.headers["authorization"].to_str().unwrap();
    let (_, signed) = authorization.split_once("SignedHeaders=").unwrap();
    let (names, signature) = signed.split_once(", Signature=").unwrap();
    let headers = BTreeMap::from_iter(names.split(';').map(|name| (name, post.headers[name].to_str().unwrap())));

    let mut botocore = Command::new(format!("{}/bin/python", test_tools()));
    let url = format!("https://tables.mock.test{}", post.path);
    botocore.args(["-c", BOTOCORE_SIGNER, &url, &post.body, &json!(headers).to_string(), secret_key]);
    assert_eq!(Output::of(&mut botocore).success().trim(), signature);
}

#[test]
fn an_objects_key_is_sent_as_it_is() {
    curl_signed("s3", "--path-as-is https://echo.mock.test/bucket//a/../%7Eb");
    assert_eq!(AWS.get().internet["echo"].saw("/bucket/"), ["GET /bucket//a/../%7Eb"]);
}

#[test]
fn a_session_token_is_hidden_from_a_response() {
    let echo = curl_signed("execute-api", "-d the-session-token https://echo.mock.test/echo");
    assert!(echo.starts_with("hearth-placeholder-"), "{echo}");
}

#[test]
fn a_body_with_signed_chunks_is_refused_with_advice() {
    let arguments = "-d a -H 'X-Amz-Content-SHA256: STREAMING-AWS4-HMAC-SHA256-PAYLOAD' https://echo.mock.test/";
    assert_contains(&curl_signed("s3", arguments), "turn off the SDK's payload signing");
}
