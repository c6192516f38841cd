//! The starter of `hearth new agent`, which calls a language model with an injected key.

use std::fs;

use hearth_harness::Shared;

use super::SERVER;
use crate::outside::{SECRET, set_secret};
use crate::*;

/// What one session of the agent answered. The mock model replies with the number of messages that it was sent.
struct Conversation {
    before_the_key_was_set: String,
    first_reply: String,
    reply_after_a_suspend: String,
    key_that_the_model_got: String,
}

static CONVERSATION: Shared<Conversation> = Shared::new(|| {
    let (server, internet) = &*SERVER.get();
    server.cli(&["new", "agent", "agent"]).success();
    let path = server.root.path().join("agent/hearth.toml");
    let settings = fs::read_to_string(&path).unwrap();
    fs::write(&path, settings.replace("api.anthropic.com", "model.mock.test")).unwrap();
    server.cli(&["deploy", "agent"]).success();
    let say_hello = || server.cli(&["invoke", "agent", "--session", "ann", "-d", "Hello"]);

    let before_the_key_was_set = say_hello().stdout;
    set_secret(server, "model-key", SECRET);
    let first_reply = say_hello().success();
    server.cli(&["sandbox", "suspend", "agent/ann"]).success();
    let reply_after_a_suspend = say_hello().success();

    let key_that_the_model_got = internet["model"].last().headers["x-api-key"].to_str().unwrap().into();
    Conversation { before_the_key_was_set, first_reply, reply_after_a_suspend, key_that_the_model_got }
});

#[test]
fn the_agent_says_how_to_set_its_key() {
    assert_contains(&CONVERSATION.get().before_the_key_was_set, "hearth secret set");
}

#[test]
fn the_agent_keeps_its_conversation_across_a_suspend() {
    let conversation = CONVERSATION.get();
    assert_eq!(conversation.first_reply, "{\"reply\": \"I have 1\"}\n");
    assert_eq!(conversation.reply_after_a_suspend, "{\"reply\": \"I have 3\"}\n");
}

#[test]
fn the_gateway_gives_the_model_the_agents_key() {
    assert_eq!(CONVERSATION.get().key_that_the_model_got, SECRET);
}
