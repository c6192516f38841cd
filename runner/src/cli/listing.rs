//! Which of a folder's files a deploy takes along.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use hearth_engine::data_dir;
use hearth_model::CODE_BOUNDS;
use hearth_model::config::FUNCTION_FILE;
use hearth_templates::project::Text;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

/// In each folder, the later beats the earlier.
const RULE_FILES: [&str; 2] = [".gitignore", ".hearthignore"];

/// Paths are from the top of the folder.
#[derive(Default)]
pub struct Listing {
    /// Each folder before what it holds.
    pub entries: Vec<PathBuf>,
    pub left_out: Vec<PathBuf>,
    /// Links that name a place on this machine.
    pub absolute_links: Vec<PathBuf>,
    pub files: usize,
    pub bytes: u64,
    bytes_by_top_entry: BTreeMap<PathBuf, u64>,
    skips_node_modules: bool,
}

impl Listing {
    /// `folder` is canonical. Rules hold whether or not there is a repository; inside one, those above hold too.
    pub fn of(folder: &Path, skips_node_modules: bool) -> anyhow::Result<Self> {
        ensure!(
            !data_dir::is_data_dir(folder),
            "{} is also a server's data dir, whose key would be uploaded; give the function a folder of its own",
            folder.display()
        );
        let mut rules = Vec::new();
        if let Some(top) = folder.ancestors().find(|folder| folder.join(".git").exists()) {
            rules.extend(read_rules(top, ".git/info/exclude")?);
            let above: Vec<_> = folder.ancestors().skip(1).take_while(|above| above.starts_with(top)).collect();
            for above in above.into_iter().rev() {
                rules.extend(rules_of(above)?);
            }
        }
        let mut listing = Self { skips_node_modules, ..Self::default() };
        listing.visit(folder, Path::new(""), &mut rules)?;
        Ok(listing)
    }

    fn visit(&mut self, top: &Path, inner: &Path, rules: &mut Vec<Gitignore>) -> anyhow::Result<()> {
        let folder = top.join(inner);
        let inherited = rules.len();
        rules.extend(rules_of(&folder)?);
        let names = fs::read_dir(&folder).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        let mut names: Vec<_> = names.with_context(|| format!("cannot list {}", folder.display()))?;
        names.retain(|name| name != ".git");
        names.sort();
        for name in names {
            let path = folder.join(&name);
            let entry = inner.join(&name);
            let metadata = path.symlink_metadata().with_context(|| format!("cannot pack {}", path.display()))?;
            let verdict = rules
                .iter()
                .rev()
                .map(|rules| rules.matched(&path, metadata.is_dir()))
                .find(|verdict| !verdict.is_none());
            // What was installed here is for this machine.
            let is_installed = path.join("pyvenv.cfg").exists() || self.skips_node_modules && name == "node_modules";
            // Without its settings, the function would run on defaults.
            let is_ignored =
                verdict.map_or(is_installed, |verdict| verdict.is_ignore()) && entry != Path::new(FUNCTION_FILE);
            // Sockets and pipes are left by programs that ran here, and are not code.
            let is_code =
                metadata.is_file() || metadata.is_symlink() || metadata.is_dir() && !data_dir::is_data_dir(&path);
            if is_ignored || !is_code {
                self.left_out.push(entry);
                continue;
            }
            self.count(&entry, &metadata)?;
            if metadata.is_dir() {
                self.visit(top, &entry, rules)?;
            } else if metadata.is_symlink() {
                let target = fs::read_link(&path)?;
                ensure!(
                    !hearth_templates::archive::climbs_out(&entry, &target),
                    "{} is a link that climbs out of the folder; put a copy of its target there",
                    entry.display()
                );
                self.absolute_links.extend(target.is_absolute().then_some(entry));
            }
        }
        rules.truncate(inherited);
        Ok(())
    }

    fn count(&mut self, entry: &Path, metadata: &fs::Metadata) -> anyhow::Result<()> {
        let bytes = if metadata.is_file() { metadata.len() } else { 0 };
        self.entries.push(entry.into());
        self.files += usize::from(!metadata.is_dir());
        self.bytes += bytes;
        *self.bytes_by_top_entry.entry(entry.iter().take(1).collect()).or_default() += bytes;
        ensure!(
            self.entries.len() <= CODE_BOUNDS.entries && self.bytes <= CODE_BOUNDS.bytes,
            "the folder holds more than {} files or {}, reached at {}; list what is not needed in .hearthignore",
            CODE_BOUNDS.entries,
            ByteSize(CODE_BOUNDS.bytes),
            entry.display()
        );
        Ok(())
    }

