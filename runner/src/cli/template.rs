//! `hearth template`.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use hearth_engine::builds::{RECIPE, is_builtin};
use hearth_engine::setup::progress;
use hearth_model::config::{BaseImage, Recipe, TemplateRef, name_from_folder};
use hearth_templates::project::Text;
use reqwest::Method;
use serde_json::{Value, json};

use super::client::Client;
use super::deploy::pack;
use super::output::{Format, columns, plain};
use super::source;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Build a recipe, after those beside it that it descends from; or a built-in template, by its name
    Build {
        recipe: PathBuf,
        /// NAME or NAME:TAG [default: `name` in the recipe, else the file's]
        #[arg(long)]
        name: Option<TemplateRef>,
        /// [default: latest]
        #[arg(long)]
        tag: Option<String>,
        /// Run every step again
        #[arg(long)]
        no_cache: bool,
        #[command(flatten)]
        format: Format,
    },
    /// List the templates, with their tags and releases
    #[command(visible_alias = "ls")]
    List(Format),
    /// Give a release another name or tag, or move a tag to it
    Tag {
        #[arg(value_name = "NAME[:TAG]")]
        source: TemplateRef,
        #[arg(value_name = "NEW[:TAG]")]
        target: TemplateRef,
        #[command(flatten)]
        format: Format,
    },
    /// Remove a tag, or with no tag all of a template's
    Rm {
        #[arg(value_name = "NAME[:TAG]")]
        template: TemplateRef,
    },
}

fn summary(template: &Value) -> String {
    format!("{}:{} is the release {}\n", plain(&template["name"]), plain(&template["tag"]), plain(&template["release"]))
}

impl Command {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Self::Build { recipe, name: None, tag: None, no_cache, format }
                if !recipe.is_file() && recipe.to_str().is_some_and(is_builtin) =>
            {
                let request = client
                    .request(Method::POST, &format!("/v1/templates/{}/rebuild?no_cache={no_cache}", recipe.display()));
                let built = client.follow(request).await?;
                format.show(&built, || summary(&built))
            }
            Self::Build { recipe, name, tag, no_cache, format } => {
                let mut built = Value::Null;
                for recipe in lineage(Read::of(recipe, name, tag)?)?.into_iter().rev() {
                    built = recipe.build(client, no_cache).await?;
                }
                format.show(&built, || summary(&built))
            }
            Self::List(format) => {
                let list: Value = client.get("/v1/templates").await?;
                let mut shown = list.clone();
                for item in shown["items"].as_array_mut().into_iter().flatten() {
                    item["layer"] = item["layer_bytes"]
                        .as_u64()
                        .map_or("not built yet".into(), |bytes| ByteSize(bytes).to_string())
                        .into();
                }
                format.show(&list, || columns(&shown, ["name", "tag", "release", "layer", "created_at"]))
            }
            Self::Tag { source, target, format } => {
                let tagged =
                    client.post(&format!("/v1/templates/{source}/tags"), &json!({"name": target.to_string()})).await?;
                format.show(&tagged, || summary(&tagged))
            }
            Self::Rm { template } => {
                client.json::<()>(client.request(Method::DELETE, &format!("/v1/templates/{template}"))).await?;
                progress(&format!("removed {template}"));
                Ok(())
            }
        }
    }
}

struct Read {
    path: PathBuf,
    recipe: Recipe,
    target: TemplateRef,
}

fn folder_of(recipe: &Path) -> &Path {
    recipe
        .parent()
        .filter(|folder| folder.file_name().is_some() || folder.has_root() || folder.starts_with(".."))
        .unwrap_or(Path::new("."))
}

/// The recipe, and then each ancestor whose recipe lies beside it.
fn lineage(first: Read) -> anyhow::Result<Vec<Read>> {
    let mut line = vec![first];
    while let Some(Read { recipe: Recipe { source: BaseImage::Template(parent), .. }, path, .. }) = line.last() {
        let is_parent = |read: &Read| (&read.target.name, read.target.tag()) == (&parent.name, parent.tag());
        let file = folder_of(path).join(format!("{}.toml", parent.name));
        let names: Vec<_> = line.iter().map(|read| &*read.target.name).collect();
        ensure!(
            !line.iter().any(is_parent),
            "the parents form a cycle: {} -> {}; change one `from`",
            names.join(" -> "),
            parent.name
        );
        if parent.tag.is_some() || is_builtin(&parent.name) || !file.is_file() {
            break;
        }
        let read = Read::of(file, Some(parent.clone()), None)?;
        line.push(read);
    }
    Ok(line)
}

impl Read {
    fn of(path: PathBuf, name: Option<TemplateRef>, tag: Option<String>) -> anyhow::Result<Self> {
        let file_name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        ensure!(!path.is_dir(), "{} is a folder; name a recipe in it, which is a TOML file", path.display());
        ensure!(
            file_name.ends_with(".toml")
                || !["dockerfile", "containerfile"].iter().any(|word| file_name.contains(word)),
            "a Dockerfile is not a recipe; build it, `docker save` the image, and name that file as `archive` in a TOML recipe"
        );
        let recipe = Recipe::read(&Text::require(&path)?, folder_of(&path))?;
        let by_file = || name_from_folder(&path.file_stem().unwrap_or_default().to_string_lossy());
        let name = name.map(|name| name.to_string()).or(recipe.name.clone()).unwrap_or_else(by_file);
        let target = tag.map(|tag| format!("{name}:{tag}")).unwrap_or(name);
        let target =
            target.parse().map_err(|cause| anyhow!("{cause} (give one with --name, or as `name` in the recipe)"))?;
        Ok(Self { path, recipe, target })
    }

    async fn build(self, client: &Client, no_cache: bool) -> anyhow::Result<Value> {
        let Self { path, recipe, target } = &self;
        let what = self.path.display();
        progress(&format!("building {target} from {what}"));
        let query = source::query(client, &recipe.source, folder_of(path), no_cache).await?;
        let files = recipe.local_files.iter().map(|file| (folder_of(path).join(file), file.clone()));
        let own = (path.canonicalize().with_context(|| format!("cannot read {what}"))?, RECIPE.into());
        let archive = tokio::fs::File::from_std(pack(files.chain([own]))?);
        client.follow(client.request(Method::PUT, &format!("/v1/templates/{target}{query}")).body(archive)).await
    }
}
