//! A template's recipe: a base image, and then the packages, files, variables and steps that are added to it.

mod files;
mod start;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hearth_link::message::DEFAULT_PATH;
use hearth_templates::dockerfile::Dockerfile;
use hearth_templates::image::{Defaults, SandboxDefaults, check_reference};
use hearth_templates::project::{CommandLine, ConfigError, Folder, Step, Text, check_steps};
use serde::Deserialize;
use toml::Spanned;

use self::files::FileCollector;
use self::start::StartTable;
use super::name::{TemplateRef, check_user};
use super::toml_file::{parse_toml, refuse_settings_under_env};
use super::values::{Count, Cpus, Env, Size};

const MIB: u64 = 1 << 20;
const MAX_WARM: usize = 100;

/// The keys that belong above all tables.
const PLAIN_KEYS: [&str; 13] = [
    "from",
    "image",
    "dockerfile",
    "packages",
    "steps",
    "workdir",
    "user",
    "command",
    "memory",
    "cpus",
    "disk",
    "warm",
    "sudo",
];

/// What a template or a function is built on. Messages call this its source.
#[derive(Debug, Clone)]
pub enum BaseImage {
    /// A template on the server.
    Template(TemplateRef),
    /// An image in a registry.
    Image(String),
    /// An image that was saved to a file or a folder.
    Archive(PathBuf),
    /// A tar of a root filesystem.
    Rootfs(PathBuf),
    /// A fresh Debian system with these packages.
    Debian { suite: String, packages: Vec<String> },
    /// The target stage of a Dockerfile, whose context is uploaded with it.
    Dockerfile(Arc<Dockerfile>),
}

/// A recipe that has been read and checked.
pub struct Recipe {
    pub name: Option<String>,
    pub source: BaseImage,
    pub steps: Vec<Step>,
    /// The files that the steps copy, relative to the recipe's folder.
    pub local_files: Vec<PathBuf>,
    /// The defaults that the recipe itself sets.
    own_defaults: Defaults,
}

impl Recipe {
    /// Reads a recipe. The paths in its `[files]` table are relative to `folder`.
    pub fn read(text: &Text, folder: &Path) -> Result<Self, ConfigError> {
        refuse_settings_under_env(text, &PLAIN_KEYS)?;
        let file: RecipeFile = parse_toml(text)?;
        file.check(text)?;
        let source = file.base_image(text, folder)?;
        let sandbox = file.sandbox_defaults(text)?;

        let mut collector = FileCollector::new(folder);
        for (to, from) in &file.files {
            collector.add(from, to.get_ref()).map_err(|cause| text.error_in(to, cause))?;
        }

        let mut steps = Vec::new();
        let packages = file.packages();
        // A fresh Debian system is installed with its packages, so they need no step.
        if !packages.is_empty() && !matches!(source, BaseImage::Debian { .. }) {
            steps.push(Step::Packages(packages));
        }
        if !collector.build_files.is_empty() {
            steps.push(Step::Files(collector.build_files));
        }
        if let Some(lines) = file.steps {
            steps.extend(lines.into_inner().into_iter().map(Step::Shell));
        }

        let own_defaults = Defaults {
            env: file.env.0,
            workdir: file.workdir.map(Spanned::into_inner),
            user: file.user.map(Spanned::into_inner),
            command: file.command.map(|line| line.0).unwrap_or_default(),
            sandbox,
            ..Defaults::default()
        };
        let name = file.name.map(Spanned::into_inner);
        Ok(Self { name, source, steps, local_files: collector.local_paths, own_defaults })
    }

    /// Returns the template's defaults: the recipe's own, on top of those `inherited` from its base image.
    pub fn defaults(&self, inherited: &Defaults) -> Defaults {
        let own = self.own_defaults.clone();

        let mut env = inherited.env.clone();
        for (name, value) in own.env {
            let previous = match inherited.env.get(&name) {
                Some(previous) => previous,
                None if name == "PATH" => DEFAULT_PATH,
                None => "",
            };
            let expanded = expand_own_name(&name, &value, previous);
            env.insert(name, expanded);
        }

        Defaults {
            env,
            workdir: own.workdir.or(inherited.workdir.clone()),
            user: own.user.or(inherited.user.clone()),
            entrypoint_words: if own.command.is_empty() { inherited.entrypoint_words } else { 0 },
            command: if own.command.is_empty() { inherited.command.clone() } else { own.command },
            sandbox: own.sandbox.on_top_of(&inherited.sandbox),
            ..inherited.clone()
        }
    }
}

/// Puts `previous` in place of `$NAME` or `${NAME}` in a list such as `/mine:$PATH`. Nothing else is expanded.
fn expand_own_name(name: &str, value: &str, previous: &str) -> String {
    let bare = format!("${name}");
    let braced = format!("${{{name}}}");
    let parts: Vec<_> =
        value.split(':').map(|part| if part == bare || part == braced { previous } else { part }).collect();
    parts.join(":")
}

/// Fails if there is a `target` but no `dockerfile`.
pub(super) fn check_target(
    text: &Text,
    target: &Option<Spanned<String>>,
    dockerfile: &Option<Spanned<String>>,
) -> Result<(), ConfigError> {
    match (target, dockerfile) {
        (Some(target), None) => {
            Err(text.error_in(target, "`target` names a stage of a Dockerfile; set `dockerfile` too"))
        }
        _ => Ok(()),
    }
}

