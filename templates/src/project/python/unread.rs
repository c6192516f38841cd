//! Finds what a Python project declares but its install does not follow, so that none of it is ignored in silence.

use super::managers::Manager;
use super::requirements::REQUIREMENTS;
use super::{Needs, PYPROJECT};
use crate::project::folder::Folder;
use crate::project::node::PACKAGE_JSON;
use crate::project::plan::Plan;
use crate::project::text::ConfigError;
use crate::project::toml_file::TomlFile;

/// The lists of dependencies that Hearth cannot install, each with what to do instead.
const UNSUPPORTED_LISTS: [(&str, &str); 4] = [
    ("environment.yml", "list the packages in requirements.txt"),
    ("environment.yaml", "list the packages in requirements.txt"),
    ("requirement.txt", "rename it to requirements.txt"),
    ("requirements.in", "compile it to requirements.txt"),
];
const PDM_LOCK: &str = "pdm.lock";
/// These count only at the top of the deployed folder.
const VERSION_FILES: [&str; 2] = [".python-version", "runtime.txt"];

/// Names in the plan each list of dependencies other than `installed`. Fails if one of them would have to be followed.
pub fn check_other_lists(
    folder: Folder<'_>,
    needs: &Needs<'_>,
    installed: Option<&str>,
    plan: &mut Plan,
) -> Result<(), ConfigError> {
    let refuse = |file, advice| Err(ConfigError(format!("{file} is not installed; {advice}, or set `build`")));
    if folder.has(PDM_LOCK) && installed == Some(PYPROJECT) {
        return refuse(PDM_LOCK, "run `pdm export --prod -o requirements.txt`");
    }
    let unsupported = UNSUPPORTED_LISTS.into_iter().filter(|(file, _)| folder.has(file));
    let Some(installed) = installed else {
        // In a Node project, a Python file is more likely a helper.
        let has_python_file = folder.entry_names().iter().any(|name| name.ends_with(".py"));
        let is_python = needs.app.is_some() || (has_python_file && !folder.has(PACKAGE_JSON));
        for (file, advice) in unsupported {
            if is_python {
                return refuse(file, advice);
            }
            plan.record("not read", format!("{file}; {advice}"), file);
        }
        return Ok(());
    };

    let mut others: Vec<_> = unsupported.map(|(file, _)| file.to_owned()).collect();
    let lock_files = Manager::ALL.map(Manager::lock_file).into_iter().chain([PDM_LOCK]);
    others.extend(lock_files.filter(|file| *file != installed && folder.has(file)).map(String::from));
    if installed == REQUIREMENTS && lists_dependencies(folder, PYPROJECT) {
        others.push(format!("the dependencies in {PYPROJECT}"));
    }
    if let Some(script) = needs.script
        && script.path != installed
        && script.metadata.has(&["dependencies"])
    {
        others.push(format!("the dependencies in {}", script.path));
    }
    for other in others {
        plan.record("not read", format!("{other}, because {installed} comes first"), installed);
    }
    Ok(())
}

/// Checks the files beside an app that is in `subfolder`. Fails if they show that the project really begins there.
pub fn check_app_folder(
    folder: Folder<'_>,
    subfolder: &str,
    installed: Option<&str>,
    plan: &mut Plan,
) -> Result<(), ConfigError> {
    let is_installed_from_top = installed.is_some_and(|file| !file.starts_with(&format!("{subfolder}/")));
    let lists = [PYPROJECT, "Pipfile", REQUIREMENTS].into_iter().chain(UNSUPPORTED_LISTS.map(|(file, _)| file));
    for name in lists.chain(VERSION_FILES) {
        let path = format!("{subfolder}/{name}");
        let declares_something = match name {
            // A workspace at the top reads its members' manifests.
            PYPROJECT => installed != Some(Manager::Uv.lock_file()) && lists_dependencies(folder, &path),
            // Without another list, this one has been installed, unless it is empty.
            REQUIREMENTS => is_installed_from_top && folder.has(&path),
            _ => folder.has(&path),
        };
        if !declares_something {
            continue;
        }

        let has_replacement =
            if VERSION_FILES.contains(&name) { is_installed_from_top || folder.has(name) } else { installed.is_some() };
        if !has_replacement {
            let label = folder.label.join(subfolder);
            return Err(ConfigError(format!(
                "{path} would not be read; deploy the folder {} instead, or move the file to the top",
                label.display()
            )));
        }
        plan.record("not read", format!("{path}, unless a file at the top includes it"), path);
    }
    Ok(())
}

fn lists_dependencies(folder: Folder<'_>, pyproject: &str) -> bool {
    TomlFile::read(folder, pyproject).is_ok_and(|file| {
        !file.strings(&["project", "dependencies"]).is_empty() || file.has(&["tool", "poetry", "dependencies"])
    })
}
