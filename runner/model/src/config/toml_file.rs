//! Parses the TOML files that users write, and explains a mistake in plain words, with its line.

use hearth_templates::project::{ConfigError, Text};
use serde::de::DeserializeOwned;
use toml::de::DeTable;

pub fn parse_toml<T: DeserializeOwned>(text: &Text) -> Result<T, ConfigError> {
    let offset_of = |error: &toml::de::Error| error.span().map_or(0, |span| span.start);
    text.check_toml_syntax()?;
    toml::from_str(&text.content).map_err(|error| {
        let mut cause = suggest(error.message()).unwrap_or_else(|| in_plain_words(error.message()));
        let before = text.content.get(..offset_of(&error)).unwrap_or_default();
        let key = before.rsplit('\n').next().unwrap_or_default().trim_matches([' ', '=']);
        if ["schedule", "webhook", "credential"].contains(&key) {
            cause += &format!("; each is a [[{key}]] table");
        }
        text.mistake(offset_of(&error), cause)
    })
}

/// A setting that is written below `[env]` would pass for a variable.
pub fn refuse_under_env(text: &Text, settings: &[&str]) -> Result<(), ConfigError> {
    let Ok(document) = DeTable::parse(&text.content) else { return Ok(()) };
    let found = settings.iter().filter_map(|key| Some((find(document.get_ref(), &format!("env.{key}"))?, key)));
    found.min().map_or(Ok(()), |(offset, key)| {
        Err(text.mistake(offset, format!("here `{key}` would be a variable; move it above the first [table]")))
    })
}

fn find(table: &DeTable<'_>, dotted: &str) -> Option<usize> {
    let (first, rest) = dotted.split_once('.').map_or((dotted, None), |(first, rest)| (first, Some(rest)));
    let (key, value) = table.iter().find(|(key, _)| key.get_ref() == first)?;
    rest.map_or(Some(key.span().start), |rest| find(value.get_ref().as_table()?, rest))
}

/// Rewrites serde's "unknown field `x`, expected one of `a`, `b`" around the nearest key.
fn suggest(message: &str) -> Option<String> {
    let (unknown, expected) = message.strip_prefix("unknown field `")?.rsplit_once("`, expected")?;
    let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
    let home = match unknown {
        "warm" | "max" | "queue" if !known.contains(&"listen") => Some("put it under `[pool]`"),
        "allow" | "deny" | "no_intercept" if known.contains(&"command") || known.contains(&"secret") => {
            Some("put it under `[egress]`")
        }
        "port" | "PORT" if known.contains(&"command") => Some("for a fixed port, put `PORT` under `[env]`"),
        _ => None,
    };
    if let Some(home) = home {
        return Some(format!("unknown key `{unknown}` in this table; {home}"));
    }
    let likeness = |key: &&&str| (strsim::jaro_winkler(&unknown.to_lowercase(), key) * 1000.0) as u32;
    let nearest = known.iter().filter(|key| **key != unknown).max_by_key(likeness)?;
    Some(match likeness(&nearest) >= 800 {
        true => format!("unknown key `{unknown}`; did you mean `{nearest}`?"),
        false => format!(
            "unknown key `{unknown}`; the nearest here is `{}`. This table takes {} (a key belongs to the last [table] above it)",
            known.iter().max_by_key(likeness)?,
            known.join(", ")
        ),
    })
}

fn in_plain_words(message: &str) -> String {
    message
        .replace(
            "map, expected a sequence",
            "map, expected a list; a table that may be repeated has two brackets, as [[webhook]] or [[credential]]",
        )
        .replace("missing field", "this table needs the key")
        .replace("unknown variant", "unknown value")
        .replace("a sequence", "a list, in [ ]")
        .replace("a map", "a [table]")
}
