//! Detects the command and the build steps of a project that has a `package.json`.

use serde_json::Value;

use super::command_line::CommandLine;
use super::folder::Folder;
use super::plan::{BuildFile, Plan, Step};
use super::text::{ConfigError, SizeLimit};

const PACKAGE_JSON: &str = "package.json";
/// A lock file is copied and never parsed, so it may be larger than other files.
const MAX_LOCK_FILE_SIZE: SizeLimit = SizeLimit::MiB(32);
/// A dependency whose version starts with one of these is a path in the project.
const LOCAL_VERSION_PREFIXES: [&str; 5] = ["file:", "link:", "workspace:", "./", "../"];

/// One way to install a project's dependencies.
struct Installer {
    lock_file: Option<&'static str>,
    command: &'static str,
    /// The flag that leaves out the dependencies that are only for development.
    production_flag: &'static str,
}

/// The first installer whose lock file exists is used.
const INSTALLERS: &[Installer] = &[
    Installer { lock_file: Some("package-lock.json"), command: "npm ci", production_flag: "--omit=dev" },
    Installer { lock_file: Some("npm-shrinkwrap.json"), command: "npm ci", production_flag: "--omit=dev" },
    Installer {
        lock_file: Some("yarn.lock"),
        command: "npx --yes yarn@1 install --frozen-lockfile --cache-folder /tmp/yarn",
        production_flag: "--production",
    },
    Installer {
        lock_file: Some("pnpm-lock.yaml"),
        command: "npx --yes pnpm@9 install --frozen-lockfile --store-dir /tmp/pnpm --package-import-method copy",
        production_flag: "--prod",
    },
];
const WITHOUT_LOCK_FILE: &Installer =
    &Installer { lock_file: None, command: "npm install", production_flag: "--omit=dev" };

impl Installer {
    fn choose(folder: Folder<'_>) -> &'static Self {
        let has_lock_file = |installer: &&Self| installer.lock_file.is_some_and(|name| folder.has(name));
        INSTALLERS.iter().find(has_lock_file).unwrap_or(WITHOUT_LOCK_FILE)
    }
}

/// Adds the environment that every Node package runs in.
pub fn add_environment(plan: &mut Plan) {
    plan.path_folders.push("/app/node_modules/.bin");
    plan.env.insert("NODE_ENV".into(), "production".into());
}

/// A parsed `package.json`.
pub struct Package {
    json: Value,
}

impl Package {
    /// Reads the folder's `package.json`. Returns `None` if there is none.
    pub fn read(folder: Folder<'_>) -> Result<Option<Self>, ConfigError> {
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

    /// Returns the command that the `start` script or `main` gives.
    pub fn command(&self, folder: Folder<'_>) -> Option<CommandLine> {
        if let Some(start) = self.script("start") {
            // npm would stay in each sandbox's memory, so it is used only for its `prestart` hook or its variables.
            let needs_npm = self.has_script("prestart") || start.contains("npm_");
            return Some(CommandLine::shell(if needs_npm { "npm start" } else { start }));
        }

        let main = self.json["main"].as_str()?;
        // A build script may write the file later.
        let will_exist = folder.has(main) || self.has_script("build");
        will_exist.then(|| CommandLine(vec!["node".into(), main.into()]))
    }

    /// Adds the steps that install the dependencies and run the `build` script.
    pub fn add_build_steps(&self, folder: Folder<'_>, plan: &mut Plan) -> Result<(), ConfigError> {
        let installer = Installer::choose(folder);
        let install = if self.needs_dev_dependencies() {
            Step::Shell(installer.command.into())
        } else {
            Step::Shell(format!("{} {}", installer.command, installer.production_flag))
        };

        if self.install_needs_code() {
            plan.installs_node_modules = true;
            plan.with_code.push(install);
        } else if !self.dependency_versions().is_empty() {
            plan.installs_node_modules = true;
            plan.dependencies.push(Step::Files(self.files_for_install(folder, installer)?));
            plan.dependencies.push(install);
        }

        if self.has_script("build") {
            plan.with_code.push(Step::Shell("npm run build".into()));
        }
        Ok(())
    }

    fn script(&self, name: &str) -> Option<&str> {
        self.json["scripts"][name].as_str().filter(|line| !line.trim().is_empty())
    }

    fn has_script(&self, name: &str) -> bool {
        self.script(name).is_some()
    }

    fn needs_dev_dependencies(&self) -> bool {
        self.has_script("build")
    }

    /// Returns the version of each dependency that will be installed.
    fn dependency_versions(&self) -> Vec<&str> {
        let mut keys = vec!["dependencies", "optionalDependencies"];
        if self.needs_dev_dependencies() {
            keys.push("devDependencies");
        }
        let tables = keys.into_iter().filter_map(|key| self.json[key].as_object());
        tables.flat_map(|table| table.values()).filter_map(Value::as_str).collect()
    }

    /// Returns whether the install reads the project's own files, and so cannot run before the code is added.
    fn install_needs_code(&self) -> bool {
        let has_install_hook = ["preinstall", "install", "postinstall"].iter().any(|name| self.has_script(name));
        let has_workspaces = !self.json["workspaces"].is_null();
        let is_local = |version: &str| LOCAL_VERSION_PREFIXES.iter().any(|prefix| version.starts_with(prefix));
        has_install_hook || has_workspaces || self.dependency_versions().into_iter().any(is_local)
    }

    /// Returns the files that an install needs if it runs before the code is added.
    fn files_for_install(&self, folder: Folder<'_>, installer: &Installer) -> Result<Vec<BuildFile>, ConfigError> {
        // Without the scripts, editing one leaves the packages cached, and `prepare` does not look for git.
        let mut without_scripts = self.json.clone();
        without_scripts["scripts"] = serde_json::json!({});

        let mut files = vec![BuildFile::text(format!("/app/{PACKAGE_JSON}"), without_scripts.to_string())];
        for name in installer.lock_file.into_iter().chain([".npmrc"]) {
            if let Some(text) = folder.read_up_to(name, MAX_LOCK_FILE_SIZE)? {
                files.push(BuildFile::text(format!("/app/{name}"), text.content));
            }
        }
        Ok(files)
    }
}
