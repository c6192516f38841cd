//! Reads the files in which projects declare their languages' versions.

use super::{Constraint, Language, NODE_SERIES, Range};
use crate::project::folder::{Folder, MAX_LOCK_FILE_SIZE};
use crate::project::python::Script;
use crate::project::text::ConfigError;
use crate::project::toml_file::TomlFile;

/// Each candidate version is checked against a constraint, so its length is bounded.
const MAX_CONSTRAINT_BYTES: usize = 200;
const MISE_FILES: [&str; 3] = ["mise.toml", ".mise.toml", ".config/mise.toml"];
const NEWEST_PYTHON: &str = "3.15";
/// The names of Node's series with long-term support, which nvm accepts after `lts/`.
const NODE_CODENAMES: [(&str, u64); 8] = [
    ("erbium", 12),
    ("fermium", 14),
    ("gallium", 16),
    ("hydrogen", 18),
    ("iron", 20),
    ("jod", 22),
    ("krypton", 24),
    ("lithium", 26),
];

/// Returns what each of the project's files says about the version of `language`.
pub fn read_constraints(
    folder: Folder<'_>,
    language: Language,
    script: Option<&Script>,
) -> Result<Vec<Constraint>, ConfigError> {
    let mut reader = Reader { folder, language, constraints: Vec::new() };
    match language {
        Language::Python => {
            reader.read_version_file(".python-version")?;
            reader.read_version_file("runtime.txt")?;
            reader.read_version_managers(&["python"])?;
            reader.read_python_manifests()?;
            reader.read_pylock()?;
            reader.read_setuptools_files()?;
            if let Some(script) = script {
                reader.add_range(&script.path, script.metadata.string(&["requires-python"]))?;
            }
        }
        Language::Node => {
            reader.read_version_file(".nvmrc")?;
            reader.read_version_file(".node-version")?;
            reader.read_version_managers(&["node", "nodejs"])?;
            reader.read_package_json()?;
        }
        Language::Go => {
            reader.read_version_file(".go-version")?;
            reader.read_version_managers(&["go", "golang"])?;
            reader.read_go_mod()?;
        }
        Language::Rust => {
            reader.read_version_managers(&["rust"])?;
            reader.read_rust_files()?;
        }
    }
    Ok(reader.constraints)
}

struct Reader<'a> {
    folder: Folder<'a>,
    language: Language,
    constraints: Vec<Constraint>,
}

