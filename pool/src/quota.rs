//! An org's share of the host. Its sandboxes count by their `memory` settings, which none can pass, so a share is a true
//! bound. At its quota, an org's own sandboxes make way for each other, and nobody else's.

use std::sync::Arc;

use crate::budget::{Standing, Verdict, squeeze};

/// `None` is no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Quota {
    pub sandboxes: Option<u64>,
    pub memory: Option<u64>,
}

/// Whose a sandbox is, and how much memory it may come to hold.
#[derive(Debug, Clone)]
pub struct Claim {
    pub org: Arc<str>,
    pub memory: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Held {
    pub sandboxes: u64,
    pub reserved: u64,
    pub used: u64,
}

impl Quota {
    fn allows(self, sandboxes: u64, memory: u64) -> bool {
        self.sandboxes.is_none_or(|limit| sandboxes <= limit) && self.memory.is_none_or(|limit| memory <= limit)
    }

    /// `claims` has the `memory` of each of the org's pools and kept sandboxes, and `None` for all others.
    pub(crate) fn judge(self, all: &[Standing], claims: &[Option<u64>], asker: usize, is_urgent: bool) -> Verdict {
        let fits = |count: fn(&Standing) -> u64| {
            let own = all.iter().zip(claims).filter_map(|(standing, claim)| Some((count(standing), (*claim)?)));
            let (sandboxes, memory) =
                own.fold((0, 0), |(sandboxes, memory), (count, each)| (sandboxes + count, memory + count * each));
            self.allows(sandboxes + 1, memory + claims[asker].unwrap_or(0))
        };
        if fits(|standing| standing.sandboxes) {
            return Verdict::Admit;
        } else if !is_urgent || !fits(|_| 0) {
            return Verdict::OverQuota;
        } else if fits(|standing| standing.sandboxes.saturating_sub(standing.leaving as u64)) {
            return Verdict::Wait;
        }
        let visible = |(standing, claim): (&Standing, &Option<u64>)| match claim {
            Some(_) => *standing,
            None => Standing { has_resting: false, can_drain: false, ..*standing },
        };
        let own: Vec<_> = all.iter().zip(claims).map(visible).collect();
        // After giving one up, the other must not have fewer, or the two would trade it for ever.
        let wanted = all[asker].sandboxes;
        match squeeze(&own, |at, other| at != asker && (wanted == 0 || other.sandboxes > wanted + 1)) {
            Verdict::Wait => Verdict::OverQuota,
            verdict => verdict,
        }
    }
}
