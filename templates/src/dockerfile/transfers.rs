//! Turns `COPY`, `ADD` and the mounts of `RUN` into actions.
//!
//! Nothing is really mounted. A bind mount is a copy that is removed after its `RUN`, and a cache is a folder that is
//! moved into place for it.

use std::collections::BTreeMap;

use hearth_link::copy::{Destination, Selection};
use parse_dockerfile::{Flag, Source};

use super::expand::Expander;
use super::{Action, Files, Origin, Stage};
use crate::layer::CODE;

/// What a mount covers is moved here meanwhile. A build keeps nothing in `/tmp/.hearth`.
const COVERED_FOLDER: &str = "/tmp/.hearth/covered";
/// The caches are kept here between their steps, until the target stage removes them.
pub const CACHES_FOLDER: &str = "/.hearth-caches";
const MAX_SOURCES: usize = 100;
const MAX_PATH_BYTES: usize = 1024;
/// Docker's `ADD` unpacks files whose names end like this.
const ARCHIVE_ENDINGS: [&str; 8] = [".tar", ".tar.bz2", ".tar.gz", ".tar.xz", ".tar.zst", ".tbz2", ".tgz", ".txz"];
#[rustfmt::skip]
const MOUNT_OPTIONS: [&str; 17] = [
    "destination", "dst", "from", "gid", "id", "mode", "readonly", "readwrite", "ro", "rw", "sharing", "size", "source",
    "src", "target", "type", "uid",
];

pub fn flag_value<'a>(flags: &'a [Flag<'_>], name: &str) -> Option<&'a str> {
    Some(&flags.iter().rfind(|flag| flag.name.value == name)?.value.as_ref()?.value)
}

/// Returns `path` without `.`, `..` and outer slashes. It cannot climb above its top.
pub fn clean_path(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            name => parts.push(name),
        }
    }
    parts.join("/")
}

/// The options of one `RUN --mount`.
pub struct Mount<'a>(BTreeMap<&'a str, &'a str>);

impl<'a> Mount<'a> {
    pub fn parse_all(flags: &'a [Flag<'_>]) -> Result<Vec<Self>, String> {
        if flags.len() > MAX_SOURCES {
            return Err(format!("an instruction has up to {MAX_SOURCES} mounts"));
        }
        flags.iter().map(|flag| Self::parse(flag.value.as_ref().map_or("", |value| &value.value))).collect()
    }

    fn parse(text: &'a str) -> Result<Self, String> {
        let options = text.split(',').map(|option| option.split_once('=').unwrap_or((option, "")));
        let mount = Self(options.collect());
        if !["bind", "cache", "tmpfs"].contains(&mount.kind()) {
            return Err(format!(
                "`--mount=type={}` is not supported, only bind, cache and tmpfs; a build has no secrets",
                mount.kind()
            ));
        }
        if let Some(unknown) = mount.0.keys().find(|name| !MOUNT_OPTIONS.contains(name)) {
            return Err(format!("the mount option `{unknown}` is not supported"));
        }
        if mount.from().is_some() && mount.kind() != "bind" {
            return Err("only a bind mount can have `from`".into());
        }
        Ok(mount)
    }

    pub fn kind(&self) -> &'a str {
        self.get(&["type"]).unwrap_or("bind")
    }

    pub fn from(&self) -> Option<&'a str> {
        self.get(&["from"])
    }

    /// Returns the option that has one of these names.
    fn get(&self, names: &[&str]) -> Option<&'a str> {
        names.iter().find_map(|name| self.0.get(name).copied())
    }
}

/// What the paths of one instruction depend on.
pub struct Paths<'a> {
    pub stage: &'a Stage,
    pub workdir: &'a str,
    pub expander: &'a Expander,
    /// The Dockerfile's text, which has the names of heredocs.
    pub content: &'a str,
}

