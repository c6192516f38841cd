//! Finds what a Python project declares but its install does not follow, so that none of it is ignored in silence.

use super::PYPROJECT;
use super::managers::Manager;
use super::requirements::REQUIREMENTS;
use super::script::script_metadata;
use crate::project::folder::Folder;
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
const MANIFESTS: [&str; 2] = [PYPROJECT, "Pipfile"];

/// Names in the plan each list of dependencies other than `installed`. Fails if one of them would have to be followed.
pub fn check_other_lists(folder: Folder<'_>, installed: Option<&str>, plan: &mut Plan) -> Result<(), ConfigError> {
    let refuse = |file, advice| Err(ConfigError(format!("{file} is not installed; {advice}, or set `build`")));
    if folder.has(PDM_LOCK) && installed == Some(PYPROJECT) {
        return refuse(PDM_LOCK, "run `pdm export --prod -o requirements.txt`");
    }
    let mut unsupported = UNSUPPORTED_LISTS.into_iter().filter(|(file, _)| folder.has(file));
    let Some(installed) = installed else {
        let has_python_code = folder.entry_names().iter().any(|name| name.ends_with(".py"));
        return match unsupported.next() {
            Some((file, advice)) if has_python_code => refuse(file, advice),
            _ => Ok(()),
        };
    };

    let mut others: Vec<_> = unsupported.map(|(file, _)| file.to_owned()).collect();
    let lock_files = Manager::ALL.map(Manager::lock_file).into_iter().chain([PDM_LOCK]);
    others.extend(lock_files.filter(|file| *file != installed && folder.has(file)).map(String::from));
    let lists_dependencies = |pyproject: TomlFile| !pyproject.strings(&["project", "dependencies"]).is_empty();
    if installed == REQUIREMENTS && TomlFile::read(folder, PYPROJECT).is_ok_and(lists_dependencies) {
        others.push(format!("the dependencies in {PYPROJECT}"));
    }
    if let Some((script, metadata)) = script_metadata(folder)?
        && script != installed
        && metadata.has(&["dependencies"])
    {
        others.push(format!("the dependencies in {script}"));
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
    for name in [VERSION_FILES.as_slice(), &MANIFESTS, &[REQUIREMENTS]].concat() {
        let path = format!("{subfolder}/{name}");
        if !folder.has(&path) || installed == Some(&path) {
            continue;
        }
        let is_needed = installed.is_none() || (VERSION_FILES.contains(&name) && !is_installed_from_top);
        if is_needed {
            let label = folder.label.join(subfolder);
            return Err(ConfigError(format!(
                "{path} would not be read; deploy the folder {} instead, or move the file to the top",
                label.display()
            )));
        }
        // A workspace at the top does read its members' manifests.
        if name != PYPROJECT {
            plan.record("not read", format!("{path}, unless a file at the top includes it"), path);
        }
    }
    Ok(())
}
