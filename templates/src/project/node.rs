//! Projects with a `package.json`.

use serde_json::Value;

use super::command_line::CommandLine;
use super::steps::{BuildFile, Step};
use super::text::ConfigError;
use super::{Folder, MAX_LOCK_BYTES, Plan};

const FILE: &str = "package.json";
/// A lock file, how to install from it, and how to leave out what is only for development.
const INSTALLERS: [(&str, &str, &str); 4] = [
    ("package-lock.json", "npm ci", "--omit=dev"),
    ("npm-shrinkwrap.json", "npm ci", "--omit=dev"),
    ("yarn.lock", "npx --yes yarn@1 install --frozen-lockfile --cache-folder /tmp/yarn", "--production"),
    (
        "pnpm-lock.yaml",
        "npx --yes pnpm@9 install --frozen-lockfile --store-dir /tmp/pnpm --package-import-method copy",
        "--prod",
    ),
];
const DEPENDENCIES: [&str; 3] = ["dependencies", "optionalDependencies", "devDependencies"];

pub struct Package {
    json: Value,
}

impl Package {
    pub fn read(folder: Folder<'_>) -> Result<Option<Self>, ConfigError> {
        let Some(text) = folder.read(FILE)? else { return Ok(None) };
        let json = serde_json::from_str::<serde_json::Map<_, _>>(&text.content).map_err(|error| {
            let offset = text.content.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
            text.mistake(offset, format!("this is not a JSON object: {error}"))
        })?;
        Ok(Some(Self { json: json.into() }))
    }

    fn script(&self, name: &str) -> Option<&str> {
        self.json["scripts"][name].as_str().filter(|line| !line.trim().is_empty())
    }

    /// Not through npm, which would stay in each sandbox's memory, unless the script needs it.
    pub fn command(&self, folder: Folder<'_>) -> Option<CommandLine> {
        match self.script("start") {
            Some(line) if self.script("prestart").is_some() || line.contains("npm_") => {
                Some(CommandLine::shell("npm start"))
            }
            Some(line) => Some(CommandLine::shell(line)),
            None => {
                let main =
                    self.json["main"].as_str().filter(|main| folder.has(main) || self.script("build").is_some())?;
                Some(CommandLine(vec!["node".into(), main.into()]))
            }
        }
    }

    pub fn plan(&self, folder: Folder<'_>, installs: bool, plan: &mut Plan) -> Result<(), ConfigError> {
        plan.programs.push("/app/node_modules/.bin");
        plan.env.insert("NODE_ENV".into(), "production".into());
        if !installs {
            return Ok(());
        }
        let builds = self.script("build").is_some();
        let lists = DEPENDENCIES.iter().take(if builds { 3 } else { 2 }).filter_map(|list| self.json[list].as_object());
        let versions: Vec<_> = lists.flat_map(|list| list.values()).filter_map(Value::as_str).collect();
        let has_hooks = ["preinstall", "install", "postinstall"].iter().any(|name| self.script(name).is_some());
        let is_local = |version: &&str| {
            ["file:", "link:", "workspace:", "./", "../"].iter().any(|start| version.starts_with(start))
        };
        let needs_code = has_hooks || !self.json["workspaces"].is_null() || versions.iter().any(is_local);

        let (lock, install, lean) =
            INSTALLERS.into_iter().find(|(lock, ..)| folder.has(lock)).unwrap_or(("", "npm install", "--omit=dev"));
        let install = Step::Shell(if builds { install.into() } else { format!("{install} {lean}") });
        plan.installs_node_modules = needs_code || !versions.is_empty();
        if needs_code {
            plan.with_code.push(install);
        } else if !versions.is_empty() {
            // So that a change to a script leaves the packages cached, and `prepare` does not look for git.
            let mut lean_package = self.json.clone();
            lean_package["scripts"] = serde_json::json!({});
            let mut files = vec![BuildFile::text(format!("/app/{FILE}"), lean_package.to_string())];
            for name in [lock, ".npmrc"].into_iter().filter(|name| !name.is_empty()) {
                files.extend(
                    folder
                        .read_up_to(name, MAX_LOCK_BYTES)?
                        .map(|text| BuildFile::text(format!("/app/{name}"), text.content)),
                );
            }
            plan.dependencies.extend([Step::Files(files), install]);
        }
        plan.with_code.extend(builds.then(|| Step::Shell("npm run build".into())));
        Ok(())
    }
}
