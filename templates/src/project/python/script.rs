//! Reads the comment in which a script lists its own dependencies and its Python, as PEP 723 defines it.

use crate::project::folder::Folder;
use crate::project::text::{ConfigError, Text};
use crate::project::toml_file::TomlFile;

const SCRIPTS: [&str; 2] = ["main.py", "app.py"];

/// Returns the name of the project's script and the TOML in its comment, if it has such a comment.
pub fn script_metadata(folder: Folder<'_>) -> Result<Option<(&'static str, TomlFile)>, ConfigError> {
    let Some(script) = SCRIPTS.into_iter().find(|script| folder.has(script)) else { return Ok(None) };
    let source = folder.read_if_possible(script).unwrap_or_default();
    let Some(start) = source.lines().position(|line| line.trim_end() == "# /// script") else { return Ok(None) };

    // The empty lines keep the numbers of the lines in an error right.
    let mut toml = "\n".repeat(start + 1);
    for line in source.lines().skip(start + 1).map_while(|line| line.strip_prefix('#')) {
        if line.trim() == "///" {
            let text = Text::decode(toml.as_bytes(), &folder.label.join(script).display().to_string())?;
            return Ok(Some((script, TomlFile::parse(&text)?)));
        }
        toml += &format!("{line}\n");
    }
    Ok(None)
}
