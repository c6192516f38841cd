//! Bounds the uploads that are on the server's disk at once. Each counts from its first byte until its files are
//! removed.

use std::time::Duration;

use hearth_fair::{FairSemaphore, Permit, Share};
use tokio::time::timeout;

use crate::error::{Code, Result};

/// The bound on uploads of functions' code and of recipes, each of which has at most `limits.body` bytes.
const MAX_CODE_UPLOADS: usize = 64;
/// The bound on uploads of images and root file systems, which are far larger.
const MAX_SOURCE_UPLOADS: usize = 8;
const SOURCE_QUEUE_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Uploads {
    code: FairSemaphore,
    /// An org uploads one image at a time, so that each is checked against the free disk that the previous one has
    /// left.
    sources: FairSemaphore,
}

impl Uploads {
    pub fn new() -> Self {
        Self {
            code: FairSemaphore::new(MAX_CODE_UPLOADS, Share::Half),
            sources: FairSemaphore::new(MAX_SOURCE_UPLOADS, Share::One),
        }
    }

    pub fn admit_code(&self, org: &str) -> Result<Permit> {
        self.code.try_acquire(org).ok_or_else(|| {
            Code::Overloaded.because("too many deploys and template builds are under way; try again when one is done")
        })
    }

    pub async fn admit_source(&self, org: &str) -> Result<Permit> {
        timeout(SOURCE_QUEUE_TIMEOUT, self.sources.acquire(org))
            .await
            .map_err(|_| Code::Overloaded.because("other uploads of images have taken 10 minutes; try again"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_orgs_uploads_of_code_leave_room_for_another_orgs() {
        let uploads = Uploads::new();
        let held = Vec::from_iter(std::iter::from_fn(|| uploads.admit_code("busy").ok()));
        assert_eq!(held.len(), 32);
        assert!(uploads.admit_code("other").is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn an_org_uploads_one_source_at_a_time() {
        let uploads = Uploads::new();
        let _first = uploads.admit_source("busy").await.unwrap();
        assert_eq!(uploads.admit_source("busy").await.err().map(|error| error.code()), Some(Code::Overloaded));
        assert!(uploads.admit_source("other").await.is_ok());
    }
}
