//! Secrets in AWS Secrets Manager, which moto stands in for on loopback.

use hearth_harness::{Helper, Seen};

use super::*;

const SERVERS_ACCOUNT: &str = "123456789012";
const ORGS_ACCOUNT: &str = "222222222222";

fn ask_moto(moto: &Helper, line: &str, headers: &[(&str, &str)], body: &str) -> Reply {
    let headers = [headers, &[("Host", &moto.address)]].concat();
    Wire::connect(&moto.address).exchange(line, &headers, body.as_bytes()).expect(200)
}

/// Creates the secret `team/key` in an account.
fn create_secret(moto: &Helper, account: &str, value: &str) {
    let headers = [
        ("X-Amz-Target", "secretsmanager.CreateSecret"),
        ("Content-Type", "application/x-amz-json-1.1"),
        ("Authorization", "AWS4-HMAC-SHA256 Credential=a/20300101/eu-west-1/secretsmanager/aws4_request"),
        ("X-Moto-Account-Id", account),
    ];
    ask_moto(moto, "POST /", &headers, &json!({"Name": "team/key", "SecretString": value}).to_string());
}

/// What a sandbox's calls printed, in this order, as its org got a role and lost it again.
struct Calls {
    before_role: String,
    connections_before_role: usize,
    with_role: String,
    request_with_role: Seen,
    with_absent_secret: String,
    assumed_role: Value,
    after_role: String,
}

static CALLS: Shared<Calls> = Shared::new(|| {
    let mut server = unstarted();
    let moto = Helper::start(&server, &["moto_server", "-H", "127.0.0.1", "-p", "0"], "Running on http://");
    create_secret(&moto, SERVERS_ACCOUNT, "the server's own");
    create_secret(&moto, ORGS_ACCOUNT, r#"{"token": "the org's"}"#);
    server.set_variable("AWS_ENDPOINT_URL", format!("http://{}", moto.address));
    server.set_variable("AWS_ACCESS_KEY_ID", "a").set_variable("AWS_SECRET_ACCESS_KEY", "b");
    server.set_variable("AWS_REGION", "eu-west-1").set_variable("AWS_EC2_METADATA_DISABLED", "true");
    let internet = Internet::new(&server, &["api", "other"]);
    internet.connect(&mut server);

    let present = "host=api.mock.test,secret=aws-sm:team/key#token";
    let absent = "host=other.mock.test,secret=aws-sm:absent";
    let id = server.cli(&["sandbox", "create", "--credential", present, "--credential", absent]).success();
    let sandbox = Sandbox(id.trim().into());
    let set_role = |role: &str| server.cli(&["org", "set", "default", "--aws-role", role]).success();

    let before_role = call_upstream(&server, &sandbox);
    let connections_before_role = internet["api"].connections();

    set_role(&format!("arn:aws:iam::{ORGS_ACCOUNT}:role/reader"));
    let with_role = call_upstream(&server, &sandbox);
    let request_with_role = internet["api"].last();
    let with_absent_secret = curl(&server, &sandbox, "https://other.mock.test");
    let assumed_role = ask_moto(&moto, "GET /moto-api/data.json", &[], "").json()["sts"]["AssumedRole"][0].take();

    set_role("none");
    let after_role = call_upstream(&server, &sandbox);
    server.delete(&sandbox);
    Calls {
        before_role,
        connections_before_role,
        with_role,
        request_with_role,
        with_absent_secret,
        assumed_role,
        after_role,
    }
});

#[test]
fn an_org_without_a_role_reads_no_secret() {
    let calls = CALLS.get();
    assert_contains(&calls.before_role, "needs the org's `aws_role`");
    assert_eq!(calls.connections_before_role, 0);
    assert_contains(&calls.after_role, "needs the org's `aws_role`");
}

#[test]
fn a_secret_is_read_under_the_orgs_role() {
    let calls = CALLS.get();
    assert_eq!(calls.with_role, "from upstream");
    assert_eq!(calls.request_with_role.headers["authorization"], "the org's");
}

#[test]
fn the_orgs_name_is_the_roles_external_id() {
    assert_eq!(CALLS.get().assumed_role["external_id"], "default");
}

#[test]
fn an_absent_secret_gives_the_error_of_aws() {
    assert_contains(&CALLS.get().with_absent_secret, "ResourceNotFoundException");
}
