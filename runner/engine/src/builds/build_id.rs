//! The ids of background builds. Once a build has succeeded, its id is also a tag of the template.
//!
//! An id has the form of a UUID, because E2B's clients expect one. Its digits are the host, the time, a random number,
//! and a fixed ending.

use std::collections::HashSet;

use hearth_model::clock;

use super::Builds;
use crate::error::Result;

const HOST_DIGITS: usize = 8;
/// This tells a build's id from a UUID that a user has chosen as a tag.
const ENDING: &str = "0000b11d";
/// How many of a template's builds keep their ids as tags, besides those whose releases have other tags.
const KEPT_BUILD_TAGS: usize = 10;

pub(super) fn new_build_id(node: &str) -> String {
    as_uuid(&format!("{}{:012x}{:04x}{ENDING}", host_digits(node), clock::now(), rand::random::<u16>()))
}

/// Returns the digits with which the ids of a host's builds begin.
pub(super) fn host_digits(node: &str) -> String {
    blake3::hash(node.as_bytes()).to_hex()[..HOST_DIGITS].into()
}

pub fn is_build_id(tag: &str) -> bool {
    tag.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && tag.ends_with(ENDING)
}

/// Returns a key that sorts the ids of builds by their time.
pub fn build_order(id: &str) -> &str {
    id.get(HOST_DIGITS..).unwrap_or_default()
}

/// Writes 32 hex digits as a UUID.
pub fn as_uuid(digits: &str) -> String {
    let parts = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| digits.get(range).unwrap_or_default());
    parts.join("-")
}

impl Builds {
    /// Removes the tags of a template's older builds. A release that is in use keeps its last tag.
    pub(crate) async fn remove_old_build_tags(&self, org: &str, template: &str) -> Result<()> {
        let db = &self.services.db;
        let tags = db.tags(org).await?.into_iter().filter(|(name, ..)| name == template);
        let (mut builds, named): (Vec<_>, Vec<_>) = tags.partition(|(_, tag, _)| is_build_id(tag));
        builds.sort_by(|(_, one, _), (_, other, _)| build_order(other).cmp(build_order(one)));

        let mut named_releases: HashSet<String> = named.into_iter().map(|(_, _, release)| release.id).collect();
        for (newer_builds, (_, tag, release)) in builds.iter().enumerate() {
            let is_newest_of_named_release = named_releases.remove(&release.id);
            if newer_builds >= KEPT_BUILD_TAGS && !is_newest_of_named_release {
                db.untag(org, template, tag).await?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_uuid_is_not_taken_for_a_builds_id() {
        assert!(is_build_id(&new_build_id("host")));
        assert!(!is_build_id("3f2504e0-4f89-41d3-9a0c-0305e82c3301"));
    }
}
