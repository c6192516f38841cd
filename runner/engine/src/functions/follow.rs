//! Serves on this host what other hosts of the cluster have deployed, rolled back or removed.

use std::collections::BTreeMap;
use std::sync::Arc;

use hearth_db::VersionRecord;
use hearth_model::FunctionKey;

use super::registry::Functions;
use super::version::Version;
use crate::error::Result;

impl Functions {
    /// Makes the table agree with the database, and returns whether a function has been removed.
    ///
    /// If this host changes a function while the database is being read, then its change is the newer one, and stands.
    pub(crate) async fn follow(&self) -> Result<bool> {
        let mut served: BTreeMap<_, _> =
            self.all().iter().map(|function| (function.key.clone(), function.current_version())).collect();
        for record in self.services.db.current_versions().await? {
            let key = record.function.clone();
            let version = served.remove(&key);
            if self.is_behind(version.as_deref(), &record).await? {
                let _switching = self.switching.lock();
                if self.still_serves(&key, version.as_ref()) {
                    self.serve(Version::from_record(self.services.clone(), self.telemetry(&key)?, record));
                }
            }
        }

        // The functions that are left over are not in the database any more.
        for (key, version) in &served {
            let _switching = self.switching.lock();
            if self.still_serves(key, Some(version)) {
                self.stop_serving(key);
            }
        }
        Ok(!served.is_empty())
    }

    /// Returns whether this host should serve `current`, the version in the database, in place of `served`.
    async fn is_behind(&self, served: Option<&Version>, current: &VersionRecord) -> Result<bool> {
        match served {
            Some(served) if served.record.code == current.code => served.should_switch_to(&current.base).await,
            Some(_) => Ok(true),
            // A first deploy on this host has opened the function's logs already, and is about to serve it.
            None => Ok(!self.turns.is_changing(&current.function)),
        }
    }

    /// Returns whether `version` is still what this host serves for the function. `None` means that it serves nothing.
    fn still_serves(&self, key: &FunctionKey, version: Option<&Arc<Version>>) -> bool {
        let current = self.get(key).ok().map(|function| function.current_version());
        current.as_ref().map(Arc::as_ptr) == version.map(Arc::as_ptr)
    }
}
