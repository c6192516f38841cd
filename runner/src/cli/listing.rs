//! Decides which of a folder's files a deploy uploads, by the rules in `.gitignore`, `.hearthignore` and
//! `.dockerignore` files.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use hearth_engine::data_dir;
use hearth_model::CODE_BOUNDS;
use hearth_model::config::FUNCTION_FILE;
use hearth_templates::dockerfile::Dockerfile;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

/// The ignore files of a folder. The rules of a later file take precedence.
const IGNORE_FILES: [&str; 2] = [".gitignore", ".hearthignore"];
const MAX_PREVIEW_ENTRIES: usize = 10 * CODE_BOUNDS.entries;

/// What a deploy uploads and what it leaves out. All paths are relative to the function's folder.
#[derive(Default)]
pub struct Listing {
    /// The files and folders to upload. Each folder comes before its contents.
    pub entries: Vec<PathBuf>,
    pub left_out: Vec<PathBuf>,
    /// The symbolic links with an absolute target, which will mean something else in the sandbox.
    pub absolute_links: Vec<PathBuf>,
    /// How many of the entries are not folders.
    pub files: usize,
    pub bytes: u64,
    bytes_by_top_entry: BTreeMap<PathBuf, u64>,
    /// Whether `node_modules` is left out unless a rule includes it.
    skips_node_modules: bool,
    /// The Dockerfile whose `.dockerignore` applies as well.
    dockerfile: Option<Arc<Dockerfile>>,
    /// Whether files that cannot be uploaded are listed like any other.
    is_preview: bool,
}

impl Listing {
    /// Lists `folder`, which must be a canonical path. Ignore files apply with or without a git repository. Inside a
    /// repository, those of the parent folders apply too.
    pub fn of(folder: &Path, skips_node_modules: bool) -> anyhow::Result<Self> {
        Self { skips_node_modules, ..Self::default() }.fill(folder)
    }

    /// Lists what may be uploaded, before the folder's settings are known. Those may leave out more.
    pub fn preview(folder: &Path) -> anyhow::Result<Self> {
        Self { skips_node_modules: true, is_preview: true, ..Self::default() }.fill(folder)
    }

    /// Lists `folder` as the context of a Dockerfile.
    pub fn of_context(folder: &Path, dockerfile: &Arc<Dockerfile>) -> anyhow::Result<Self> {
        Self { dockerfile: Some(dockerfile.clone()), ..Self::default() }.fill(folder)
    }

    fn fill(mut self, folder: &Path) -> anyhow::Result<Self> {
        ensure!(
            !data_dir::is_data_dir(folder),
            "{} is also a server's data dir, whose key would be uploaded; give the function a folder of its own",
            folder.display()
        );

        let mut rules = read_repository_rules(folder)?;
        self.visit(folder, Path::new(""), &mut rules)?;
        Ok(self)
    }

    /// Lists the folder `inner` beneath `top`, recursively. `rules` holds the rules of the folders above it. Anything
    /// named `.git` is skipped, and is not reported as left out.
    fn visit(&mut self, top: &Path, inner: &Path, rules: &mut Vec<Gitignore>) -> anyhow::Result<()> {
        let folder = top.join(inner);
        let inherited_rules = rules.len();
        rules.extend(read_folder_rules(&folder)?);

        let names = fs::read_dir(&folder).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        let mut names: Vec<_> = names.with_context(|| format!("cannot list {}", folder.display()))?;
        names.retain(|name| name != ".git");
        names.sort();

        for name in names {
            let path = folder.join(&name);
            let entry = inner.join(&name);
            let metadata = path.symlink_metadata().with_context(|| format!("cannot pack {}", path.display()))?;
            let is_dir = metadata.is_dir();
            let docker_ignores =
                self.dockerfile.as_ref().is_some_and(|dockerfile| dockerfile.can_leave_out(&entry, is_dir));
            // The settings file is always uploaded, as the function would otherwise run with the defaults.
            let is_ignored =
                entry != Path::new(FUNCTION_FILE) && (docker_ignores || self.is_ignored(&path, is_dir, rules));
            if is_ignored || !can_be_code(&path, &metadata) {
                self.left_out.push(entry);
                continue;
            }

            self.add(&entry, &metadata)?;
            if metadata.is_dir() {
                self.visit(top, &entry, rules)?;
            } else if metadata.is_symlink() {
                self.check_link(entry, &fs::read_link(&path)?)?;
            }
        }

        rules.truncate(inherited_rules);
        Ok(())
    }

