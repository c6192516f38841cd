//! Holds the templates that sandboxes are made from on this host, with their warm pools and their orgs' logs.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use hearth_pool::{Pool, RunOn};
use parking_lot::Mutex;

use super::template::{Template, TemplateKey};
use crate::builds::is_build_id;
use crate::error::Result;
use crate::services::Services;
use crate::telemetry::logs::{Log, NO_VERSION};

/// No function can have this name.
const LOG_FOLDER: &str = "_sandboxes";

/// Orgs share neither a base snapshot nor a pool.
pub(super) struct TemplateCache {
    services: Arc<Services>,
    templates: Mutex<HashMap<TemplateKey, Arc<Template>>>,
    pools: Mutex<HashMap<TemplateKey, Arc<Pool<Template>>>>,
    logs_folder: PathBuf,
    org_logs: Mutex<HashMap<String, Arc<Log>>>,
}

impl TemplateCache {
    pub fn new(services: Arc<Services>, logs_folder: PathBuf) -> Self {
        Self { services, templates: Mutex::default(), pools: Mutex::default(), logs_folder, org_logs: Mutex::default() }
    }

    /// Returns a release as the org uses it. Its layers are unpacked on the first use.
    pub async fn get(&self, org: &str, release: &str) -> Result<Arc<Template>> {
        let key = TemplateKey { org: org.into(), release: release.into() };
        if let Some(template) = self.templates.lock().get(&key) {
            return Ok(template.clone());
        }
        let layers = self.services.storage.release_layers(release).await?;
        let release = self.services.db.release(release).await?.ok_or(sqlx::Error::RowNotFound)?;
        let logs = self.log(org).sink(NO_VERSION);
        let new_template = || Arc::new(Template::new(self.services.clone(), org, &release, layers, logs));
        Ok(self.templates.lock().entry(key).or_insert_with(new_template).clone())
    }

    /// Returns the template's warm pool, and opens it if need be.
    pub fn pool(&self, template: &Arc<Template>) -> Arc<Pool<Template>> {
        let open = || Pool::open(self.services.host.clone(), template.clone());
        self.pools.lock().entry(template.key.clone()).or_insert_with(open).clone()
    }

    /// Returns the log of those of an org's sandboxes that belong to no function.
    pub fn log(&self, org: &str) -> Arc<Log> {
        let open = || Arc::new(Log::open(self.logs_folder.join(org).join(LOG_FOLDER)));
        self.org_logs.lock().entry(org.into()).or_insert_with(open).clone()
    }

    /// Drops the releases that no tag names any more, and closes their pools. A release whose only tags are the ids of
    /// builds has no pool, and keeps its snapshot only while it is used.
    pub async fn forget_untagged(&self) -> Result<()> {
        let tags = self.services.db.tagged_releases().await?;
        let tagged: HashSet<&String> = tags.iter().map(|(release, _)| release).collect();
        let named: HashSet<&String> =
            tags.iter().filter(|(_, tag)| !is_build_id(tag)).map(|(release, _)| release).collect();

        self.templates.lock().retain(|key, template| {
            let is_in_use = tagged.contains(&key.release) && template.has_recent_sandbox();
            named.contains(&key.release) || is_in_use || template.is_trying_start_command()
        });
        for (_, pool) in self.pools.lock().extract_if(|key, _| !named.contains(&key.release)) {
            pool.close(RunOn::NoLonger);
        }
        Ok(())
    }

    /// Opens the pool of each template that sets `warm`. Any other pool is opened by its template's first sandbox.
    pub async fn open_warm_pools(&self) -> Result<()> {
        for (org, release) in self.services.db.releases_with_warm_pools().await? {
            match self.get(&org, &release.id).await {
                Ok(template) => drop(self.pool(&template)),
                Err(error) => tracing::warn!(org, release = release.id, "a template has no warm pool: {error}"),
            }
        }
        // A tag may have been removed meanwhile.
        self.forget_untagged().await
    }
}