/// A recipe as it is written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RecipeFile {
    name: Option<Spanned<String>>,
    from: Option<Spanned<TemplateRef>>,
    image: Option<Spanned<String>>,
    archive: Option<Spanned<PathBuf>>,
    rootfs: Option<Spanned<PathBuf>>,
    debian: Option<Spanned<String>>,
    dockerfile: Option<Spanned<String>>,
    target: Option<Spanned<String>>,
    packages: Option<Spanned<Vec<String>>>,
    /// Maps a path in the template to a path beside the recipe.
    #[serde(default)]
    files: BTreeMap<Spanned<String>, PathBuf>,
    #[serde(default)]
    env: Env,
    steps: Option<Spanned<Vec<String>>>,
    workdir: Option<Spanned<String>>,
    user: Option<Spanned<String>>,
    command: Option<CommandLine>,
    memory: Option<Size<{ 64 * MIB }>>,
    cpus: Option<Cpus>,
    disk: Option<Size<MIB>>,
    warm: Option<Count<0, MAX_WARM>>,
    sudo: Option<bool>,
    start: Option<StartTable>,
}

impl RecipeFile {
    fn check(&self, text: &Text) -> Result<(), ConfigError> {
        text.check(&self.name, |name| check_template_name(name))?;
        check_target(text, &self.target, &self.dockerfile)?;
        text.check(&self.image, |image| check_reference(image))?;
        text.check(&self.user, |user| check_user(user))?;
        text.check(&self.steps, |steps| check_steps(steps))?;
        text.check(&self.workdir, |workdir| check_workdir(workdir))?;
        text.check(&self.debian, |suite| check_suite(suite))?;
        text.check(&self.packages, |names| check_packages(names))
    }

    fn sandbox_defaults(&self, text: &Text) -> Result<SandboxDefaults, ConfigError> {
        Ok(SandboxDefaults {
            memory_bytes: self.memory.map(|size| size.0),
            millicpus: self.cpus.map(Cpus::thousandths),
            disk_bytes: self.disk.map(|size| size.0),
            warm: self.warm.map(|count| count.0),
            sudo: self.sudo,
            start: self.start.clone().map(|table| table.check(text)).transpose()?,
            build_env: BTreeMap::new(),
        })
    }

    fn packages(&self) -> Vec<String> {
        self.packages.clone().map(Spanned::into_inner).unwrap_or_default()
    }

    /// Returns the one base image that the recipe must name.
    fn base_image(&self, text: &Text, folder: &Path) -> Result<BaseImage, ConfigError> {
        fn convert<T: Clone>(
            setting: &Option<Spanned<T>>,
            to_base_image: impl FnOnce(T) -> BaseImage,
        ) -> Option<Spanned<BaseImage>> {
            let setting = setting.clone()?;
            Some(Spanned::new(setting.span(), to_base_image(setting.into_inner())))
        }
        let dockerfile = match &self.dockerfile {
            Some(name) => {
                let context = Folder { path: folder, label: Path::new(""), left_out: &[] };
                let target = self.target.as_ref().map(|target| target.get_ref().as_str());
                let dockerfile = Dockerfile::read(context, name.get_ref(), target, self.env.0.clone())?;
                Some(Spanned::new(name.span(), Arc::new(dockerfile)))
            }
            None => None,
        };
        let candidates = [
            convert(&dockerfile, BaseImage::Dockerfile),
            convert(&self.from, BaseImage::Template),
            convert(&self.image, BaseImage::Image),
            convert(&self.archive, BaseImage::Archive),
            convert(&self.rootfs, BaseImage::Rootfs),
            convert(&self.debian, |suite| BaseImage::Debian { suite, packages: self.packages() }),
        ];

        let named: Vec<_> = candidates.into_iter().flatten().collect();
        if let [only] = named.as_slice() {
            return Ok(only.get_ref().clone());
        }
        let last_offset = named.iter().map(|source| source.span().start).max().unwrap_or(0);
        let cause = "a recipe has one source: `from` (a template, such as \"base\"), `image`, `dockerfile`, `archive`, `rootfs` \
             or `debian`";
        Err(text.error_at(last_offset, cause))
    }
}

fn check_template_name(name: &str) -> Result<(), String> {
    match name.parse::<TemplateRef>()?.tag {
        Some(_) => Err("give the tag with --tag".into()),
        None => Ok(()),
    }
}

fn check_workdir(workdir: &str) -> Result<(), String> {
    if !workdir.starts_with('/') || workdir.contains('\0') {
        return Err("`workdir` is an absolute path".into());
    }
    Ok(())
}

fn check_suite(suite: &str) -> Result<(), String> {
    if !is_safe_argument(suite) || suite.contains('/') {
        return Err("`debian` is a suite, such as \"trixie\"".into());
    }
    Ok(())
}

fn check_packages(names: &[String]) -> Result<(), String> {
    match names.iter().find(|name| !is_safe_argument(name)) {
        Some(name) => Err(format!("{name:?} is not a package's name; list each by itself, as in [\"git\", \"make\"]")),
        None => Ok(()),
    }
}

/// Returns whether a package manager would take `word` as one name, and never as an option or as shell syntax.
fn is_safe_argument(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphanumeric())
        && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.:=~_/@".contains(&byte))
}
