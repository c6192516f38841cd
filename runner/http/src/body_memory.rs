//! Bounds the memory of the large bodies that the server holds whole, and shares it fairly among orgs.

use bytes::Bytes;
use hearth_engine::error::{Code, Result};
use hearth_fair::{FairSemaphore, Permit, Share};
use parking_lot::Mutex;

/// Memory is counted in blocks of this size. The first block of each body is free, so large bodies cannot shut out
/// small ones.
const BLOCK_BYTES: usize = 256 << 10;
const MAX_AUTHENTICATED_BYTES: usize = 512 << 20;
const MAX_ANONYMOUS_BYTES: usize = 256 << 20;

/// The server's two budgets for bodies. They are separate so that strangers cannot use up the memory of callers with a
/// key. A handler extracts this as `web::Data<BodyMemory>`.
pub struct BodyMemory {
    authenticated: FairSemaphore,
    anonymous: FairSemaphore,
}

/// One body's share of a budget. The share is given back when this is dropped.
pub struct Reservation {
    budget: FairSemaphore,
    org: String,
    blocks: Mutex<Vec<Permit>>,
}

impl BodyMemory {
    pub fn new() -> Self {
        Self {
            authenticated: FairSemaphore::new(MAX_AUTHENTICATED_BYTES / BLOCK_BYTES, Share::Half),
            anonymous: FairSemaphore::new(MAX_ANONYMOUS_BYTES / BLOCK_BYTES, Share::Half),
        }
    }

    /// Returns an empty reservation for a caller who has shown a key or a token of the org.
    pub fn authenticated(&self, org: &str) -> Reservation {
        Reservation::new(&self.authenticated, org)
    }

    /// Returns an empty reservation for a body that anyone could have sent, such as a webhook's delivery whose
    /// signature has yet to be checked.
    pub fn anonymous(&self, org: &str) -> Reservation {
        Reservation::new(&self.anonymous, org)
    }
}

/// A body together with the memory that is reserved for it, so that both are released at once.
struct ReservedBody {
    bytes: Bytes,
    _reservation: Reservation,
}

impl AsRef<[u8]> for ReservedBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Reservation {
    fn new(budget: &FairSemaphore, org: &str) -> Self {
        Self { budget: budget.clone(), org: org.into(), blocks: Mutex::default() }
    }

    /// Returns `bytes` in a form that keeps this reservation until its last clone is dropped.
    pub fn attach_to(self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(ReservedBody { bytes, _reservation: self })
    }

    /// Grows or shrinks the reservation to cover a body of this size. Fails, without waiting, if the org's share is
    /// used up.
    pub fn resize(&self, bytes: usize) -> Result<()> {
        let needed = bytes.saturating_sub(1) / BLOCK_BYTES;
        let mut blocks = self.blocks.lock();
        blocks.truncate(needed);
        while blocks.len() < needed {
            let Some(block) = self.budget.try_acquire(&self.org) else {
                return Err(Code::Overloaded.because("too many large requests are arriving; try again"));
            };
            blocks.push(block);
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
