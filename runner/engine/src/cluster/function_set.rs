//! A channel that carries functions from any task to one consumer, and merges repeats.

use std::collections::BTreeSet;

use hearth_model::FunctionKey;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// The functions that are waiting for the consumer. Each is held at most once, so a flood of notices about one function
/// takes no more memory or work than a single notice.
#[derive(Default)]
pub(super) struct FunctionSet {
    functions: Mutex<BTreeSet<FunctionKey>>,
    inserted: Notify,
}

impl FunctionSet {
    pub fn insert(&self, function: FunctionKey) {
        self.functions.lock().insert(function);
        self.inserted.notify_one();
    }

    /// Waits for an insertion, and then empties the set. The result may be empty if an earlier call took that function.
    pub async fn take_all(&self) -> BTreeSet<FunctionKey> {
        self.inserted.notified().await;
        std::mem::take(&mut self.functions.lock())
    }
}
