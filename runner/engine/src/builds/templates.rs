//! Looks up, lists, tags and removes templates.

use std::sync::Arc;

use hearth_db::Release;
use hearth_model::DEFAULT_ORG;
use hearth_model::config::TemplateRef;
use hearth_templates::builtin::{BUILTINS, Builtin, is_reserved};

use super::Builds;
use super::build_log::BuildLog;
use crate::error::{Code, Error, Result};

const MAX_TAGS_PER_ORG: usize = 1000;
/// How many of a template's tags an error lists.
const MAX_TAGS_SHOWN: usize = 20;

/// A template's name, one of its tags, and the release that the tag points to.
type Tagged = (String, String, Release);

/// One tag of a template.
pub struct ListedTemplate {
    pub name: String,
    pub tag: String,
    /// A built-in template has no release until it has been built.
    pub release: Option<Release>,
    pub is_builtin: bool,
}

impl Builds {
    /// Returns the release that a template's name and tag point to. A built-in template is built on its first use.
    pub async fn find(self: &Arc<Self>, org: &str, wanted: &TemplateRef, build_log: &BuildLog) -> Result<Release> {
        let db = &self.services.db;
        let owner = if is_reserved(&wanted.name) { DEFAULT_ORG } else { org };
        if let Some(release) = db.tagged(owner, &wanted.name, wanted.tag()).await? {
            return Ok(release);
        }
        let Some(builtin) = Builtin::named(&wanted.name).filter(|_| wanted.tag() == "latest") else {
            return Err(not_found(wanted, &self.own_tags(org).await?));
        };
        let rebuild = false;
        match self.builtin_release(builtin).await? {
            Some(release) => Ok(release),
            None => self.build_builtin(builtin.name, rebuild, build_log).await,
        }
    }

    /// Returns each built-in template, and then each tag of the org's own templates.
    pub async fn list(&self, org: &str) -> Result<Vec<ListedTemplate>> {
        let own_tags = self.own_tags(org).await?;
        let mut templates = Vec::new();
        for builtin in &BUILTINS {
            if !own_tags.iter().any(|(name, tag, _)| name == builtin.name && tag == "latest") {
                let release = self.builtin_release(builtin).await?;
                templates.push(ListedTemplate {
                    name: builtin.name.into(),
                    tag: "latest".into(),
                    release,
                    is_builtin: true,
                });
            }
        }
        for (name, tag, release) in own_tags {
            templates.push(ListedTemplate { name, tag, release: Some(release), is_builtin: false });
        }
        Ok(templates)
    }

    /// Returns the org's tags, without those of the built-in templates, which the default org holds.
    async fn own_tags(&self, org: &str) -> Result<Vec<Tagged>> {
        let mut tags = self.services.db.tags(org).await?;
        tags.retain(|(name, ..)| !is_reserved(name));
        Ok(tags)
    }

    /// Points `target` at `release`.
    pub(crate) async fn tag(&self, org: &str, target: &TemplateRef, release: &Release) -> Result<()> {
        self.check_can_tag(org, target).await?;
        self.services.db.tag(org, &target.name, target.tag(), &release.id).await?;
        // The release that the tag pointed to before may be unused now.
        self.services.storage.collect_soon();
        Ok(())
    }

    /// Fails if `target` is a built-in template, or would be one tag more than the org may have.
    pub(crate) async fn check_can_tag(&self, org: &str, target: &TemplateRef) -> Result<()> {
        if is_reserved(&target.name) {
            return Err(builtin_error(target));
        }
        let tags = self.services.db.tags(org).await?;
        let exists = tags.iter().any(|(name, tag, _)| *name == target.name && tag == target.tag());
        if !exists && tags.len() >= MAX_TAGS_PER_ORG {
            return Err(Code::Conflict
                .because(format!("an org has up to {MAX_TAGS_PER_ORG} tags; remove some with `hearth template rm`")));
        }
        Ok(())
    }

    /// Removes one tag of a template, or all of its tags if `target` names none. It fails if that would take the last
    /// tag from a release that is in use.
    pub(crate) async fn remove(self: &Arc<Self>, org: &str, target: &TemplateRef) -> Result<()> {
        let db = &self.services.db;
        let tags = self.own_tags(org).await?;
        let is_target =
            |(name, tag, _): &Tagged| *name == target.name && target.tag.as_ref().is_none_or(|wanted| tag == wanted);
        if !tags.iter().any(is_target) {
            let is_builtin = Builtin::named(&target.name).is_some();
            return Err(if is_builtin { builtin_error(target) } else { not_found(target, &tags) });
        }

        // An empty tag stands for all of the template's tags.
        let users = db.untag(org, &target.name, target.tag.as_deref().unwrap_or_default()).await?;
        if !users.is_empty() {
            let has_functions = users.iter().any(|user| user.starts_with("the function "));
            let hint = if has_functions { " (a function keeps its last 10 versions)" } else { "" };
            return Err(Code::Conflict
                .because(format!("its release is in use by {}; remove those first{hint}", users.join(", "))));
        }
        self.services.storage.collect_soon();
        Ok(())
    }
}

fn builtin_error(target: &TemplateRef) -> Error {
    let name = &target.name;
    Code::Conflict.because(format!("{name} is built in, and every org shares it, so it cannot be changed or removed"))
}

/// Says whether it is the template or only its tag that is missing, and what exists instead.
fn not_found(wanted: &TemplateRef, existing: &[Tagged]) -> Error {
    let name = &wanted.name;
    let of_template = existing.iter().filter(|(template, ..)| template == name);
    let tags: Vec<&str> = of_template.map(|(_, tag, _)| tag.as_str()).take(MAX_TAGS_SHOWN).collect();
    if !tags.is_empty() || Builtin::named(name).is_some() {
        let tags = if tags.is_empty() { "latest".into() } else { tags.join(", ") };
        return Code::NotFound.because(format!("the template {name} has no tag {:?}, only {tags}", wanted.tag()));
    }

    let is_similar = |other: &&str| strsim::damerau_levenshtein(other, name) <= name.len() / 4;
    let similar = existing.iter().map(|(template, ..)| template.as_str()).find(is_similar);
    let hint = match similar.or_else(|| BUILTINS.iter().map(|builtin| builtin.name).find(is_similar)) {
        Some(similar) => format!("did you mean {similar:?}?"),
        None => "`hearth template list` shows them.".into(),
    };
    Code::UnknownTemplate.because(format!(
        "there is no template {name:?}; {hint} For an image from a registry, write `image = \"{wanted}\"`"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_template_gets_a_suggestion() {
        let error = not_found(&TemplateRef::latest("ndoe"), &[]);
        assert!(error.to_string().contains("did you mean \"node\"?"), "{error}");
    }

    #[test]
    fn a_builtin_template_has_only_the_tag_latest() {
        let error = not_found(&TemplateRef { name: "node".into(), tag: Some("22".into()) }, &[]);
        assert_eq!(error.to_string(), "the template node has no tag \"22\", only latest");
    }
}
