//! Reads the comment in which a script lists its own dependencies and its Python, as PEP 723 defines it.

use crate::project::folder::Folder;
use crate::project::text::{ConfigError, Text};
use crate::project::toml_file::TomlFile;

/// A script that has such a comment.
pub struct Script {
    pub path: String,
    /// The TOML in the comment.
    pub metadata: TomlFile,
}

impl Script {
    /// Returns `None` if the file is missing, or has no such comment.
    pub fn read(folder: Folder<'_>, path: &str) -> Result<Option<Self>, ConfigError> {
        let path = path.trim_start_matches("/app/").trim_start_matches("./");
        let source = folder.read_if_possible(path).unwrap_or_default();
        let Some(start) = source.lines().position(|line| line.trim_end() == "# /// script") else { return Ok(None) };

        // The empty lines keep the numbers of the lines in an error right.
        let mut toml = "\n".repeat(start + 1);
        for line in source.lines().skip(start + 1).map_while(|line| line.strip_prefix('#')) {
            if line.trim() == "///" {
                let text = Text::decode(toml.as_bytes(), &folder.label.join(path).display().to_string())?;
                return Ok(Some(Self { path: path.into(), metadata: TomlFile::parse(&text)? }));
            }
            toml += &format!("{line}\n");
        }
        Ok(None)
    }
}
