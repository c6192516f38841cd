//! Serves what other hosts have deployed, rolled back or removed.

use std::collections::BTreeMap;
use std::sync::Arc;

use hearth_model::FunctionKey;

use super::{Functions, Version};
use crate::error::Result;

impl Functions {
    /// Returns whether a function has been removed.
    pub async fn follow(&self) -> Result<bool> {
        let mut before: BTreeMap<_, _> =
            self.table.read().iter().map(|(key, function)| (key.clone(), function.current_version())).collect();
        for record in self.services.db.current_versions().await? {
            let key = record.function.clone();
            let served = before.remove(&record.function);
            let is_behind = match &served {
                Some(served) if served.record.code == record.code => served.prefers(&record.base).await?,
                Some(_) => true,
                // A first deploy on this host has a journal of its own.
                None => !self.turns.is_changing(&key),
            };
            if is_behind && let Some(_alone) = self.unless_changed(&key, served.as_ref()) {
                self.serve(Version::new(self.services.clone(), self.telemetry(&key)?, record));
            }
        }
        for (key, served) in &before {
            if let Some(_alone) = self.unless_changed(key, Some(served)) {
                self.stop_serving(key);
            }
        }
        Ok(!before.is_empty())
    }

    /// What this host has done since the database was read is newer than that.
    fn unless_changed(&self, key: &FunctionKey, known: Option<&Arc<Version>>) -> Option<impl Sized> {
        let alone = self.serving.lock();
        let now = self.get(key).ok().map(|function| function.current_version());
        (now.as_ref().map(Arc::as_ptr) == known.map(Arc::as_ptr)).then_some(alone)
    }
}