    /// Applies the last rule that matches `path`. If none matches, only locally installed dependencies are ignored,
    /// because they were built for this machine.
    fn is_ignored(&self, path: &Path, is_dir: bool, rules: &[Gitignore]) -> bool {
        for file_rules in rules.iter().rev() {
            let matched = file_rules.matched(path, is_dir);
            if !matched.is_none() {
                return matched.is_ignore();
            }
        }
        let is_virtualenv = path.join("pyvenv.cfg").exists();
        is_virtualenv || (self.skips_node_modules && path.ends_with("node_modules"))
    }

    /// Fails if a link leads out of the folder, and records a link whose target is absolute.
    fn check_link(&mut self, entry: PathBuf, target: &Path) -> anyhow::Result<()> {
        ensure!(
            self.is_preview || !hearth_templates::archive::climbs_out(&entry, target),
            "{} is a link that climbs out of the folder; put a copy of its target there",
            entry.display()
        );
        if target.is_absolute() {
            self.absolute_links.push(entry);
        }
        Ok(())
    }

    /// Adds an entry to the upload. Fails if the upload becomes larger than the server accepts.
    fn add(&mut self, entry: &Path, metadata: &fs::Metadata) -> anyhow::Result<()> {
        let bytes = if metadata.is_file() { metadata.len() } else { 0 };
        self.entries.push(entry.into());
        self.files += usize::from(!metadata.is_dir());
        self.bytes += bytes;
        *self.bytes_by_top_entry.entry(entry.iter().take(1).collect()).or_default() += bytes;
        let max_entries = if self.is_preview { MAX_PREVIEW_ENTRIES } else { CODE_BOUNDS.entries };
        ensure!(
            self.entries.len() <= max_entries && (self.is_preview || self.bytes <= CODE_BOUNDS.bytes),
            "the folder holds more than {} files or {}, reached at {}; list what is not needed in .hearthignore",
            CODE_BOUNDS.entries,
            ByteSize(CODE_BOUNDS.bytes),
            entry.display()
        );
        Ok(())
    }

    /// Describes the three largest entries at the top of the folder, with their sizes.
    pub fn largest(&self) -> String {
        let mut entries: Vec<_> = self.bytes_by_top_entry.iter().collect();
        entries.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        let entries =
            entries.into_iter().take(3).map(|(path, &bytes)| format!("{} ({})", path.display(), ByteSize(bytes)));
        entries.collect::<Vec<_>>().join(", ")
    }
}

/// Returns false for a server's data dir, and for the sockets and pipes that local programs leave behind.
fn can_be_code(path: &Path, metadata: &fs::Metadata) -> bool {
    metadata.is_file() || metadata.is_symlink() || (metadata.is_dir() && !data_dir::is_data_dir(path))
}

/// Returns the rules that `folder` inherits from the git repository around it, the outermost first.
fn read_repository_rules(folder: &Path) -> anyhow::Result<Vec<Gitignore>> {
    let mut rules = Vec::new();
    if let Some(root) = folder.ancestors().find(|ancestor| ancestor.join(".git").exists()) {
        rules.extend(read_ignore_file(root, ".git/info/exclude")?);
        let parents: Vec<_> = folder.ancestors().skip(1).take_while(|parent| parent.starts_with(root)).collect();
        for parent in parents.into_iter().rev() {
            rules.extend(read_folder_rules(parent)?);
        }
    }
    Ok(rules)
}

fn read_folder_rules(folder: &Path) -> anyhow::Result<Vec<Gitignore>> {
    IGNORE_FILES.iter().filter_map(|name| read_ignore_file(folder, name).transpose()).collect()
}

