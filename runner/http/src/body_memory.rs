//! The server's memory for large bodies that it holds whole.

use hearth_engine::error::{Code, Result};
use hearth_fair::{FairSemaphore, Permit, Share};
use parking_lot::Mutex;

/// Memory is counted in blocks of this size. Each body's first block is free, so large ones cannot shut out usual ones.
const BLOCK_BYTES: usize = 256 << 10;
const MAX_AUTHENTICATED_BYTES: usize = 512 << 20;
const MAX_ANONYMOUS_BYTES: usize = 256 << 20;

pub struct BodyMemory {
    authenticated: FairSemaphore,
    anonymous: FairSemaphore,
}

/// One body's part of that memory. It is given back when this is dropped.
pub struct Reservation {
    source: FairSemaphore,
    org: String,
    blocks: Mutex<Vec<Permit>>,
}

impl BodyMemory {
    /// Returns the server's one `BodyMemory`, which every listener is given.
    pub fn of(request: &actix_web::HttpRequest) -> &Self {
        request.app_data::<std::sync::Arc<Self>>().expect("every listener has the server's BodyMemory")
    }

    pub fn new() -> Self {
        Self {
            authenticated: FairSemaphore::new(MAX_AUTHENTICATED_BYTES / BLOCK_BYTES, Share::Half),
            anonymous: FairSemaphore::new(MAX_ANONYMOUS_BYTES / BLOCK_BYTES, Share::Half),
        }
    }

    /// For a caller who has shown a key or a token of the org.
    pub fn authenticated(&self, org: &str) -> Reservation {
        Reservation::new(&self.authenticated, org)
    }

    /// For a body that anyone could have sent, such as a delivery whose signature has yet to be checked.
    pub fn anonymous(&self, org: &str) -> Reservation {
        Reservation::new(&self.anonymous, org)
    }
}

impl Reservation {
    fn new(source: &FairSemaphore, org: &str) -> Self {
        Self { source: source.clone(), org: org.into(), blocks: Mutex::default() }
    }

    /// Grows or shrinks to cover a body of this size.
    pub fn resize(&self, bytes: usize) -> Result<()> {
        let needed = bytes.saturating_sub(1) / BLOCK_BYTES;
        let mut blocks = self.blocks.lock();
        blocks.truncate(needed);
        while blocks.len() < needed {
            let block = self.source.try_acquire(&self.org);
            blocks.push(
                block.ok_or_else(|| Code::Overloaded.because("too many large requests are arriving; try again"))?,
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LARGE: usize = 25 << 20;

    fn exhaust(reservation: Reservation) -> Reservation {
        assert!(reservation.resize(usize::MAX).is_err());
        reservation
    }

    #[test]
    fn unsigned_bodies_for_one_org_leave_memory_for_another_orgs_webhooks() {
        let memory = BodyMemory::new();
        let _flood = exhaust(memory.anonymous("flooded"));
        assert!(memory.anonymous("other").resize(LARGE).is_ok());
    }

    #[test]
    fn unsigned_bodies_take_nothing_from_callers_with_a_key() {
        let memory = BodyMemory::new();
        let _flood = exhaust(memory.anonymous("acme"));
        assert!(memory.authenticated("acme").resize(LARGE).is_ok());
    }

    #[test]
    fn a_small_body_needs_no_share() {
        let memory = BodyMemory::new();
        let _flood = exhaust(memory.anonymous("acme"));
        assert!(memory.anonymous("acme").resize(BLOCK_BYTES).is_ok());
        assert!(memory.anonymous("acme").resize(BLOCK_BYTES + 1).is_err());
    }
}
