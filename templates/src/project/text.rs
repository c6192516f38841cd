//! Reads the text files that users write, and builds error messages that point at a line in them.

use std::fmt::Display;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use toml::Spanned;

/// The limit for a file of settings, such as `hearth.toml`.
pub const MAX_SETTINGS_SIZE: SizeLimit = SizeLimit::KiB(128);
/// The limit for [`read_text`].
const MAX_TEXT_SIZE: SizeLimit = SizeLimit::MiB(2);
/// How much of a line an error message quotes.
const MAX_QUOTED_CHARS: usize = 120;

/// An error in something that a user wrote. The message says where it is and how to correct it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

/// The largest size that a file may have, in the unit that the error message uses.
#[derive(Debug, Clone, Copy)]
pub enum SizeLimit {
    KiB(u64),
    MiB(u64),
}

impl SizeLimit {
    pub fn bytes(self) -> u64 {
        match self {
            Self::KiB(count) => count << 10,
            Self::MiB(count) => count << 20,
        }
    }
}

impl Display for SizeLimit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::KiB(count) => write!(f, "{count}KiB"),
            Self::MiB(count) => write!(f, "{count}MiB"),
        }
    }
}

/// The decoded content of a file.
#[derive(Debug)]
pub struct Text {
    /// The file's name in error messages.
    label: String,
    /// The text, with each line ending changed to `\n`.
    pub content: String,
}

impl Text {
    /// Reads a file of settings. Returns `None` if it does not exist.
    pub fn read(path: &Path, label: &str) -> Result<Option<Self>, ConfigError> {
        Self::read_up_to(path, label, MAX_SETTINGS_SIZE)
    }

    /// Reads a file that is no larger than `limit`. Returns `None` if it does not exist.
    pub fn read_up_to(path: &Path, label: &str, limit: SizeLimit) -> Result<Option<Self>, ConfigError> {
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(limit.bytes() + 1).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(ConfigError(format!("cannot read {label}: {error}"))),
            Ok(count) if count as u64 > limit.bytes() => Err(ConfigError(format!("{label} is larger than {limit}"))),
            Ok(_) => Self::decode(&bytes, label).map(Some),
        }
    }

    /// Reads a file of settings that must exist.
    pub fn require(path: &Path) -> Result<Self, ConfigError> {
        Self::require_up_to(path, MAX_SETTINGS_SIZE)
    }

    fn require_up_to(path: &Path, limit: SizeLimit) -> Result<Self, ConfigError> {
        let label = path.display().to_string();
        Self::read_up_to(path, &label, limit)?.ok_or_else(|| ConfigError(format!("{label} does not exist")))
    }

    /// Decodes UTF-8, or UTF-16 with a byte order mark, which PowerShell writes. Each line ending becomes `\n`.
    pub fn decode(bytes: &[u8], label: &str) -> Result<Self, ConfigError> {
        let (decoded, _encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);

        // The decoder puts a replacement character where it could not read the bytes. A NUL is valid UTF-8, but it
        // means binary data, or UTF-16 without its mark.
        let is_invalid = |c: char| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER);
        if let Some(offset) = decoded.find(is_invalid) {
            let line = line_number(&decoded, offset);
            return Err(ConfigError(format!("{label}, line {line}: this is not UTF-8; save the file as UTF-8")));
        }

        Ok(Self { label: label.into(), content: decoded.replace("\r\n", "\n").replace('\r', "\n") })
    }

    /// Returns an error that names and quotes the line at byte `offset` of the content.
    pub fn error_at(&self, offset: usize, cause: impl Display) -> ConfigError {
        let line = self.line_at(offset).trim();
        // A URL may hold a password, so the quotation stops after its scheme.
        let redacted = match line.split_once("://") {
            Some((start, _)) => format!("{start}://..."),
            None => line.to_owned(),
        };
        let quoted: String = redacted.chars().take(MAX_QUOTED_CHARS).collect();
        self.unquoted_error_at(offset, format!("{cause}\n    {quoted}"))
    }

    /// Like [`Self::error_at`], but does not quote the line. Use this where the line may hold a secret.
    pub fn unquoted_error_at(&self, offset: usize, cause: impl Display) -> ConfigError {
        ConfigError(format!("{}, line {}: {cause}", self.label, line_number(&self.content, offset)))
    }

    /// Returns an error that names and quotes the line where `setting` begins.
    pub fn error_in<T>(&self, setting: &Spanned<T>, cause: impl Display) -> ConfigError {
        self.error_at(setting.span().start, cause)
    }

    /// Runs `validate` on a setting, if the file has it, and reports a failure at the setting's line.
    pub fn check<T>(
        &self,
        setting: &Option<Spanned<T>>,
        validate: impl FnOnce(&T) -> Result<(), String>,
    ) -> Result<(), ConfigError> {
        let Some(setting) = setting else { return Ok(()) };
        validate(setting.get_ref()).map_err(|cause| self.error_in(setting, cause))
    }

    /// Fails at the line where the text stops being TOML.
    pub fn check_toml_syntax(&self) -> Result<(), ConfigError> {
        let Err(error) = toml::de::DeTable::parse(&self.content) else { return Ok(()) };
        let offset = error_offset(&error);
        let hint = stray_character_hint(self.line_at(offset));
        Err(self.error_at(offset, format!("{}{hint}", error.message())))
    }

    /// Parses a TOML file whose keys are not Hearth's own.
    pub(super) fn parse_toml_table(&self) -> Result<toml::Table, ConfigError> {
        self.check_toml_syntax()?;
        toml::from_str(&self.content).map_err(|error| self.error_at(error_offset(&error), error.message()))
    }

    /// Returns the line that holds byte `offset` of the content.
    fn line_at(&self, offset: usize) -> &str {
        self.content.lines().nth(line_number(&self.content, offset) - 1).unwrap_or_default()
    }
}