impl Reader<'_> {
    /// Reads a file whose first word is a version.
    fn read_version_file(&mut self, file: &str) -> Result<(), ConfigError> {
        // Projects often link one of these files to another, which is then read under its own name.
        let target = std::fs::read_link(self.folder.path.join(file)).unwrap_or_default();
        if [".node-version", ".nvmrc", ".python-version"].iter().any(|other| target.as_os_str() == *other) {
            return Ok(());
        }
        let Some(text) = self.folder.read(file)? else { return Ok(()) };
        let first_word = words_by_line(&text.content).flatten().next();
        self.add_pin(file, first_word)
    }

    /// Reads the files of asdf and mise, which know the language under one of `names`.
    fn read_version_managers(&mut self, names: &[&str]) -> Result<(), ConfigError> {
        if let Some(text) = self.folder.read(".tool-versions")? {
            let version = words_by_line(&text.content).find_map(|mut words| {
                let tool = words.next()?;
                if names.contains(&tool) { words.next() } else { None }
            });
            self.add_pin(".tool-versions", version)?;
        }

        for file in MISE_FILES {
            let settings = TomlFile::read(self.folder, file)?;
            for entry in names.iter().filter_map(|name| settings.get(&["tools", name])) {
                // An entry is a version, a table that has one, or a list whose first item is the default.
                let entry = entry.get(0).unwrap_or(entry);
                self.add_pin(file, entry.get("version").unwrap_or(entry).as_str())?;
            }
        }
        Ok(())
    }

    fn read_python_manifests(&mut self) -> Result<(), ConfigError> {
        let pipfile = TomlFile::read(self.folder, "Pipfile")?;
        self.add_pin("Pipfile", pipfile.string(&["requires", "python_version"]))?;
        self.add_pin("Pipfile", pipfile.string(&["requires", "python_full_version"]))?;

        let pyproject = TomlFile::read(self.folder, "pyproject.toml")?;
        self.add_range("pyproject.toml", pyproject.string(&["project", "requires-python"]))?;
        self.add_range("pyproject.toml", pyproject.string(&["tool", "poetry", "dependencies", "python"]))
    }

    /// Reads `pylock.toml`, which may be the only file that lists a project's dependencies.
    fn read_pylock(&mut self) -> Result<(), ConfigError> {
        let Some(text) = self.folder.read_up_to("pylock.toml", MAX_LOCK_FILE_SIZE)? else { return Ok(()) };
        // The file can be too large to parse. Each package has this key too, but those come after the first table.
        let mut top_lines = text.content.lines().take_while(|line| !line.starts_with('['));
        let value = top_lines.find_map(|line| line.strip_prefix("requires-python"));
        self.add_range("pylock.toml", value.and_then(|value| value.split(['"', '\'']).nth(1)))
    }

    /// Reads `python_requires`. In `setup.py`, only a plain string counts, because the file is not run.
    fn read_setuptools_files(&mut self) -> Result<(), ConfigError> {
        let value_in = |file| {
            let content = self.folder.read_if_possible(file)?;
            let mut lines = content.lines().filter(|line| !line.trim_start().starts_with('#'));
            let value = lines.find_map(|line| line.split_once("python_requires")?.1.trim_start().strip_prefix('='));
            value.map(|value| value.trim().to_owned())
        };
        let in_settings = value_in("setup.cfg");
        let in_code = value_in("setup.py");
        self.add_range("setup.cfg", in_settings.as_deref())?;
        self.add_range("setup.py", in_code.as_deref().and_then(plain_string))
    }

    fn read_package_json(&mut self) -> Result<(), ConfigError> {
        let Some(package) = crate::project::node::Package::read(self.folder)? else { return Ok(()) };
        self.add_pin("package.json", package.json["volta"]["node"].as_str())?;
        self.add_range("package.json", package.json["engines"]["node"].as_str())
    }

    fn read_go_mod(&mut self) -> Result<(), ConfigError> {
        let go_mod = self.folder.read_if_possible("go.mod").unwrap_or_default();
        let after = |prefix| go_mod.lines().find_map(|line| line.strip_prefix(prefix)?.split_whitespace().next());
        self.add_minimum("go.mod", after("go "))?;
        self.add_minimum("go.mod", after("toolchain go"))
    }

    fn read_rust_files(&mut self) -> Result<(), ConfigError> {
        for file in ["rust-toolchain", "rust-toolchain.toml"] {
            // The older file may hold only a version.
            if self.folder.read_if_possible(file).is_some_and(|content| !content.contains('=')) {
                self.read_version_file(file)?;
            } else {
                self.add_pin(file, TomlFile::read(self.folder, file)?.string(&["toolchain", "channel"]))?;
            }
        }
        let manifest = TomlFile::read(self.folder, "Cargo.toml")?;
        let of_workspace = manifest.string(&["workspace", "package", "rust-version"]);
        self.add_minimum("Cargo.toml", manifest.string(&["package", "rust-version"]).or(of_workspace))
    }

    fn add_minimum(&mut self, file: &str, version: Option<&str>) -> Result<(), ConfigError> {
        self.add_range(file, version.map(|version| format!(">={version}")).as_deref())
    }

    /// Adds a version as version managers spell it: `3.13`, `python-3.12.4`, `v22` or `lts/iron`.
    fn add_pin(&mut self, file: &str, text: Option<&str>) -> Result<(), ConfigError> {
        // "system" leaves the choice to the machine.
        let Some(text) = text.filter(|text| *text != "system") else { return Ok(()) };
        let lowercase = text.to_lowercase();
        let number = self.resolve_alias(&lowercase).unwrap_or_else(|| {
            let without_prefix = |prefix| lowercase.strip_prefix(prefix);
            ["python-", "cpython-", "cpython@", "v"].into_iter().find_map(without_prefix).unwrap_or(&lowercase).into()
        });

        let is_part = |part: &str| part == "x" || part.parse::<u16>().is_ok();
        let is_number = number.split('.').all(is_part) && number.split('.').count() <= 3;
        let range = if is_number { number.parse().ok().map(Range::Npm) } else { self.parse_explicit_range(text) };
        self.add(file, text, range)
    }

    /// Returns the number that a name such as `latest` stands for.
    fn resolve_alias(&self, name: &str) -> Option<String> {
        match (self.language, name) {
            (Language::Python, "latest") => Some(NEWEST_PYTHON.into()),
            (Language::Go | Language::Rust, "latest" | "stable") => Some("1".into()),
            (Language::Python | Language::Go | Language::Rust, _) => None,
            (Language::Node, "lts" | "lts/*" | "latest" | "node" | "stable") => Some(NODE_SERIES[0].to_string()),
            (Language::Node, _) => {
                let codename = name.strip_prefix("lts/")?;
                NODE_CODENAMES.iter().find(|(known, _)| *known == codename).map(|(_, major)| major.to_string())
            }
        }
    }

    /// Parses `text` only if it begins with an operator. npm's syntax is so loose that it would take other words too.
    fn parse_explicit_range(&self, text: &str) -> Option<Range> {
        if text.starts_with(['>', '<', '=', '~', '^']) { self.parse_range(text) } else { None }
    }

    fn add_range(&mut self, file: &str, text: Option<&str>) -> Result<(), ConfigError> {
        match text {
            Some(text) if !text.trim().is_empty() => self.add(file, text, self.parse_range(text)),
            _ => Ok(()),
        }
    }

    fn parse_range(&self, text: &str) -> Option<Range> {
        if text.len() > MAX_CONSTRAINT_BYTES {
            return None;
        }
        if self.language == Language::Python
            && let Ok(specifiers) = text.parse()
        {
            return Some(Range::Pep440(specifiers));
        }
        // Poetry separates bounds with commas, where npm has spaces.
        text.replace(',', " ").parse().ok().map(Range::Npm)
    }

    fn add(&mut self, file: &str, text: &str, range: Option<Range>) -> Result<(), ConfigError> {
        let Some(range) = range else {
            let example = match self.language {
                Language::Python => "CPython, such as 3.13",
                Language::Node => "Node, such as 24",
                Language::Go => "Go, such as 1.26",
                Language::Rust => "stable Rust, such as 1.95",
            };
            let quoted: String = text.chars().take(MAX_CONSTRAINT_BYTES).collect();
            let label = self.folder.label.join(file);
            return Err(ConfigError(format!("{} asks for {quoted:?}; name a version of {example}", label.display())));
        };
        self.constraints.push(Constraint { file: file.into(), text: text.into(), range });
        Ok(())
    }
}

/// Returns the string that Python code begins with, unless the expression goes on after it.
fn plain_string(code: &str) -> Option<&str> {
    let (text, rest) = code.strip_prefix(['"', '\''])?.split_once(['"', '\''])?;
    let rest = rest.trim_start();
    (rest.is_empty() || rest.starts_with([',', ')', '#'])).then_some(text)
}

/// Returns the words of each line, up to its comment.
fn words_by_line(content: &str) -> impl Iterator<Item = impl Iterator<Item = &str>> {
    content.lines().map(|line| line.split('#').next().unwrap_or_default().split_whitespace())
}
