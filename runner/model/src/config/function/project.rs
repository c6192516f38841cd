//! Reads a function's folder, and completes its settings with what detection finds and what the template gives.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hearth_link::message::DEFAULT_PATH;
use hearth_templates::dockerfile::{Dockerfile, skip_repeated_sync};
use hearth_templates::image::Defaults;
use hearth_templates::project::{ConfigError, Detected, Folder, MAX_SETTINGS_SIZE, NOTHING_FOUND, Plan, Text, detect};

use super::file::FunctionFile;
use super::settings::{DEFAULT_PORT, Settings};
use crate::config::name::TemplateRef;
use crate::config::recipe::BaseImage;
use crate::config::toml_file::parse_toml;

pub const FUNCTION_FILE: &str = "hearth.toml";
const NO_CMD: &str = "the Dockerfile has no CMD or ENTRYPOINT; add one, or set `command` in hearth.toml";

/// A function's folder, as far as it can be understood without its template.
pub struct Project {
    pub name: Option<String>,
    /// The template, the image or the Dockerfile that the function is built on.
    pub source: BaseImage,
    pub plan: Plan,
    /// The settings so far. An empty `command` or `user` is left for the template to decide.
    partial: Settings,
}

impl Project {
    /// Reads the folder at `path`, which need not have a `hearth.toml`. Error messages call the folder `label`.
    pub fn read(path: &Path, label: &Path) -> Result<Self, ConfigError> {
        Self::read_without(path, label, &[])
    }

    /// Reads the folder as if it lacked the files and folders `left_out`, each of which begins with `path`.
    pub fn read_without(path: &Path, label: &Path, left_out: &[PathBuf]) -> Result<Self, ConfigError> {
        let folder = Folder { path, label, left_out };
        folder.refuse_misnamed(FUNCTION_FILE)?;
        let text = match folder.read_up_to(FUNCTION_FILE, MAX_SETTINGS_SIZE)? {
            Some(text) => text,
            None => Text::decode(b"", FUNCTION_FILE)?,
        };
        let file: FunctionFile = parse_toml(&text)?;
        let mut partial = file.resolve(&text)?;
        if let Some(name) = file.dockerfile() {
            return Self::with_dockerfile(folder, name, &file, partial);
        }

        let declared = file.declared();
        let dockerfile = Dockerfile::find(folder).filter(|_| !declared.has_own_template);
        let use_it = |name| format!("`dockerfile = \"{name}\"` in {FUNCTION_FILE}");
        let Detected { command, needs_node, mut plan } =
            detect(folder, &declared).map_err(|error| match dockerfile {
                Some(name) => ConfigError(format!("{error}\nTo build the {name} instead, write {}", use_it(name))),
                None => error,
            })?;
        if let Some(name) = dockerfile {
            if command.is_none() && declared.build.is_none() {
                return Self::with_dockerfile(folder, name, &file, partial);
            }
            plan.record("not read", format!("{name}, until you write {}", use_it(name)), "other files come first");
        }

        let source = match file.base_image() {
            Some(named) => named,
            // The built-in templates have no command to fall back on.
            None if command.is_none() => return Err(ConfigError(NOTHING_FOUND.into())),
            None if needs_node => BaseImage::Template(TemplateRef::latest("node")),
            None => BaseImage::Template(TemplateRef::latest("base")),
        };
        match &source {
            BaseImage::Template(template) => partial.template = template.name.clone(),
            BaseImage::Image(reference) => partial.template = reference.clone(),
            // Only a recipe can name the others.
            _ => {}
        }
        partial.command = command.map(|line| line.0).unwrap_or_default();

        Ok(Self { name: file.name(), source, plan, partial })
    }

    /// Reads a project that its Dockerfile builds. Nothing else is detected in it.
    fn with_dockerfile(
        folder: Folder<'_>,
        name: &str,
        file: &FunctionFile,
        mut partial: Settings,
    ) -> Result<Self, ConfigError> {
        let dockerfile = Dockerfile::read(folder, name, file.target(), partial.env.clone())?;
        let mut plan = Plan { decisions: dockerfile.decisions()?, ..Plan::default() };
        if let Some(command) = file.declared().command {
            plan.decisions.retain(|decision| decision.subject != "command");
            plan.record("command", command.display(), FUNCTION_FILE);
            partial.command = command.0.clone();
        }
        skip_repeated_sync(&mut plan, name);
        if folder.has("Procfile") {
            plan.record("not read", "Procfile, because the Dockerfile builds the function", name);
        }
        partial.template = dockerfile.name.clone();
        partial.has_dockerfile = true;
        Ok(Self { name: file.name(), source: BaseImage::Dockerfile(Arc::new(dockerfile)), plan, partial })
    }

    pub fn memory_bytes(&self) -> u64 {
        self.partial.limits.memory_bytes
    }

    /// Returns the complete settings, given the defaults of the template or the image.
    pub fn settings(&self, template: &Defaults) -> Result<Settings, ConfigError> {
        let mut settings = self.partial.clone();

        // An image's own command runs as it would in a container: as root and in `/`, unless the image differs.
        let mut default_user = "sandbox";
        if settings.command.is_empty() || settings.has_dockerfile {
            settings.workdir = Some(template.workdir.clone().unwrap_or("/".into()));
            default_user = "root";
        }
        if settings.command.is_empty() {
            settings.command = template.command.clone();
        }
        if settings.command.is_empty() {
            return Err(ConfigError(if settings.has_dockerfile { NO_CMD } else { NOTHING_FOUND }.into()));
        }
        if settings.user.is_empty() {
            settings.user = template.user.as_deref().unwrap_or(default_user).into();
        }

        settings.inherited_env = self.inherited_env(template);
        let port_variable = settings.env.get("PORT").or(template.env.get("PORT"));
        settings.port = match port_variable.map(|port| port.parse()) {
            Some(Ok(port @ 1..)) => port,
            _ => template.port.filter(|port| *port > 0).unwrap_or(DEFAULT_PORT),
        };
        Ok(settings)
    }

    /// Returns the template's variables, with those of the build plan on top.
    fn inherited_env(&self, template: &Defaults) -> BTreeMap<String, String> {
        let mut env = template.env.clone();
        env.extend(self.plan.env.clone());
        if !self.plan.path_folders.is_empty() {
            let template_path = template.env.get("PATH").map_or(DEFAULT_PATH, String::as_str);
            env.insert("PATH".into(), format!("{}:{template_path}", self.plan.path_folders.join(":")));
        }
        env
    }
}
