//! `hearth template` builds, lists, tags and removes templates.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use hearth_engine::builds::RECIPE;
use hearth_engine::setup::progress;
use hearth_model::config::{BaseImage, Recipe, TemplateRef, name_from_folder};
use hearth_templates::builtin::{Builtin, is_reserved};
use hearth_templates::project::Text;
use reqwest::Method;
use serde_json::{Value, json};

use super::client::Client;
use super::deploy::{pack, report_left_out};
use super::listing::Listing;
use super::output::{Format, columns, plain};
use super::source;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Build a Dockerfile, or a recipe and any ancestors whose recipes are beside it; or rebuild a built-in template
    Build {
        /// A recipe's file, a Dockerfile, or a built-in template's name
        recipe: PathBuf,
        /// NAME or NAME:TAG [default: `name` in the recipe, else the file's name]
        #[arg(long)]
        name: Option<TemplateRef>,
        /// The tag to give the release [default: latest]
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
    /// Remove a tag, or all tags of a template if you name no tag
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
                if !recipe.is_file() && recipe.to_str().and_then(Builtin::named).is_some() =>
            {
                let request = client
                    .request(Method::POST, &format!("/v1/templates/{}/rebuild?no_cache={no_cache}", recipe.display()));
                let built = client.follow_build(request).await?;
                format.show(&built, || summary(&built))
            }
            Self::Build { recipe, name, tag, no_cache, format } => {
                let mut built = Value::Null;
                for recipe in with_ancestors(RecipeFile::read(recipe, name, tag)?)?.into_iter().rev() {
                    built = recipe.build(client, no_cache).await?;
                }
                format.show(&built, || summary(&built))
            }
            Self::List(format) => {
                let list: Value = client.get("/v1/templates").await?;
                let mut shown = list.clone();
                for item in shown["items"].as_array_mut().into_iter().flatten() {
                    item["layer"] = match item["layer_bytes"].as_u64() {
                        Some(bytes) => ByteSize(bytes).to_string().into(),
                        None => "not built yet".into(),
                    };
                }
                format.show(&list, || columns(&shown, ["name", "tag", "release", "layer", "created_at"]))
            }
            Self::Tag { source, target, format } => {
                let tagged =
                    client.post(&format!("/v1/templates/{source}/tags"), &json!({"name": target.to_string()})).await?;
                format.show(&tagged, || summary(&tagged))
            }
            Self::Rm { template } => {
                client.delete(&format!("/v1/templates/{template}")).await?;
                progress(&format!("removed {template}"));
                Ok(())
            }
        }
    }
}

/// A recipe that has been read from a file, with the name and tag to build it under.
struct RecipeFile {
    path: PathBuf,
    text: Text,
    recipe: Recipe,
    target: TemplateRef,
}

/// Returns the folder that holds a recipe, which is `.` for a bare file name.
fn folder_of(recipe: &Path) -> &Path {
    recipe
        .parent()
        .filter(|folder| folder.file_name().is_some() || folder.has_root() || folder.starts_with(".."))
        .unwrap_or(Path::new("."))
}

/// Returns the recipe, followed by each ancestor whose recipe is in the same folder.
fn with_ancestors(first: RecipeFile) -> anyhow::Result<Vec<RecipeFile>> {
    let mut chain = vec![first];
    while let Some(RecipeFile { recipe: Recipe { source: BaseImage::Template(parent), .. }, path, .. }) = chain.last() {
        let is_parent = |file: &RecipeFile| file.target.name == parent.name && file.target.tag() == parent.tag();
        let file = folder_of(path).join(format!("{}.toml", parent.name));
        let names: Vec<_> = chain.iter().map(|file| &*file.target.name).collect();
        ensure!(
            !chain.iter().any(is_parent),
            "the parents form a cycle: {} -> {}; change one `from`",
            names.join(" -> "),
            parent.name
        );

        // Any other parent is expected to be on the server already.
        if parent.tag.is_some() || is_reserved(&parent.name) || !file.is_file() {
            break;
        }
        let parent_file = RecipeFile::read(file, Some(parent.clone()), None)?;
        chain.push(parent_file);
    }
    Ok(chain)
}

impl RecipeFile {
    fn read(path: PathBuf, name: Option<TemplateRef>, tag: Option<String>) -> anyhow::Result<Self> {
        ensure!(!path.is_dir(), "{} is a folder; name a TOML recipe or a Dockerfile in it", path.display());
        let file_name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let names_dockerfile =
            |name: &str| ["dockerfile", "containerfile"].iter().any(|word| name.to_lowercase().contains(word));
        let text = if names_dockerfile(&file_name) && !file_name.to_lowercase().ends_with(".toml") {
            // A JSON string is also one in TOML.
            Text::decode(format!("dockerfile = {}", json!(file_name)).as_bytes(), &file_name)?
        } else {
            Text::require(&path)?
        };
        let recipe = Recipe::read(&text, folder_of(&path))?;

        // A plain `Dockerfile` takes the name of its folder.
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let folder = folder_of(&path).canonicalize()?;
        let folder_name = folder.file_name().unwrap_or_default().to_string_lossy();
        let has_plain_name = matches!(recipe.source, BaseImage::Dockerfile(_)) && names_dockerfile(&stem);
        let name_from_file = || name_from_folder(if has_plain_name { &folder_name } else { &stem });
        let name = name.map(|name| name.to_string()).or(recipe.name.clone()).unwrap_or_else(name_from_file);
        let target = tag.map(|tag| format!("{name}:{tag}")).unwrap_or(name);
        let target =
            target.parse().map_err(|cause| anyhow!("{cause} (give one with --name, or as `name` in the recipe)"))?;
        Ok(Self { path, text, recipe, target })
    }

    /// Uploads the recipe with the local files that it uses, and follows the build.
    async fn build(self, client: &Client, no_cache: bool) -> anyhow::Result<Value> {
        let Self { path, text, recipe, target } = &self;
        let shown_path = self.path.display();
        progress(&format!("building {target} from {shown_path}"));
        let query = source::prepare_build(client, &recipe.source, folder_of(path), no_cache).await?;

        let mut files = BTreeSet::from_iter(recipe.local_files.iter().cloned());
        if let BaseImage::Dockerfile(dockerfile) = &recipe.source {
            let listing = Listing::of_context(&folder_of(path).canonicalize()?, dockerfile)?;
            report_left_out(&listing);
            files.extend(listing.entries);
        }
        let recipe_copy = tempfile::NamedTempFile::new().context("cannot make a temporary file")?;
        std::fs::write(&recipe_copy, &text.content)?;
        let entries = files.into_iter().map(|file| (folder_of(path).join(&file), file));
        let archive = tokio::fs::File::from_std(pack(entries.chain([(recipe_copy.path().into(), RECIPE.into())]))?);
        client.follow_build(client.request(Method::PUT, &format!("/v1/templates/{target}{query}")).body(archive)).await
    }
}
