//! Detects the command and the build steps of a project that has a `package.json`.

mod manager;

use serde_json::Value;

use self::manager::{Kind, LOCK_FILES, Manager, PNPM_WORKSPACE};
use super::command_line::CommandLine;
use super::folder::Folder;
use super::plan::{BuildFile, Plan, Step};
use super::text::ConfigError;

pub const PACKAGE_JSON: &str = "package.json";
/// A dependency whose version starts with one of these is a path in the project.
const LOCAL_VERSION_PREFIXES: [&str; 5] = ["file:", "link:", "workspace:", "./", "../"];
/// The scripts that a package manager runs as it installs.
const INSTALL_SCRIPTS: [&str; 3] = ["preinstall", "install", "postinstall"];
/// A `prepare` script with one of these sets up git's hooks, and would fail without a repository.
const GIT_HOOK_WORDS: [&str; 3] = ["git ", "hook", "husky"];
/// If the project has one of these, then the install reads more of its files than Hearth could pick out.
const READ_BY_INSTALLS: [&str; 5] = [PNPM_WORKSPACE, ".pnpmfile.cjs", ".yarn", "patches", "prisma"];
const SETTINGS_FILES: [&str; 2] = [".npmrc", ".yarnrc"];

/// Adds the environment that every Node package runs in.
pub fn add_environment(plan: &mut Plan) {
    plan.path_folders.push("/app/node_modules/.bin");
    plan.env.insert("NODE_ENV".into(), "production".into());
}

/// A parsed `package.json`.
pub struct Package {
    pub(super) json: Value,
}

impl Package {
    /// Reads the folder's `package.json`. Returns `None` if there is none.
    pub fn read(folder: Folder<'_>) -> Result<Option<Self>, ConfigError> {
        folder.refuse_misnamed(PACKAGE_JSON)?;
        let Some(text) = folder.read(PACKAGE_JSON)? else { return Ok(None) };
        match serde_json::from_str(&text.content) {
            Ok(object) => Ok(Some(Self { json: Value::Object(object) })),
            Err(error) => {
                let lines_before = text.content.split_inclusive('\n').take(error.line().saturating_sub(1));
                let offset = lines_before.map(str::len).sum();
                Err(text.error_at(offset, format!("this is not a JSON object: {error}")))
            }
        }
    }

    /// Returns the command that the `start` script gives, or else `main` if that file exists.
    pub fn command(&self, folder: Folder<'_>, is_installed_by_hearth: bool) -> Option<CommandLine> {
        let Some(start) = self.script("start") else {
            let exists = |main: &&str| folder.has(main) || folder.has(&format!("{main}.js"));
            return self.json["main"].as_str().filter(exists).map(run_with_node);
        };

        // The package manager would stay in each sandbox's memory, so it is used only for its `prestart` hook or its
        // variables. Under Yarn Berry, Node may find no package without it.
        let line = match Manager::choose(folder, self) {
            Ok(Manager { kind: Kind::YarnBerry, .. }) if is_installed_by_hearth => "yarn start",
            _ if self.has_script("prestart") || start.contains("npm_") => "npm start",
            _ => start,
        };
        Some(CommandLine::shell(line))
    }

    /// Returns the command for a `main` that does not exist yet, if there is a `build` script that may write it.
    pub fn command_for_built_main(&self) -> Option<CommandLine> {
        let main = self.json["main"].as_str()?;
        // A build reads TypeScript, and does not write it.
        let may_be_built = self.has_script("build") && !main.ends_with(".ts");
        may_be_built.then(|| run_with_node(main))
    }

    /// Adds the steps that install the dependencies and run the `build` script. `words` are those of the function's
    /// command.
    pub fn add_build_steps(&self, folder: Folder<'_>, words: &[&str], plan: &mut Plan) -> Result<(), ConfigError> {
        let manager = Manager::choose(folder, self)?;
        plan.record("manager", manager.description(), manager.file);
        for (file, _) in LOCK_FILES {
            if manager.lock_file != Some(file) && folder.has(file) {
                plan.record("not read", format!("{file}, because the manager is {}", manager.program()), manager.file);
            }
        }
        manager.add_setup(plan);

        let includes_dev = self.needs_dev_dependencies(folder, words);
        let versions = self.dependency_versions(includes_dev);
        let needs_code = manager.kind == Kind::YarnBerry || self.install_needs_code(folder, &versions);
        if needs_code || !versions.is_empty() {
            let line = manager.install_line(includes_dev);
            plan.record("install", &line, manager.lock_file.unwrap_or(PACKAGE_JSON));
            plan.installs_node_modules = true;
            if needs_code {
                plan.with_code.push(Step::Shell(line));
            } else {
                plan.dependencies.extend([Step::Files(self.files_for_install(folder, &manager)?), Step::Shell(line)]);
            }
        }

        if self.has_script("build") {
            let line = format!("{} run build", manager.program());
            plan.record("build", &line, PACKAGE_JSON);
            plan.with_code.push(Step::Shell(line));
        }
        Ok(())
    }