/// Returns the content of a text file that must exist.
pub fn read_text(path: &Path) -> Result<String, ConfigError> {
    Ok(Text::require_up_to(path, MAX_TEXT_SIZE)?.content)
}

/// Returns the number of the line that holds byte `offset`. The first line is 1.
fn line_number(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

fn error_offset(error: &toml::de::Error) -> usize {
    error.span().map_or(0, |span| span.start)
}

/// Returns advice for a line with characters that look right but are not, as word processors and web pages insert.
fn stray_character_hint(line: &str) -> &'static str {
    if line.contains(['“', '”', '‘', '’']) {
        "; this line has curly quotes, where TOML needs straight ones"
    } else if line.contains(['\u{a0}', '\u{200b}', '\u{feff}']) {
        "; this line has an invisible character, so type it again"
    } else {
        ""
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: &[u8]) -> Result<String, String> {
        Text::decode(bytes, "f").map(|text| text.content).map_err(|error| error.0)
    }

    #[test]
    fn a_byte_order_mark_selects_the_encoding_and_is_dropped() {
        for bytes in [&b"\xef\xbb\xbf\xc3\xbc"[..], b"\xff\xfe\xfc\0", b"\xfe\xff\0\xfc"] {
            assert_eq!(decode(bytes).unwrap(), "ü");
        }
    }

    #[test]
    fn bytes_that_do_not_decode_are_refused_at_their_line() {
        for bytes in [&b"a\ngr\xfc\xdf"[..], b"\xff\xfe\n\0\0\xd8"] {
            assert_eq!(decode(bytes).unwrap_err(), "f, line 2: this is not UTF-8; save the file as UTF-8");
        }
    }

    #[test]
    fn a_nul_is_refused_at_its_line() {
        assert!(decode(b"a\0b\0").unwrap_err().starts_with("f, line 1: this is not UTF-8"));
        assert!(decode(b"a\nb\0").unwrap_err().starts_with("f, line 2: this is not UTF-8"));
    }

    #[test]
    fn a_replacement_character_that_the_file_really_holds_is_accepted() {
        assert_eq!(decode("\u{fffd}".as_bytes()).unwrap(), "\u{fffd}");
    }
}
