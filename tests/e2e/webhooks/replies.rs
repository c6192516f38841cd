//! Each sender is answered as its own documentation asks, by Hearth or by the function.

use super::*;

const FORM: &str = "application/x-www-form-urlencoded";
const TWILIO_URL: &str = "https://hooks.example.com/sms";

static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = unstarted();
    set_secret(server.set_variable("HEARTH_TRUSTED_PROXIES", "127.0.0.1").start(), "old", OLD);
    set_secret(&server, "new", NEW);
    let mut settings = ["standard", "slack", "linear", "shopify", "twilio"].map(|scheme| webhook(scheme, "")).concat();
    settings += &webhook("twilio", &format!("name = 'sms'\nurl = '{TWILIO_URL}'"));
    settings += &webhook("slack", "name = 'command'\nreply = 'function'\nsession = '{/team_id}-{/user_id}'");
    server.deploy(&format!("pool.warm = 0\n{settings}")).success();
    server
});

fn form(scheme: &'static str, id: &str, body: &str) -> Event {
    Event { body: body.into(), ..Event::new(scheme, id) }.with_header("Content-Type", FORM)
}

/// Returns a Twilio event that is signed for `url`. The signer takes the URL in place of an id.
fn for_twilio(url: &str, body: &str) -> Event {
    form("twilio", url, body).signed(OLD)
}

fn linear_event(id: &str, age_seconds: u64) -> Event {
    let sent_at = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() - u128::from(age_seconds) * 1000;
    Event::with_fields("linear", id, &format!(r#""webhookTimestamp": {sent_at},"#))
}

/// Asserts that a reply is a 200, and returns the id of the invocation that it acknowledges.
#[track_caller]
fn acknowledged(reply: Reply) -> String {
    reply.expect(200).header("hearth-invocation").into()
}

#[test]
fn svixs_headers_are_read_as_the_standards() {
    let server = SERVER.get();
    let send = |age_seconds, secret| {
        Event::new("svix", "1").signed_earlier(age_seconds, &[secret]).send_to(&server, "standard")
    };
    assert_eq!(accepted(send(0, OLD)), accepted(send(9, NEW)));
    send(0, WRONG).expect_error(401, "unauthorized", "does not match");
}

#[test]
fn linear_gets_a_200_and_its_retry_is_the_same_delivery() {
    let server = SERVER.get();
    let send = |age_seconds| acknowledged(linear_event("1", age_seconds).signed(OLD).send(&server));
    assert_eq!(send(5), send(0));
}

#[test]
fn linears_timestamp_may_be_only_a_minute_off() {
    let reply = linear_event("old", 90).signed_earlier(90, &[OLD]).send(&SERVER.get());
    reply.expect_error(401, "unauthorized", "60 s are allowed");
}

#[test]
fn each_of_shopifys_subscriptions_to_an_event_is_a_delivery_of_its_own() {
    let server = SERVER.get();
    let event = Event::new("shopify", "1").signed(OLD).with_header("X-Shopify-Event-Id", "one event");
    let send = |id| acknowledged(event.with_header("X-Shopify-Webhook-Id", id).send(&server));
    let [first, repeated, second] = ["a", "a", "b"].map(send);
    assert_eq!(first, repeated);
    assert_ne!(first, second);
}

#[test]
fn linear_and_shopify_refuse_another_secret() {
    for event in [linear_event("2", 0), Event::new("shopify", "2")] {
        event.signed(WRONG).send(&SERVER.get()).expect_error(401, "unauthorized", "does not match");
    }
}

#[test]
fn twilio_gets_empty_twiml_and_its_retry_is_the_same_delivery() {
    let server = SERVER.get();
    let event = for_twilio(TWILIO_URL, "To=%2B1&Body=caf%C3%A9+%26+more&Empty=&Media=b&Media=a");
    let event = event.with_header("I-Twilio-Idempotency-Token", "1");

    let reply = event.send_to(&server, "sms");

    assert_eq!(reply.header("content-type"), "text/xml");
    assert!(reply.text().ends_with("<Response/>"));
    assert_eq!(acknowledged(reply), acknowledged(event.send_to(&server, "sms")));
}

#[test]
fn twilios_signature_covers_the_query_and_the_fields() {
    let server = SERVER.get();
    let event = for_twilio(&format!("{TWILIO_URL}?a=%2f"), "Body=hi");
    event.send_to(&server, "sms?a=%2f").expect(200);
    event.send_to(&server, "sms?a=1").expect_error(401, "unauthorized", TWILIO_URL);
    Event { body: "Body=bye".into(), ..event }.send_to(&server, "sms?a=%2f").expect_error(
        401,
        "unauthorized",
        "does not match",
    );
}

#[test]
fn by_default_twilios_url_is_the_one_that_it_called() {
    let server = SERVER.get();
    let event = for_twilio("https://proxy.test/hooks/probe/twilio", "Body=hi");
    let event = event.with_header("X-Forwarded-Proto", "https").with_header("X-Forwarded-Host", "proxy.test:443");
    event.send(&server).expect(200);
}

#[test]
fn twilios_json_is_covered_by_its_hash() {
    let server = SERVER.get();
    let query = format!("?bodySHA256={}", hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, b"{}")));
    let event = for_twilio(&format!("{TWILIO_URL}{query}"), "{}");
    event.send_to(&server, &format!("sms{query}")).expect(200);
    Event { body: "[]".into(), ..event }.send_to(&server, &format!("sms{query}")).expect_error(
        401,
        "unauthorized",
        "does not match",
    );
}

#[test]
fn a_slack_command_gets_an_empty_200() {
    let server = SERVER.get();
    let reply = form("slack", "1", "command=%2Flunch").signed(OLD).send(&server);
    assert_eq!(reply.text(), "");
    assert_eq!(server.answer(&acknowledged(reply))["body"], "command=%2Flunch");
}

#[test]
fn slacks_check_of_the_certificate_needs_no_signature() {
    let server = SERVER.get();
    assert_eq!(form("slack", "", "ssl_check=1&token=x").send_to(&server, "command").expect(200).text(), "");
    form("slack", "", "ssl_check=0&token=x").send_to(&server, "command").expect_error(
        401,
        "unauthorized",
        "is missing",
    );
}

#[test]
fn a_function_can_answer_a_verified_delivery_itself() {
    let server = SERVER.get();
    let event = form("slack", "2", "team_id=T1&user_id=U2");

    let seen = event.signed(OLD).send_to(&server, "command?a=1").expect(200).json();

    assert_eq!(seen["target"], "/in/slack?a=1");
    assert_eq!(seen["body"], event.body);
    for (name, value) in [("hearth-trigger", "webhook"), ("hearth-webhook", "command"), ("hearth-session", "T1-U2")] {
        assert_eq!(seen["headers"][name], json!([value]));
    }
    event.signed(WRONG).send_to(&server, "command").expect_error(401, "unauthorized", "does not match");
}