    /// The three largest entries at the top, in words.
    pub fn largest(&self) -> String {
        let mut entries: Vec<_> = self.bytes_by_top_entry.iter().collect();
        entries.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        let entries =
            entries.into_iter().take(3).map(|(path, &bytes)| format!("{} ({})", path.display(), ByteSize(bytes)));
        entries.collect::<Vec<_>>().join(", ")
    }
}

fn rules_of(folder: &Path) -> anyhow::Result<Vec<Gitignore>> {
    RULE_FILES.iter().filter_map(|name| read_rules(folder, name).transpose()).collect()
}

/// A rule that went unread could let a secret be uploaded, so any encoding is taken, and a bad pattern is refused.
fn read_rules(folder: &Path, name: &str) -> anyhow::Result<Option<Gitignore>> {
    let path = folder.join(name);
    if !path.is_file() {
        return Ok(None);
    }
    let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    // PowerShell's `>>` adds UTF-16 to a file of any encoding.
    let salvage = |_| String::from_utf8_lossy(&bytes).replace(['\0', '\u{feff}', '\u{fffd}'], "").replace('\r', "\n");
    let mut rules = GitignoreBuilder::new(folder);
    for line in Text::decode(&bytes, name).map_or_else(salvage, |text| text.content).lines() {
        rules.add_line(None, line).with_context(|| format!("{} has a pattern that is not valid", path.display()))?;
    }
    Ok(Some(rules.build()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is taken of `app`, and what is left out.
    fn listed(files: &[(&str, &[u8])]) -> [String; 2] {
        let outer = tempfile::TempDir::new().unwrap();
        for (name, content) in files {
            fs::create_dir_all(outer.path().join(name).parent().unwrap()).unwrap();
            fs::write(outer.path().join(name), content).unwrap();
        }
        let listing = Listing::of(&outer.path().join("app"), false).unwrap();
        [listing.entries, listing.left_out]
            .map(|paths| paths.iter().map(|path| path.to_str().unwrap()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn gitignore_holds_without_a_repository_but_hearth_toml_always_goes() {
        let [taken, left_out] = listed(&[
            (".gitignore", b"*.py\n"),
            ("app/.gitignore", "\u{feff}.env\r\nbuild/\r\n*.toml\r\n*.log\r\n!keep.log\r\n".as_bytes()),
            ("app/.env", b""),
            ("app/.hidden", b""),
            ("app/build/out", b""),
            ("app/hearth.toml", b""),
            ("app/keep.log", b""),
            ("app/main.py", b""),
            ("app/other.log", b""),
        ]);
        assert_eq!([taken, left_out], [".gitignore .hidden hearth.toml keep.log main.py", ".env build other.log"]);
    }

    #[test]
    fn inside_a_repository_its_rules_hold_too_and_hearthignore_beats_them() {
        let [taken, left_out] = listed(&[
            (".git/info/exclude", b"mine\n"),
            (".gitignore", b"*.key\ndist/\n"),
            ("app/.hearthignore", b"!dist/\n/docs\n"),
            ("app/a.key", b""),
            ("app/c/.git/HEAD", b""),
            ("app/dist/b", b""),
            ("app/docs", b""),
            ("app/mine", b""),
        ]);
        assert_eq!([taken, left_out], [".hearthignore c dist dist/b", "a.key docs mine"]);
    }

    #[test]
    fn secrets_stay_behind_however_the_rules_were_saved_and_so_does_a_data_dir() {
        let utf16: Vec<u8> = ".env\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for rules in
            [[b"\xff\xfe", &utf16[..]].concat(), [b"*.log\n", &utf16[..]].concat(), b"# gr\xfc\xdf\n.env".into()]
        {
            let files =
                [("app/.gitignore", &rules[..]), ("app/.env", b""), ("app/d/node-id", b""), ("app/d/api-key", b"")];
            assert_eq!(listed(&files), [".gitignore", ".env d"]);
        }
    }
}