impl Paths<'_> {
    /// Expands a path in the stage, and makes it absolute. It ends in a slash if it is written as a folder's.
    pub fn absolute(&self, text: &str) -> Result<String, String> {
        let path = self.expand(text)?;
        let joined = if path.starts_with('/') { path.clone() } else { format!("{}/{path}", self.workdir) };
        let is_folder = matches!(path.rsplit('/').next(), Some("" | "." | ".."));
        let absolute = format!("/{}{}", clean_path(&joined), if is_folder { "/" } else { "" }).replace("//", "/");
        check_length(absolute)
    }

    /// Returns the actions of a `COPY`.
    pub fn copy(&self, flags: &[Flag<'_>], sources: &[Source<'_>], destination: &str) -> Result<Vec<Action>, String> {
        if sources.len() > MAX_SOURCES {
            return Err(format!("an instruction has up to {MAX_SOURCES} sources"));
        }
        let origin = self.origin(flag_value(flags, "from"));
        let owner = flag_value(flags, "chown").map(|owner| self.expand(owner)).transpose()?;
        let mode = flag_value(flags, "chmod").map(|mode| parse_mode(&self.expand(mode)?)).transpose()?;
        let mut path = self.absolute(destination)?;
        if sources.len() > 1 && !path.ends_with('/') {
            path.push('/');
        }
        let to = Destination { path, owner: owner.or(default_owner(&origin)), mode };

        let mut actions = Vec::new();
        let mut patterns = Vec::new();
        for source in sources {
            match source {
                Source::Path(path) => patterns.push(clean_path(&self.expand(&path.value)?)),
                Source::HereDoc(heredoc) => {
                    let name = self.content[heredoc.span.end..].split_whitespace().next().unwrap_or("file").into();
                    let text =
                        if heredoc.expand { self.expander.heredoc(&heredoc.value)? } else { heredoc.value.to_string() };
                    actions.push(Action::Write { name, text, to: to.clone() });
                }
                _ => return Err("this kind of source is not supported".into()),
            }
        }
        if !patterns.is_empty() {
            actions.push(Action::Copy(select(origin, patterns), to));
        }
        Ok(actions)
    }

    /// Returns the actions of an `ADD`, provided that it does nothing that `COPY` would not.
    pub fn add(&self, flags: &[Flag<'_>], sources: &[Source<'_>], destination: &str) -> Result<Vec<Action>, String> {
        for source in sources {
            let Source::Path(path) = source else { continue };
            check_addable(&self.expand(&path.value)?)?;
        }
        self.copy(flags, sources, destination)
    }

    /// Returns the actions that come before a `RUN` with these mounts, and those that come after it.
    pub fn mounts(&self, flags: &[Flag<'_>]) -> Result<(Vec<Action>, Vec<Action>), String> {
        let mut mounts = Vec::new();
        for mount in Mount::parse_all(flags)? {
            let target = mount.get(&["target", "dst", "destination"]).ok_or("a mount needs a `target`")?;
            mounts.push((self.absolute(target)?.trim_end_matches('/').to_owned(), mount));
        }
        // A mount inside another one has to be made after it.
        mounts.sort_by_key(|(target, _)| target.len());

        let mut before = Vec::new();
        let mut after = Vec::new();
        for (number, (target, mount)) in mounts.into_iter().enumerate() {
            // All of `/tmp` is left as it is, because it holds the build's own settings.
            if target == "/tmp" && mount.kind() != "bind" {
                continue;
            }
            if COVERED_FOLDER.starts_with(&format!("{target}/")) {
                return Err("a mount on / or /tmp is not supported; choose a folder inside it".into());
            }
            let covered = format!("{COVERED_FOLDER}/{number}");
            before.push(Action::Move { from: target.clone(), to: covered.clone() });
            let unmount = if mount.kind() == "cache" {
                // A cache is known by its path, and not by its `id`. At worst, it then starts out empty.
                let kept = format!("{CACHES_FOLDER}/{}", blake3::hash(target.as_bytes()));
                before.push(Action::Move { from: kept.clone(), to: target.clone() });
                before.push(self.make_cache(&mount, target.clone())?);
                Action::Move { from: target.clone(), to: kept }
            } else {
                before.push(self.fill_mount(&mount, &target)?);
                Action::Remove(target.clone())
            };
            after.splice(0..0, [unmount, Action::Move { from: covered, to: target }]);
        }
        Ok((before, after))
    }

    fn make_cache(&self, mount: &Mount<'_>, path: String) -> Result<Action, String> {
        if mount.get(&["uid", "gid", "mode"]).is_none() {
            return Ok(Action::MakeFolder(Destination { path, owner: None, mode: None }));
        }
        let [uid, gid] = ["uid", "gid"].map(|name| mount.get(&[name]).unwrap_or("0"));
        let owner = Some(self.expand(&format!("{uid}:{gid}"))?);
        let mode = Some(parse_mode(mount.get(&["mode"]).unwrap_or("755"))?);
        Ok(Action::MakeFolder(Destination { path, owner, mode }))
    }

    fn fill_mount(&self, mount: &Mount<'_>, target: &str) -> Result<Action, String> {
        if mount.kind() == "tmpfs" {
            return Ok(Action::MakeFolder(Destination { path: target.into(), owner: None, mode: Some(0o1777) }));
        }
        let origin = self.origin(mount.from());
        let source = clean_path(&self.expand(mount.get(&["source", "src"]).unwrap_or("."))?);
        let to = Destination { path: target.into(), owner: default_owner(&origin), mode: None };
        Ok(Action::Copy(select(origin, vec![source]), to))
    }

    fn origin(&self, from: Option<&str>) -> Origin {
        from.and_then(|name| self.stage.sources.get(name)).cloned().unwrap_or(Origin::Context)
    }

    fn expand(&self, text: &str) -> Result<String, String> {
        check_length(self.expander.word(text)?)
    }
}

/// Fails if Docker's `ADD` would do more with this source than `COPY` does.
pub fn check_addable(path: &str) -> Result<(), String> {
    if path.contains("://") || path.starts_with("git@") {
        return Err("ADD of a URL is not supported; download it in a `RUN`".into());
    }
    if path.ends_with('*') || ARCHIVE_ENDINGS.iter().any(|ending| path.ends_with(ending)) {
        return Err("ADD of what may be an archive is not supported; use `COPY`, and `RUN tar` to unpack".into());
    }
    Ok(())
}

fn check_length(path: String) -> Result<String, String> {
    if path.len() > MAX_PATH_BYTES { Err(format!("a path has up to {MAX_PATH_BYTES} bytes")) } else { Ok(path) }
}

fn select(origin: Origin, patterns: Vec<String>) -> Files {
    let root = if origin == Origin::Context { format!("/{CODE}") } else { "/".into() };
    Files { origin, selection: Selection { root, patterns } }
}

/// The context's files belong to root. Those of a stage or an image keep their owners.
fn default_owner(origin: &Origin) -> Option<String> {
    (*origin == Origin::Context).then(|| "0:0".into())
}

pub fn parse_mode(text: &str) -> Result<u32, String> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777);
    mode.ok_or_else(|| format!("`--chmod={text}` is not supported; give the mode as a number, such as 755"))
}
