//! Each sender's signature is checked over the raw bytes, before any sandbox starts.

use super::*;

/// Returns the settings of a public function with a webhook of every scheme.
fn all_webhooks() -> String {
    let hmac = "header = 'X-Sig'\nalgorithm = 'sha512'\nencoding = 'base64'\nprefix = 'sig '\nid_header = 'id'";
    let others = SCHEMES.map(|scheme| webhook(scheme, "")).concat();
    format!("public = true\npool.warm = 0\n{}{others}", webhook("hmac", hmac))
}

/// Deliveries that must not reach the function.
mod refused {
    use super::*;

    /// A server that was deployed with no secret, and then got the secret `old`.
    struct Refusing {
        server: Server,
        deploy: Output,
        delivery_without_secret: Reply,
    }

    static REFUSING: Shared<Refusing> = Shared::new(|| {
        let mut server = started();
        let deploy = server.allow_warning("no usable secret").deploy(&all_webhooks());
        let delivery_without_secret = Event::new("github", "1").signed(OLD).send(&server);
        set_secret(&server, "old", OLD);
        server.await_warm("probe", 0);
        Refusing { server, deploy, delivery_without_secret }
    });

    /// Returns what `send` gets from the server, after asserting that no sandbox started and nothing was queued.
    fn without_effect(send: impl Fn(&Server) -> Reply) -> Reply {
        let server = &REFUSING.get().server;
        let reply = send(server);
        assert_eq!(server.sandboxes(), [""; 0]);
        assert_eq!(server.get("/v1/invocations").json()["items"], json!([]));
        reply
    }

    #[track_caller]
    fn assert_refused(event: &Event, words: &str) {
        without_effect(|server| event.send(server)).expect_error(401, "unauthorized", words);
    }

    #[test]
    fn a_deploy_shows_each_webhooks_url() {
        assert_contains(&REFUSING.get().deploy.stdout, "/hooks/probe/stripe");
    }

    #[test]
    fn a_deploy_warns_of_a_secret_that_does_not_exist() {
        assert_contains(&REFUSING.get().deploy.stderr, "the webhook slack: there is no secret \"old\"");
    }

    #[test]
    fn a_webhook_without_any_secret_returns_503() {
        REFUSING.get().delivery_without_secret.expect_error(503, "unavailable", "no usable secret");
    }

    #[test]
    fn an_unsigned_delivery_is_refused() {
        for scheme in SCHEMES {
            assert_refused(&Event::new(scheme, "1"), "is missing");
        }
    }

    #[test]
    fn a_signature_by_another_secret_is_refused() {
        for scheme in SCHEMES {
            assert_refused(&Event::new(scheme, "1").signed(WRONG), "does not match");
        }
    }

    #[test]
    fn a_body_with_other_white_space_is_refused() {
        for scheme in SCHEMES {
            let mut event = Event::new(scheme, "1").signed(OLD);
            event.body = event.body.replace('\t', " ");
            assert_refused(&event, "does not match");
        }
    }

    #[test]
    fn a_timestamp_that_is_far_off_is_refused() {
        // GitHub signs no timestamp.
        for scheme in ["stripe", "slack", "standard"] {
            for age_seconds in [400, -400] {
                assert_refused(&Event::new(scheme, "1").signed_earlier(age_seconds, &[OLD]), "300 s are allowed");
            }
        }
        await_log(&REFUSING.get().server, "probe", "the webhook stripe refused a delivery: the timestamp");
    }

    #[test]
    fn a_standard_signature_covers_the_id() {
        assert_refused(&Event::new("standard", "1").signed(OLD).with_header("webhook-id", "2"), "does not match");
    }

    #[test]
    fn hearth_answers_slacks_challenge_itself() {
        let fields = r#""type": "url_verification", "challenge": "<b>\"","#;
        let challenge = Event::with_fields("slack", "", fields).signed(OLD);
        assert_eq!(without_effect(|server| challenge.send(server)).expect(200).json(), json!({"challenge": "<b>\""}));
    }

