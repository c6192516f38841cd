//! A template's recipe: a source, and then packages, files, variables and steps.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use hearth_link::message::DEFAULT_PATH;
use hearth_templates::image::{Defaults, check_reference};
use hearth_templates::project::{BuildFile, CommandLine, ConfigError, FileContent, Step, Text, check_steps};
use serde::Deserialize;
use toml::Spanned;

use super::name::{TemplateRef, check_user};
use super::values::Env;

const MAX_FILES: usize = 10_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    name: Option<Spanned<String>>,
    from: Option<Spanned<TemplateRef>>,
    image: Option<Spanned<String>>,
    archive: Option<Spanned<PathBuf>>,
    rootfs: Option<Spanned<PathBuf>>,
    debian: Option<Spanned<String>>,
    packages: Option<Spanned<Vec<String>>>,
    #[serde(default)]
    files: BTreeMap<Spanned<String>, PathBuf>,
    #[serde(default)]
    env: Env,
    steps: Option<Spanned<Vec<String>>>,
    workdir: Option<Spanned<String>>,
    user: Option<Spanned<String>>,
    command: Option<CommandLine>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    Template(TemplateRef),
    Image(String),
    Archive(PathBuf),
    Rootfs(PathBuf),
    Debian { suite: String, packages: Vec<String> },
}

pub struct Recipe {
    pub name: Option<String>,
    pub source: Source,
    pub steps: Vec<Step>,
    /// What it needs of its folder.
    pub local_files: Vec<PathBuf>,
    own: Defaults,
}

impl Recipe {
    /// Its `[files]` are in `folder`.
    pub fn read(text: &Text, folder: &Path) -> Result<Self, ConfigError> {
        super::toml_file::refuse_under_env(
            text,
            &["from", "image", "packages", "steps", "workdir", "user", "command"],
        )?;
        let file: File = super::parse_toml(text)?;
        text.check(&file.name, |name| {
            name.parse::<TemplateRef>().err().or(name.contains(':').then(|| "give the tag with --tag".into()))
        })?;
        text.check(&file.image, |image| check_reference(image).err())?;
        text.check(&file.user, |user| check_user(user))?;
        text.check(&file.steps, |steps| check_steps(steps))?;
        text.check(&file.workdir, |folder| {
            (!folder.starts_with('/') || folder.contains('\0')).then(|| "`workdir` is an absolute path".into())
        })?;
        let is_word = |word: &String| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.:=~_/@".contains(&byte))
        };
        text.check(&file.debian, |suite| {
            (!is_word(suite) || suite.contains('/')).then(|| "`debian` is a suite, such as \"trixie\"".into())
        })?;
        text.check(&file.packages, |names| {
            names
                .iter()
                .find(|name| !is_word(name))
                .map(|name| format!("{name:?} is not a package's name; list each by itself, as in [\"git\", \"make\"]"))
        })?;

        let mut packages = file.packages.map(Spanned::into_inner).unwrap_or_default();
        fn given<T>(setting: Option<Spanned<T>>, source: impl FnOnce(T) -> Source) -> Option<(usize, Source)> {
            setting.map(|setting| (setting.span().start, source(setting.into_inner())))
        }
        let mut sources: Vec<_> = [
            given(file.from, Source::Template),
            given(file.image, Source::Image),
            given(file.archive, Source::Archive),
            given(file.rootfs, Source::Rootfs),
            given(file.debian, |suite| Source::Debian { suite, packages: std::mem::take(&mut packages) }),
        ]
        .into_iter()
        .flatten()
        .collect();
        sources.sort_by_key(|(offset, _)| *offset);
        let (offset, source) = sources.pop().unzip();
        let one_source =
            "a recipe has one source: `from` (a template, such as \"base\"), `image`, `archive`, `rootfs` or `debian`";
        let source =
            source.filter(|_| sources.is_empty()).ok_or_else(|| text.mistake(offset.unwrap_or(0), one_source))?;

        let mut files = Vec::new();
        let mut local_files = Vec::new();
        for (to, from) in &file.files {
            let gathered = gather(folder, from, to.get_ref(), &mut files, &mut local_files);
            gathered.map_err(|cause| text.mistake(to.span().start, cause))?;
        }
        let first = [
            (!packages.is_empty()).then_some(Step::Packages(packages)),
            (!files.is_empty()).then_some(Step::Files(files)),
        ];
        let lines = file.steps.into_iter().flat_map(Spanned::into_inner).map(Step::Shell);
        let own = Defaults {
            env: file.env.0,
            workdir: file.workdir.map(Spanned::into_inner),
            user: file.user.map(Spanned::into_inner),
            command: file.command.map(|line| line.0).unwrap_or_default(),
        };
        Ok(Self {
            name: file.name.map(Spanned::into_inner),
            source,
            steps: first.into_iter().flatten().chain(lines).collect(),
            local_files,
            own,
        })
    }

    pub fn defaults(&self, of_source: &Defaults) -> Defaults {
        let own = self.own.clone();
        let mut env = of_source.env.clone();
        for (name, value) in own.env {
            let before = env.get(&name).map_or(if name == "PATH" { DEFAULT_PATH } else { "" }, String::as_str);
            let is_own_name =
                |part: &str| [format!("${name}"), format!("${{{name}}}")].iter().any(|spelt| spelt == part);
            let parts = value.split(':').map(|part| if is_own_name(part) { before } else { part });
            let value = parts.collect::<Vec<_>>().join(":");
            env.insert(name, value);
        }
        Defaults {
            env,
            workdir: own.workdir.or(of_source.workdir.clone()),
            user: own.user.or(of_source.user.clone()),
            command: if own.command.is_empty() { of_source.command.clone() } else { own.command },
        }
    }
}

/// The folder may be an upload, so no link is followed.
fn gather(
    folder: &Path,
    from: &Path,
    to: &str,
    files: &mut Vec<BuildFile>,
    local: &mut Vec<PathBuf>,
) -> Result<(), String> {
    if !to.starts_with('/') || to.contains('\0') {
        return Err("this is \"/PATH/IN/THE/TEMPLATE\" = \"path/beside/the/recipe\"; the first must be absolute".into());
    }
    if !from.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(format!("{} is not beneath the recipe's folder; copy it there", from.display()));
    }
    if let Some(link) = from.ancestors().find(|path| path.file_name().is_some() && folder.join(path).is_symlink()) {
        return Err(format!("{} is a link; put a copy there, or make the link in a step", link.display()));
    }
    let place = folder.join(from);
    let unreadable = |error| format!("cannot read {}: {error}", from.display());
    let metadata = place.metadata().map_err(unreadable)?;
    if metadata.is_dir() {
        let mut names: Vec<_> =
            place.read_dir().map_err(unreadable)?.flatten().map(|entry| entry.file_name()).collect();
        names.sort();
        let inner = |name: &std::ffi::OsString| format!("{}/{}", to.trim_end_matches('/'), name.to_string_lossy());
        return names.iter().try_for_each(|name| gather(folder, &from.join(name), &inner(name), files, local));
    }
    if !metadata.is_file() || files.len() == MAX_FILES {
        return Err(format!("{} is not a plain file, or there are more than {MAX_FILES}", from.display()));
    }
    let name = from.file_name().filter(|_| to.ends_with('/')).unwrap_or_default().to_string_lossy();
    let mode = if metadata.permissions().mode() & 0o111 == 0 { 0o644 } else { 0o755 };
    files.push(BuildFile { path: format!("{to}{name}"), mode, content: FileContent::OnHost(place) });
    local.push(from.into());
    Ok(())
}
