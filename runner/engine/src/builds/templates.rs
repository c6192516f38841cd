//! Looks up, lists, tags and removes templates.

use std::sync::Arc;

use hearth_db::Release;
use hearth_model::DEFAULT_ORG;
use hearth_model::config::TemplateRef;

use super::Builds;
use super::build_log::BuildLog;
use super::builtin::{builtin_names, is_builtin};
use crate::error::{Code, Error, Result};

const MAX_TAGS_PER_ORG: usize = 1000;
/// How many of a template's tags an error lists.
const MAX_TAGS_SHOWN: usize = 20;

/// A template's name, one of its tags, and the release that the tag points to.
type Tagged = (String, String, Release);

impl Builds {
    /// Returns the release that a template's name and tag point to. A built-in template is built on its first use.
    pub async fn find(self: &Arc<Self>, org: &str, wanted: &TemplateRef, build_log: &BuildLog) -> Result<Release> {
        let db = &self.services.db;
        let owner = if is_builtin(&wanted.name) { DEFAULT_ORG } else { org };
        if let Some(release) = db.tagged(owner, &wanted.name, wanted.tag()).await? {
            return Ok(release);
        }
        if is_builtin(&wanted.name) && wanted.tag() == "latest" {
            let rebuild = false;
            return self.build_builtin(&wanted.name, rebuild, build_log).await;
        }
        Err(not_found(wanted, &db.tags(owner).await?))
    }

    /// Returns the name, tag and release of each built-in template, and then of each of the org's own. A built-in one
    /// has no release until it has been built.
    pub async fn list(&self, org: &str) -> Result<Vec<(String, String, Option<Release>)>> {
        let db = &self.services.db;
        let mut templates = Vec::new();
        for name in builtin_names() {
            templates.push((name.into(), "latest".into(), db.tagged(DEFAULT_ORG, name, "latest").await?));
        }
        for (name, tag, release) in db.tags(org).await? {
            if !is_builtin(&name) {
                templates.push((name, tag, Some(release)));
            }
        }
        Ok(templates)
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
    pub(super) async fn check_can_tag(&self, org: &str, target: &TemplateRef) -> Result<()> {
        refuse_if_builtin(target)?;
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
        refuse_if_builtin(target)?;
        let db = &self.services.db;
        let tags = db.tags(org).await?;
        let is_target =
            |(name, tag, _): &Tagged| *name == target.name && target.tag.as_ref().is_none_or(|wanted| tag == wanted);
        if !tags.iter().any(is_target) {
            return Err(not_found(target, &tags));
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

fn refuse_if_builtin(target: &TemplateRef) -> Result<()> {
    if is_builtin(&target.name) {
        return Err(Code::Conflict.because(format!(
            "{} is built in, and every org shares it, so it cannot be changed or removed",
            target.name
        )));
    }
    Ok(())
}

/// Says whether it is the template or only its tag that is missing, and what exists instead.
fn not_found(wanted: &TemplateRef, existing: &[Tagged]) -> Error {
    let name = &wanted.name;
    let of_template = existing.iter().filter(|(template, ..)| template == name);
    let tags: Vec<&str> = of_template.map(|(_, tag, _)| tag.as_str()).take(MAX_TAGS_SHOWN).collect();
    if !tags.is_empty() || is_builtin(name) {
        let tags = if tags.is_empty() { "latest".into() } else { tags.join(", ") };
        return Code::NotFound.because(format!("the template {name} has no tag {:?}, only {tags}", wanted.tag()));
    }

    let is_similar = |other: &&str| strsim::damerau_levenshtein(other, name) <= name.len() / 4;
    let similar = existing.iter().map(|(template, ..)| template.as_str()).find(is_similar);
    let hint = match similar.or_else(|| builtin_names().find(is_similar)) {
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