    #[test]
    fn hearth_answers_a_standard_challenge_itself() {
        let header = "webhook-challenge-response";
        let by_the_library = Event { body: "abc".into(), ..Event::new("challenge", "") }.signed(OLD);
        let challenge = Event::new("standard", "").with_header("webhook-challenge", "abc");
        let reply = without_effect(|server| challenge.send(server)).expect(204);
        assert_eq!(reply.header(header), by_the_library.headers[header]);
    }

    #[test]
    fn a_public_call_cannot_reach_a_webhooks_path_by_any_spelling() {
        for line in ["POST /fn/probe/in/github", "POST /fn/probe/x/../IN//%73lack/"] {
            let reply = without_effect(|server| server.wire().exchange(line, &[], b""));
            reply.expect_error(401, "unauthorized", "a webhook has this path");
        }
    }

    #[test]
    fn a_delivery_must_name_one_of_several_webhooks() {
        let reply = without_effect(|server| server.wire().exchange("POST /hooks/probe", &[], b""));
        reply.expect_error(404, "not_found", "name one of its webhooks");
    }
}

/// Deliveries that reach the function. The server has both secrets, as in the middle of a rotation.
mod taken {
    use super::*;

    static SERVER: Shared<Server> = Shared::new(|| {
        let server = started();
        set_secret(&server, "old", OLD);
        set_secret(&server, "new", NEW);
        server.deploy(&all_webhooks()).success();
        server
    });

    /// Returns an event of the scheme `hmac`, which has a wrong signature and then one by openssl.
    fn hmac_event(id: &str) -> Event {
        let event = Event::new("hmac", id);
        let openssl = format!("printf %s \"$0\" | openssl dgst -sha512 -hmac {NEW} -binary | base64 -w0");
        let signature = Output::of(Command::new("sh").args(["-c", &openssl, &event.body])).success();
        event.with_header("X-Sig", &format!("sig AAAA, sig {signature}"))
    }

    #[test]
    fn a_delivery_reaches_the_function_as_it_was_sent() {
        let server = SERVER.get();
        let mut events = SCHEMES.map(|scheme| Event::new(scheme, "whole").signed(OLD)).to_vec();
        events.push(hmac_event("whole"));
        for event in events {
            let seen = server.answer(&accepted(event.send(&server)));
            // The probe shows each byte as one character.
            let body: Vec<u8> = seen["body"].as_str().unwrap().chars().map(|byte| byte as u8).collect();
            assert_eq!(body, event.body.as_bytes());
            assert_eq!(seen["target"], format!("/in/{}", event.scheme));
            for (name, value) in &event.headers {
                assert_eq!(seen["headers"][name.to_lowercase()], json!([value]));
            }
            assert_eq!(seen["headers"]["hearth-trigger"], json!(["webhook"]));
            assert_eq!(seen["headers"]["hearth-webhook"], json!([event.scheme]));
        }
    }

    #[test]
    fn a_sender_cannot_choose_a_session() {
        let server = SERVER.get();
        let event = hmac_event("session").with_header("Hearth-Session", "forged");
        assert_eq!(server.answer(&accepted(event.send(&server)))["headers"]["hearth-session"], Value::Null);
    }

    #[test]
    fn an_event_that_is_signed_again_with_the_other_secret_is_the_same_delivery() {
        let server = SERVER.get();
        // Stripe and the standard allow several signatures, of which one must match.
        for (scheme, secrets) in
            [("github", &[NEW][..]), ("stripe", &[WRONG, NEW]), ("slack", &[NEW]), ("standard", &[WRONG, NEW])]
        {
            let event = Event::new(scheme, "twice");
            let id = accepted(event.signed(OLD).send(&server));
            server.answer(&id);
            assert_eq!(accepted(event.signed_earlier(9, secrets).send(&server)), id);
        }
    }

    #[test]
    fn the_id_header_identifies_a_delivery_of_the_scheme_hmac() {
        let server = SERVER.get();
        let event = hmac_event("twice");
        assert_eq!(accepted(event.send(&server)), accepted(event.send(&server)));
    }
}
