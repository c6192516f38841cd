//! Parses the TOML files that users write, and explains an error in plain words, with its line.
//!
//! serde's errors have no variants, so this module rewrites their text. The tests of `hearth.toml` pin that text.

use hearth_templates::project::{ConfigError, Text};
use serde::de::DeserializeOwned;
use toml::de::DeTable;

/// The keys that must be written as `[[key]]`.
const REPEATED_TABLES: [&str; 3] = ["schedule", "webhook", "credential"];
/// The words in which serde's errors and Hearth's own ask for a number.
const NUMBER_TYPES: [&str; 5] = ["expected u", "expected i", "expected f64", "not a whole number", "not a number"];
/// The [`similarity`] from which an unknown key is taken for a misspelling of a known one.
const MISSPELLING_SIMILARITY: u32 = 800;

/// Parses a file of settings.
pub fn parse_toml<T: DeserializeOwned>(text: &Text) -> Result<T, ConfigError> {
    text.check_toml_syntax()?;
    toml::from_str(&text.content).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let mut cause = explain_unknown_key(error.message()).unwrap_or_else(|| in_plain_words(error.message()));

        let key = key_before(&text.content, offset);
        if REPEATED_TABLES.contains(&key) {
            cause += &format!("; each is a [[{key}]] table");
        }
        if error.span().and_then(|span| text.content.get(span)).is_some_and(|value| has_needless_quotes(value, &cause))
        {
            cause += "; write it without the quotes";
        }
        text.error_at(offset, cause)
    })
}

/// Fails if one of `settings` is written below `[env]`, where it would silently become a variable.
pub fn refuse_settings_under_env(text: &Text, settings: &[&str]) -> Result<(), ConfigError> {
    // A syntax error is left for `parse_toml` to report.
    let Ok(document) = DeTable::parse(&text.content) else { return Ok(()) };
    let Some(env) = document.get_ref().get("env").and_then(|env| env.get_ref().as_table()) else { return Ok(()) };

    let misplaced = env.keys().filter(|key| settings.contains(&key.get_ref().as_ref()));
    match misplaced.min_by_key(|key| key.span().start) {
        Some(key) => {
            let cause = format!("here `{}` would be a variable; move it above the first [table]", key.get_ref());
            Err(text.error_in(key, cause))
        }
        None => Ok(()),
    }
}

/// Returns how alike two words are, from 0 to 1000.
pub fn similarity(one: &str, other: &str) -> u32 {
    (strsim::jaro_winkler(one, other) * 1000.0) as u32
}

/// Returns the key of the line `key = value` whose value starts at `offset`.
fn key_before(content: &str, offset: usize) -> &str {
    let before = content.get(..offset).unwrap_or_default();
    before.rsplit('\n').next().unwrap_or_default().trim_matches([' ', '='])
}

/// Returns whether `value` is a number or a boolean in quotes, and `cause` says that the key takes such a type.
fn has_needless_quotes(value: &str, cause: &str) -> bool {
    let Some(content) = value.strip_prefix(['"', '\'']).and_then(|rest| rest.strip_suffix(['"', '\''])) else {
        return false;
    };
    let names_any = |types: &[&str]| types.iter().any(|name| cause.contains(name));
    match content.parse::<toml::Value>() {
        Ok(toml::Value::Integer(_) | toml::Value::Float(_)) => names_any(&NUMBER_TYPES),
        Ok(toml::Value::Boolean(_)) => names_any(&["expected a boolean"]),
        _ => false,
    }
}

/// Rewrites serde's "unknown field `x`, expected one of `a`, `b`" as advice. Returns `None` for any other message.
fn explain_unknown_key(message: &str) -> Option<String> {
    let (unknown, expected) = message.strip_prefix("unknown field `")?.rsplit_once("`, expected")?;
    let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
    if let Some(advice) = advice_for_misplaced_key(unknown, &known) {
        return Some(format!("unknown key `{unknown}` in this table; {advice}"));
    }

    let lower_case = unknown.to_lowercase();
    let nearest = known.iter().max_by_key(|key| similarity(&lower_case, key))?;
    if similarity(&lower_case, nearest) >= MISSPELLING_SIMILARITY {
        return Some(format!("unknown key `{unknown}`; did you mean `{nearest}`?"));
    }
    Some(format!(
        "unknown key `{unknown}`; the nearest here is `{nearest}`. This table takes {} (a key belongs to the last [table] above it)",
        known.join(", ")
    ))
}

/// Says where a key of `hearth.toml` belongs that users often put in the wrong table. The `known` keys are the only
/// sign of which table was being read.
fn advice_for_misplaced_key(unknown: &str, known: &[&str]) -> Option<&'static str> {
    let is_server_table = known.contains(&"listen");
    let is_top_level = known.contains(&"command");
    let is_credential_or_webhook = known.contains(&"secret");
    match unknown {
        "warm" | "max" | "queue" if !is_server_table => Some("put it under `[pool]`"),
        "linger" if known.contains(&"pause_after") => Some("a session runs on for `pause_after`"),
        "linger" if is_top_level => Some("put it under `[pool]`"),
        "durable" | "upgrade" if !is_server_table => Some("put it under `[session]`"),
        "invoke" | "sessions" if is_top_level => Some("put it under `[permissions]`"),
        "background" if !is_server_table => Some("move it above the first [table]"),
        "allow" | "deny" | "no_intercept" if is_top_level || is_credential_or_webhook => {
            Some("put it under `[egress]`")
        }
        "args" | "build_args" if is_top_level => Some("an `ARG` takes its value from `[env]`"),
        "port" | "PORT" if is_top_level => Some("for a fixed port, put `PORT` under `[env]`"),
        _ => None,
    }
}

/// Replaces serde's terms with those of TOML.
fn in_plain_words(message: &str) -> String {
    message
        .replace(
            "map, expected a sequence",
            "map, expected a list; a table that may be repeated has two brackets, as [[webhook]] or [[credential]]",
        )
        .replace("wanted string or table", "this key takes one of a few words, in quotes")
        .replace("missing field", "this table needs the key")
        .replace("unknown variant", "unknown value")
        .replace("a sequence", "a list, in [ ]")
        .replace("a map", "a [table]")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::values::{Count, Cpus, DurationSetting};

    #[derive(Debug, serde::Deserialize)]
    #[expect(dead_code, reason = "only the errors are tested")]
    struct File {
        cpus: Option<Cpus>,
        max: Option<Count<1, 9>>,
        burst: Option<u32>,
        public: Option<bool>,
        timeout: Option<DurationSetting>,
    }

    fn blames_quotes(line: &str) -> bool {
        let folder = tempfile::TempDir::new().unwrap();
        let path = folder.path().join("settings.toml");
        std::fs::write(&path, line).unwrap();
        let error = parse_toml::<File>(&Text::require(&path).unwrap()).unwrap_err();
        error.to_string().contains("without the quotes")
    }

    #[test]
    fn a_number_or_a_boolean_in_quotes_is_refused_for_its_quotes() {
        for line in [r#"cpus = "0.5""#, "max = '2'", r#"burst = "1""#, r#"public = "true""#] {
            assert!(blames_quotes(line), "{line}");
        }
    }

    #[test]
    fn quotes_are_not_blamed_for_another_mistake() {
        for line in [r#"cpus = "half""#, "cpus = 0.01", r#"public = "1""#, r#"timeout = "5""#] {
            assert!(!blames_quotes(line), "{line}");
        }
    }
}
