//! `hearth new` writes the files of a starter function into a folder.

use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{Context, bail};
use clap::builder::PossibleValuesParser;
use hearth_model::config::{check_name, name_from_folder};
use hearth_templates::starters::STARTERS;

use super::output::print;

#[derive(clap::Args)]
pub struct New {
    /// The kind of starter
    #[arg(value_parser = PossibleValuesParser::new(STARTERS.iter().map(|starter| starter.kind)))]
    kind: String,
    /// The folder to write; its name becomes the function's
    #[arg(value_name = "DIR")]
    path: PathBuf,
}

impl New {
    pub fn run(self) -> anyhow::Result<()> {
        let files = STARTERS.iter().filter(|starter| starter.kind == self.kind).flat_map(|starter| starter.files);
        let exists = |name: &str| self.path.join(name).symlink_metadata().is_ok();
        // A fresh repository often has a `.gitignore` already, which is kept.
        let files: Vec<_> = files.filter(|(name, _)| *name != ".gitignore" || !exists(name)).collect();
        if let Some((name, _)) = files.iter().find(|(name, _)| exists(name)) {
            bail!("{} exists, so nothing was written; choose another folder", self.path.join(name).display());
        }

        fs::create_dir_all(&self.path).with_context(|| format!("cannot make {}", self.path.display()))?;
        for (name, content) in files {
            let path = self.path.join(name);
            let mode = if content.starts_with("#!") { 0o777 } else { 0o666 };
            let file = fs::File::options().write(true).create_new(true).mode(mode).open(&path);
            file.and_then(|mut file| file.write_all(content.as_bytes()))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }

        print(format!("Wrote a {} function. Run it with:\n\n    {}\n", self.kind, self.up_command()?))
    }

    /// Returns the shell command that runs the new function.
    fn up_command(&self) -> anyhow::Result<String> {
        let folder = self.path.canonicalize()?;
        let default_name = name_from_folder(&folder.file_name().unwrap_or_default().to_string_lossy());
        let name_flag = if check_name(&default_name).is_ok() { "" } else { " --name hello" };

        let path = self.path.to_string_lossy();
        // A path that begins with a dash would be taken for a flag.
        let prefix = if path.starts_with('-') { "./" } else { "" };
        Ok(format!("hearth up {prefix}{}{name_flag}", shlex::try_quote(&path)?))
    }
}
