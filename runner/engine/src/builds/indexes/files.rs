//! Reads `pip.conf`, `.npmrc` and `.netrc`.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use configparser::ini::Ini;
use hearth_templates::project::read_text;

use crate::error::{Code, Result};

/// The section that configparser puts keys in if they come before any heading.
const NO_SECTION: &str = "default";
/// The sections that apply to `pip install`. A later one overrides an earlier one, whichever file it is in.
const PIP_SECTIONS: [&str; 3] = [NO_SECTION, "global", "install"];

/// Maps each section's name to its keys. A key on a line of its own has no value.
type Sections = HashMap<String, HashMap<String, Option<String>>>;

#[derive(Clone)]
pub struct Login {
    pub user: String,
    pub password: String,
}

/// Returns the settings in pip's files, with hyphens in their names. A later file overrides an earlier one.
pub fn read_pip_files(paths: &[PathBuf]) -> Result<HashMap<String, String>> {
    let mut syntax = Ini::new().defaults();
    syntax.multiline = true;
    // A URL may contain `#` or `;`.
    syntax.enable_inline_comments = false;
    let mut files = Vec::new();
    for path in paths {
        files.push(read_ini(path, Ini::new_from_defaults(syntax.clone()))?);
    }

    let mut settings = HashMap::new();
    for section in PIP_SECTIONS {
        for file in &mut files {
            for (key, value) in take_section(file, section) {
                settings.insert(key.trim_start_matches("--").replace('_', "-"), value);
            }
        }
    }
    Ok(settings)
}

pub fn read_npmrc(path: &Path) -> Result<BTreeMap<String, String>> {
    // npm's keys are case-sensitive, and contain colons.
    let mut syntax = Ini::new_cs().defaults();
    syntax.delimiters = vec!['='];
    syntax.enable_inline_comments = false;
    Ok(take_section(&mut read_ini(path, Ini::new_from_defaults(syntax))?, NO_SECTION).collect())
}

/// Parses an INI file. A file that does not exist counts as empty.
fn read_ini(path: &Path, mut parser: Ini) -> Result<Sections> {
    if !path.exists() {
        return Ok(Sections::new());
    }
    let cannot_use = |cause: String| {
        Code::Unavailable.because(format!(
            "the server's {} cannot be used, and a build must not fall back on the public index: {cause}. The operator \
             has to correct or remove that file",
            path.display()
        ))
    };
    let text = read_text(path).map_err(|error| cannot_use(error.to_string()))?;
    parser.read(text).map_err(cannot_use)
}

/// Removes a section, and returns its keys that have values, without any double quotes around those.
fn take_section(sections: &mut Sections, name: &str) -> impl Iterator<Item = (String, String)> + use<> {
    let keys = sections.remove(name).unwrap_or_default();
    keys.into_iter().filter_map(|(key, value)| Some((key, value?.trim_matches('"').to_owned())))
}

/// Returns the logins in a file, each with its host. A file that cannot be read has none, because apt's files are often
/// for root alone.
pub fn read_netrc(path: &Path) -> Vec<(String, Login)> {
    let text = read_text(path).unwrap_or_default();
    let words: Vec<_> = text.split_whitespace().collect();
    words.split(|word| *word == "machine").skip(1).filter_map(parse_machine).collect()
}

/// Parses the words after `machine`, as in `example.com login ann password secret`.
fn parse_machine(words: &[&str]) -> Option<(String, Login)> {
    let value_of = |name| words.windows(2).find(|pair| pair[0] == name).map(|pair| pair[1].to_owned());
    // apt allows a scheme, a port and a path around the host.
    let host = words.first()?.trim_start_matches("https://").split(['/', ':']).next()?;
    Some((host.into(), Login { user: value_of("login")?, password: value_of("password")? }))
}