    /// Installs the project's package manager if the user's own build steps call it. `words` are those of the steps.
    pub fn add_manager_if_named(&self, folder: Folder<'_>, words: &[&str], plan: &mut Plan) {
        // The steps may bring a manager that Hearth does not know, such as Bun.
        if let Ok(manager) = Manager::choose(folder, self)
            && words.contains(&manager.program())
        {
            plan.record("manager", manager.description(), manager.file);
            manager.add_setup(plan);
        }
    }

    fn script(&self, name: &str) -> Option<&str> {
        self.json["scripts"][name].as_str().filter(|line| !line.trim().is_empty())
    }

    fn has_script(&self, name: &str) -> bool {
        self.script(name).is_some()
    }

    /// Returns whether the project has to run a script as it is installed.
    fn has_install_script(&self) -> bool {
        let sets_up_git = |line: &str| GIT_HOOK_WORDS.iter().any(|word| line.contains(word));
        // Beside a `build` script, `prepare` usually repeats that for a package that is published.
        let builds_in_prepare =
            !self.has_script("build") && self.script("prepare").is_some_and(|line| !sets_up_git(line));
        builds_in_prepare || INSTALL_SCRIPTS.iter().any(|name| self.has_script(name))
    }

    /// Returns whether any of the project's own scripts will run, or its command names a dev dependency such as tsx.
    fn needs_dev_dependencies(&self, folder: Folder<'_>, words: &[&str]) -> bool {
        let start_words = self.script("start").unwrap_or_default().split(' ');
        let is_dev_dependency = |word: &str| !self.json["devDependencies"][word].is_null();
        let names_one = words.iter().copied().chain(start_words).any(is_dev_dependency);
        let runs_install_scripts = self.install_needs_code(folder, &self.dependency_versions(false));
        names_one || runs_install_scripts || self.has_script("build") || self.has_script("prestart")
    }

    /// Returns the version of each dependency that will be installed.
    fn dependency_versions(&self, includes_dev: bool) -> Vec<&str> {
        let mut keys = vec!["dependencies", "optionalDependencies"];
        if includes_dev {
            keys.push("devDependencies");
        }
        let tables = keys.into_iter().filter_map(|key| self.json[key].as_object());
        tables.flat_map(|table| table.values()).filter_map(Value::as_str).collect()
    }

    /// Returns whether the install reads the project's own files, and so cannot run before the code is added.
    fn install_needs_code(&self, folder: Folder<'_>, versions: &[&str]) -> bool {
        let is_local = |version: &&str| LOCAL_VERSION_PREFIXES.iter().any(|prefix| version.starts_with(prefix));
        self.has_install_script()
            || !self.json["workspaces"].is_null()
            || versions.iter().any(is_local)
            || READ_BY_INSTALLS.iter().any(|name| folder.has(name))
    }

    /// Returns the files that an install needs if it runs before the code is added.
    fn files_for_install(&self, folder: Folder<'_>, manager: &Manager) -> Result<Vec<BuildFile>, ConfigError> {
        // Without the scripts, editing one leaves the packages cached, and husky does not look for git.
        let mut without_scripts = self.json.clone();
        without_scripts["scripts"] = serde_json::json!({});

        let names: Vec<_> = manager.lock_file.into_iter().chain(SETTINGS_FILES).collect();
        let mut files = vec![BuildFile::text(format!("/app/{PACKAGE_JSON}"), without_scripts.to_string())];
        files.extend(folder.copies_of(&names)?);
        Ok(files)
    }
}

fn run_with_node(file: &str) -> CommandLine {
    CommandLine(vec!["node".into(), file.into()])
}
