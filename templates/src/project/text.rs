//! Reads the files that users write, however they were saved, and says where a mistake is.

use std::fs::File;
use std::io::{
    Read, {self},
};
use std::path::Path;

use toml::Spanned;

pub const MAX_SETTINGS_BYTES: u64 = 128 << 10;
const MAX_QUOTED: usize = 120;

/// Says where and what. It is for the user to mend.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

pub struct Text {
    /// The file's name in messages.
    label: String,
    pub content: String,
}

impl Text {
    /// `None` if there is no such file.
    pub fn read(path: &Path, label: &str) -> Result<Option<Self>, ConfigError> {
        Self::read_up_to(path, label, MAX_SETTINGS_BYTES)
    }

    pub fn read_up_to(path: &Path, label: &str, max_bytes: u64) -> Result<Option<Self>, ConfigError> {
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(ConfigError(format!("cannot read {label}: {error}"))),
            Ok(count) if count as u64 > max_bytes => {
                Err(ConfigError(format!("{label} is larger than {}", hearth_pool::format_size(max_bytes))))
            }
            Ok(_) => Self::decode(&bytes, label).map(Some),
        }
    }

    pub fn require(path: &Path) -> Result<Self, ConfigError> {
        let label = path.display().to_string();
        Self::read(path, &label)?.ok_or_else(|| ConfigError(format!("{label} does not exist")))
    }

    /// Takes UTF-8, or UTF-16 with a byte order mark as PowerShell writes it, with any line ends.
    pub fn decode(bytes: &[u8], label: &str) -> Result<Self, ConfigError> {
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
            .map_err(|line| ConfigError(format!("{label}, line {line}: this is not UTF-8; save the file as UTF-8")))?;
        let content = content.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        Ok(Self { label: label.into(), content })
    }

    /// `offset` is a byte of the content.
    pub fn mistake(&self, offset: usize, cause: impl std::fmt::Display) -> ConfigError {
        let number = line_at(self.content.as_bytes(), offset);
        let line = self.content.lines().nth(number - 1).unwrap_or_default().trim();
        // A URL may hold a password.
        let shown = line.split_once("://").map_or(line.to_owned(), |(start, _)| format!("{start}://..."));
        let quoted: String = shown.chars().take(MAX_QUOTED).collect();
        ConfigError(format!("{}, line {number}: {cause}\n    {quoted}", self.label))
    }

    /// Fails at the line where the text stops being TOML.
    pub fn check_toml_syntax(&self) -> Result<(), ConfigError> {
        let Err(error) = toml::de::DeTable::parse(&self.content) else { return Ok(()) };
        let offset = error.span().map_or(0, |span| span.start);
        let line = self.content.lines().nth(line_at(self.content.as_bytes(), offset) - 1).unwrap_or_default();
        Err(self.mistake(offset, format!("{}{}", error.message(), stray_character_hint(line))))
    }

    /// Parses a TOML file whose keys are not Hearth's own.
    pub fn parse_toml_table(&self) -> Result<toml::Table, ConfigError> {
        self.check_toml_syntax()?;
        let offset_of = |error: &toml::de::Error| error.span().map_or(0, |span| span.start);
        toml::from_str(&self.content).map_err(|error| self.mistake(offset_of(&error), error.message()))
    }

    pub fn mistake_unquoted(&self, offset: usize, cause: &str) -> ConfigError {
        ConfigError(format!("{}, line {}: {cause}", self.label, line_at(self.content.as_bytes(), offset)))
    }

    /// Fails at the setting's line if it is given and `fault` finds something wrong with it.
    pub fn check<T>(
        &self,
        setting: &Option<Spanned<T>>,
        fault: impl Fn(&T) -> Option<String>,
    ) -> Result<(), ConfigError> {
        let found = setting.as_ref().and_then(|value| Some(self.mistake(value.span().start, fault(value.get_ref())?)));
        found.map_or(Ok(()), Err)
    }
}

/// A file that must exist.
pub fn read_text(path: &Path) -> Result<String, ConfigError> {
    let text = Text::read_up_to(path, &path.display().to_string(), 16 * MAX_SETTINGS_BYTES)?;
    text.map(|text| text.content).ok_or_else(|| ConfigError(format!("{} does not exist", path.display())))
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}
/// Word processors and web pages put in characters that look right.
fn stray_character_hint(line: &str) -> &'static str {
    if line.contains(['“', '”', '‘', '’']) {
        "; this line has curly quotes, where TOML needs straight ones"
    } else if line.contains(['\u{a0}', '\u{200b}', '\u{feff}']) {
        "; this line has an invisible character, so type it again"
    } else {
        ""
    }
}
