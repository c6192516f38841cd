//! The limits on the values in a function's `hearth.toml`. Each is met exactly, and then passed by one.
#![allow(clippy::unwrap_used, reason = "a panic here is a failed test")]

use std::fs;
use std::path::Path;

use hearth_model::config::Project;

/// Reads a function that has these settings, and returns the error's message if they are refused.
fn check(settings: &str) -> Result<(), String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("main.py"), "").unwrap();
    fs::write(folder.path().join("hearth.toml"), settings).unwrap();

    let project = Project::read(folder.path(), Path::new("app")).map_err(|error| error.to_string())?;
    project.settings(&Default::default()).map_err(|error| error.to_string())?;
    Ok(())
}

/// Asserts that the settings for `limit` are accepted, and that those for the next number are refused.
#[track_caller]
fn assert_limit(limit: usize, settings: impl Fn(usize) -> String) {
    check(&settings(limit)).unwrap();

    let refusal = check(&settings(limit + 1)).unwrap_err();
    assert!(refusal.contains("hearth.toml"), "{refusal}");
}

/// Joins `count` pieces of text, each made from its number.
fn repeat(count: usize, piece: impl Fn(usize) -> String) -> String {
    (0..count).map(piece).collect()
}

#[test]
fn the_file_has_up_to_128_kib() {
    assert_limit(128 << 10, |length| format!("#{}", "a".repeat(length - 1)));
}

#[test]
fn a_name_has_up_to_63_characters() {
    assert_limit(63, |length| format!("name = '{}'", "a".repeat(length)));
}

#[test]
fn concurrency_is_up_to_1000() {
    assert_limit(1000, |count| format!("concurrency = {count}"));
}

#[test]
fn a_sessions_concurrency_is_up_to_1000() {
    assert_limit(1000, |count| format!("session.concurrency = {count}"));
}

#[test]
fn a_pool_has_up_to_1000_sandboxes() {
    assert_limit(1000, |count| format!("pool.max = {count}"));
}

#[test]
fn a_pools_queue_has_up_to_100000_calls() {
    assert_limit(100_000, |count| format!("pool.queue = {count}"));
}

#[test]
fn a_timeout_is_up_to_a_day() {
    assert_limit(86_400, |seconds| format!("timeout = '{seconds}s'"));
}

#[test]
fn a_sandbox_has_up_to_256_cpus() {
    assert_limit(256, |count| format!("cpus = {count}"));
}

#[test]
fn memory_is_up_to_1024_gib() {
    assert_limit(1024, |gib| format!("memory = '{gib}GiB'"));
}

#[test]
fn a_disk_is_up_to_1024_gib() {
    assert_limit(1024, |gib| format!("disk = '{gib}GiB'"));
}

#[test]
fn a_call_gets_up_to_10000_attempts() {
    assert_limit(10_000, |count| format!("retry.attempts = {count}"));
}

#[test]
fn a_build_has_up_to_100_steps() {
    assert_limit(100, |count| format!("build = [{}]", "'true',".repeat(count)));
}

#[test]
fn a_function_has_up_to_32_schedules() {
    assert_limit(32, |count| repeat(count, |minute| format!("[[schedule]]\ncron = '{minute} * * * *'\n")));
}

#[test]
fn a_function_has_up_to_32_webhooks() {
    assert_limit(32, |count| {
        repeat(count, |number| format!("[[webhook]]\nname = 'w{number}'\nscheme = 'github'\nsecret = 's'\n"))
    });
}

#[test]
fn a_webhook_has_up_to_4_secrets() {
    assert_limit(4, |count| {
        format!("[[webhook]]\nscheme = 'github'\nsecret = [{}]", repeat(count, |number| format!("'s{number}',")))
    });
}
