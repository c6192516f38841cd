//! What `hearth.toml` leaves out follows from the files beside it.

use std::path::Path;

use super::text::{Mistake, Text};
use super::values::CommandLine;

/// The folder may be an upload, so a link is never followed: it could lead to any file of the host.
pub fn read(folder: &Path, label: &Path, name: &str) -> Result<Option<Text>, Mistake> {
    let (path, label) = (folder.join(name), label.join(name).display().to_string());
    match path.symlink_metadata() {
        Ok(metadata) if !metadata.is_file() => {
            Err(Mistake(format!("{label} must be a file, and not a link or a folder")))
        }
        _ => Text::read(&path, &label),
    }
}

fn exists(folder: &Path, name: &str) -> bool {
    folder.join(name).symlink_metadata().is_ok()
}

/// Notepad adds `.txt`, and on Windows and macOS nobody notices a capital.
pub fn refuse_misnamed(folder: &Path, label: &Path, name: &str) -> Result<(), Mistake> {
    let mut names = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
    match names.find(|found| found.to_string_lossy().to_lowercase().trim_end_matches(".txt") == name) {
        Some(found) => Err(Mistake(format!("{} would not be read; rename it to {name}", label.join(found).display()))),
        None => Ok(()),
    }
}

pub fn command(folder: &Path, label: &Path) -> Result<CommandLine, Mistake> {
    if let Some(procfile) = read(folder, label, "Procfile")? {
        let web =
            procfile.content.lines().find_map(|line| line.trim().strip_prefix("web")?.trim_start().strip_prefix(':'));
        let web = web.map(str::trim).filter(|line| !line.is_empty());
        return web.map(CommandLine::shell).ok_or_else(|| procfile.mistake(0, "there is no line `web: COMMAND`"));
    }
    if let Some(script) = ["main.py", "app.py"].into_iter().find(|script| exists(folder, script)) {
        return Ok(CommandLine(vec!["python3".into(), script.into()]));
    }
    Err(Mistake(match ["package.json", "index.js"].into_iter().find(|name| exists(folder, name)) {
        Some(name) => format!("{name} asks for the `node` template, which is not built yet"),
        None => "nothing says what to run: the top of the folder has no Procfile, main.py or app.py that is not ignored; set `command` in hearth.toml".into(),
    }))
}

/// Deploying without the packages would only fail later, and less clearly.
pub fn refuse_dependencies(folder: &Path, label: &Path) -> Result<(), Mistake> {
    let Some(requirements) = read(folder, label, "requirements.txt")? else { return Ok(()) };
    let mut offset = 0;
    for line in requirements.content.split_inclusive('\n') {
        if !line.trim().is_empty() && !line.trim().starts_with('#') {
            let cause = "installing requirements.txt is not built yet. Put the packages in the folder \
                         (`pip install -r requirements.txt --target .`), and set `build = []` in hearth.toml";
            return Err(requirements.mistake(offset, cause));
        }
        offset += line.len();
    }
    Ok(())
}
