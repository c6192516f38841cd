//! Reads the files that users write, however they were saved, and says where a mistake is.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::DeTable;

pub const MAX_BYTES: u64 = 128 << 10;
const MAX_QUOTED: usize = 120;

/// Says where and what. It is for the user to mend.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Mistake(pub String);

pub struct Text {
    /// The file's name in messages.
    label: String,
    pub content: String,
}

impl Text {
    /// `None` if there is no such file.
    pub fn read(path: &Path, label: &str) -> Result<Option<Self>, Mistake> {
        Self::read_up_to(path, label, MAX_BYTES)
    }

    pub fn read_up_to(path: &Path, label: &str, max_bytes: u64) -> Result<Option<Self>, Mistake> {
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Mistake(format!("cannot read {label}: {error}"))),
            Ok(count) if count as u64 > max_bytes => {
                Err(Mistake(format!("{label} is larger than {}", hearth_pool::format_size(max_bytes))))
            }
            Ok(_) => Self::decode(&bytes, label).map(Some),
        }
    }

    pub fn require(path: &Path) -> Result<Self, Mistake> {
        let label = path.display().to_string();
        Self::read(path, &label)?.ok_or_else(|| Mistake(format!("{label} does not exist")))
    }

    /// Takes UTF-8, or UTF-16 with a byte order mark as PowerShell writes it, with any line ends.
    pub fn decode(bytes: &[u8], label: &str) -> Result<Self, Mistake> {
        let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
            let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
            String::from_utf16(&units).map_err(|_| 1)
        };
        let content = match bytes {
            [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
            [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
            _ if bytes.contains(&0) => Err(1),
            _ => str::from_utf8(bytes).map(String::from).map_err(|error| line_at(bytes, error.valid_up_to())),
        };
        let content = content
            .map_err(|line| Mistake(format!("{label}, line {line}: this is not UTF-8; save the file as UTF-8")))?;
        let content = content.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        Ok(Self { label: label.into(), content })
    }

    /// `offset` is a byte of the content.
    pub fn mistake(&self, offset: usize, cause: impl std::fmt::Display) -> Mistake {
        let number = line_at(self.content.as_bytes(), offset);
        let line = self.content.lines().nth(number - 1).unwrap_or_default().trim();
        // A URL may hold a password.
        let shown = line.split_once("://").map_or(line.to_owned(), |(start, _)| format!("{start}://..."));
        let quoted: String = shown.chars().take(MAX_QUOTED).collect();
        Mistake(format!("{}, line {number}: {cause}\n    {quoted}", self.label))
    }

    pub fn mistake_unquoted(&self, offset: usize, cause: &str) -> Mistake {
        Mistake(format!("{}, line {}: {cause}", self.label, line_at(self.content.as_bytes(), offset)))
    }

    /// Fails at the setting's line if it is given and `fault` finds something wrong with it.
    pub fn check<T>(&self, setting: &Option<Spanned<T>>, fault: impl Fn(&T) -> Option<String>) -> Result<(), Mistake> {
        let found = setting.as_ref().and_then(|value| Some(self.mistake(value.span().start, fault(value.get_ref())?)));
        found.map_or(Ok(()), Err)
    }

    /// `not_built` lists the dotted keys that Hearth knows of but cannot honour yet.
    pub fn parse_toml<T: DeserializeOwned>(&self, not_built: &[&str]) -> Result<T, Mistake> {
        let locate =
            |error: toml::de::Error, cause: String| self.mistake(error.span().map_or(0, |span| span.start), cause);
        let document = DeTable::parse(&self.content).map_err(|error| {
            let cause = format!("{}{}", error.message(), self.stray_character_hint(&error));
            locate(error, cause)
        })?;
        if let Some((offset, key)) =
            not_built.iter().filter_map(|key| Some((find(document.get_ref(), key)?, key))).min()
        {
            return Err(self.mistake(offset, format!("`{key}` is not built yet; remove it")));
        }
        toml::from_str(&self.content).map_err(|error| {
            let mut cause = suggest(error.message(), not_built).unwrap_or_else(|| in_plain_words(error.message()));
            let before = self.content.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
            let key = before.rsplit('\n').next().unwrap_or_default().trim_matches([' ', '=']);
            if ["schedule", "webhook", "credential"].contains(&key) {
                cause += &format!("; each is a [[{key}]] table");
            }
            locate(error, cause)
        })
    }

    /// A setting that is written below `[env]` would pass for a variable.
    pub fn refuse_under_env(&self, settings: &[&str]) -> Result<(), Mistake> {
        let Ok(document) = DeTable::parse(&self.content) else { return Ok(()) };
        let found = settings.iter().filter_map(|key| Some((find(document.get_ref(), &format!("env.{key}"))?, key)));
        found.min().map_or(Ok(()), |(offset, key)| {
            Err(self.mistake(offset, format!("here `{key}` would be a variable; move it above the first [table]")))
        })
    }

    /// Word processors and web pages put in characters that look right.
    fn stray_character_hint(&self, error: &toml::de::Error) -> &'static str {
        let number = line_at(self.content.as_bytes(), error.span().map_or(0, |span| span.start));
        match self.content.lines().nth(number - 1).unwrap_or_default() {
            line if line.contains(['“', '”', '‘', '’']) => {
                "; this line has curly quotes, where TOML needs straight ones"
            }
            line if line.contains(['\u{a0}', '\u{200b}', '\u{feff}']) => {
                "; this line has an invisible character, so type it again"
            }
            _ => "",
        }
    }
}

/// A file that must exist.
pub fn read_text(path: &Path) -> Result<String, Mistake> {
    let text = Text::read_up_to(path, &path.display().to_string(), 16 * MAX_BYTES)?;
    text.map(|text| text.content).ok_or_else(|| Mistake(format!("{} does not exist", path.display())))
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}

fn find(table: &DeTable<'_>, dotted: &str) -> Option<usize> {
    let (first, rest) = dotted.split_once('.').map_or((dotted, None), |(first, rest)| (first, Some(rest)));
    let (key, value) = table.iter().find(|(key, _)| key.get_ref() == first)?;
    rest.map_or(Some(key.span().start), |rest| find(value.get_ref().as_table()?, rest))
}

/// Rewrites serde's "unknown field `x`, expected one of `a`, `b`" around the nearest key.
fn suggest(message: &str, not_built: &[&str]) -> Option<String> {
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
    let nearest = known.iter().chain(not_built).filter(|key| **key != unknown).max_by_key(likeness)?;
    Some(match likeness(&nearest) >= 800 {
        true if known.contains(nearest) => format!("unknown key `{unknown}`; did you mean `{nearest}`?"),
        true => format!("unknown key `{unknown}`; the nearest is `{nearest}`, which is not built yet"),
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