/// Reads an ignore file, if it exists. A rule that was misread could let a secret be uploaded, so a file with invalid
/// text or an invalid pattern is an error.
fn read_ignore_file(folder: &Path, name: &str) -> anyhow::Result<Option<Gitignore>> {
    let path = folder.join(name);
    if !path.is_file() {
        return Ok(None);
    }
    let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    // PowerShell's `>>` appends UTF-16 to a file of any encoding. Such a mixture can decode as UTF-8, but with NULs.
    ensure!(!is_malformed && !text.contains('\0'), "{} is not valid UTF-8 text; save it as UTF-8", path.display());

    let mut rules = GitignoreBuilder::new(folder);
    for line in text.split(['\r', '\n']) {
        rules.add_line(None, line).with_context(|| format!("{} has a pattern that is not valid", path.display()))?;
    }
    Ok(Some(rules.build()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes the files into a temporary folder, and lists its subfolder `app`.
    fn list(files: &[(&str, &[u8])]) -> anyhow::Result<Listing> {
        let outer = tempfile::TempDir::new().unwrap();
        for (name, content) in files {
            let path = outer.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        Listing::of(&outer.path().join("app"), false)
    }

    fn assert_lists(files: &[(&str, &[u8])], uploaded: &str, left_out: &str) {
        let listing = list(files).unwrap();
        let words = |paths: &[PathBuf]| paths.iter().map(|path| path.to_str().unwrap()).collect::<Vec<_>>().join(" ");
        assert_eq!(words(&listing.entries), uploaded);
        assert_eq!(words(&listing.left_out), left_out);
    }

    fn utf16(text: &str) -> Vec<u8> {
        text.encode_utf16().flat_map(u16::to_le_bytes).collect()
    }

    #[test]
    fn gitignore_applies_without_a_repository() {
        let files: &[(&str, &[u8])] = &[
            ("app/.gitignore", b"build/\n*.log\n!keep.log\n"),
            ("app/.hidden", b""),
            ("app/build/out", b""),
            ("app/keep.log", b""),
            ("app/other.log", b""),
        ];
        assert_lists(files, ".gitignore .hidden keep.log", "build other.log");
    }

    #[test]
    fn a_parents_gitignore_does_not_apply_without_a_repository() {
        assert_lists(&[(".gitignore", b"*.py\n"), ("app/main.py", b"")], "main.py", "");
    }

    #[test]
    fn hearth_toml_is_uploaded_even_if_it_is_ignored() {
        assert_lists(&[("app/.gitignore", b"*.toml\n"), ("app/hearth.toml", b"")], ".gitignore hearth.toml", "");
    }

    #[test]
    fn the_rules_of_the_surrounding_repository_apply() {
        let files: &[(&str, &[u8])] =
            &[(".git/info/exclude", b"mine\n"), (".gitignore", b"*.key\n"), ("app/a.key", b""), ("app/mine", b"")];
        assert_lists(files, "", "a.key mine");
    }

    #[test]
    fn hearthignore_takes_precedence_over_gitignore() {
        let files: &[(&str, &[u8])] = &[
            (".git/HEAD", b""),
            (".gitignore", b"dist/\n"),
            ("app/.hearthignore", b"!dist/\n/docs\n"),
            ("app/dist/b", b""),
            ("app/docs", b""),
        ];
        assert_lists(files, ".hearthignore dist dist/b", "docs");
    }

    #[test]
    fn a_git_folder_is_skipped_silently() {
        assert_lists(&[("app/c/.git/HEAD", b"")], "c", "");
    }

    #[test]
    fn a_data_dir_is_left_out() {
        assert_lists(&[("app/d/node-id", b""), ("app/d/api-key", b"")], "", "d");
    }

    #[test]
    fn an_ignore_file_may_have_a_byte_order_mark_and_any_line_ends() {
        for rules in ["\u{feff}.env\r\n".into(), utf16("\u{feff}.env\r\n"), "*.log\r.env\r".into()] {
            assert_lists(&[("app/.gitignore", &rules), ("app/.env", b"")], ".gitignore", ".env");
        }
    }

    #[test]
    fn an_ignore_file_in_a_mixed_or_legacy_encoding_is_refused() {
        let mixed = [b"*.log\n".to_vec(), utf16(".env\r\n")].concat();
        let latin1 = b"# gr\xfc\xdf\n.env".to_vec();
        for rules in [mixed, latin1] {
            let error = list(&[("app/.gitignore", &rules), ("app/.env", b"")]).err().unwrap().to_string();
            assert!(error.ends_with("app/.gitignore is not valid UTF-8 text; save it as UTF-8"), "{error}");
        }
    }
}
