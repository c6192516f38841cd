//! Keeps track of the calls that sandboxes make to functions at `hearth.internal`.
//!
//! A program cannot be trusted to say on whose behalf it calls. So the host notes the calls that each sandbox is
//! serving ([`OpenCalls`]), and works out from those the [`Chain`] that a new call continues.

mod open;
mod pool_waits;

use hearth_model::config::Permissions;
use serde::{Deserialize, Serialize};

pub(crate) use self::open::{OpenCall, OpenCalls};
pub(crate) use self::pool_waits::{PoolWait, PoolWaits, WaitGuard};
use crate::error::{Code, Result};

/// The header in which the gateway gives the front door a [`SandboxCaller`], as JSON.
pub const CALLER_HEADER: &str = "hearth-calling-sandbox";
/// The header that tells a function the [`Chain::depth`] of its call. A queued call's depth is stored in it.
pub const DEPTH_HEADER: &str = "hearth-depth";
const MAX_DEPTH: u32 = 16;

/// The sandbox that a request at `hearth.internal` comes from. Hosts send this to each other as JSON.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SandboxCaller {
    pub org: String,
    pub function: String,
    pub session: Option<String>,
    pub permissions: Permissions,
    /// The calls that have led to this request.
    pub chain: Chain,
}

impl SandboxCaller {
    /// Fails unless the caller's `[permissions]` list the function.
    pub fn check_may_invoke(&self, target: &str) -> Result<()> {
        if self.permissions.may_invoke(&self.function, target) {
            return Ok(());
        }
        if target == "self" {
            return Err(Code::Forbidden
                .because("`self` is only for `[permissions]`; a function's own name is in $HEARTH_FUNCTION"));
        }
        let entry = if target == self.function { "self" } else { target };
        Err(Code::Forbidden.because(format!(
            "the function {:?} may not call {target:?}; add {entry:?} to `invoke` under `[permissions]` in its hearth.toml",
            self.function
        )))
    }

    pub fn may_name_session(&self, name: &str) -> bool {
        self.permissions.sessions || self.session.as_deref() == Some(name)
    }

    pub fn check_may_name_session(&self, name: &str) -> Result<()> {
        if self.may_name_session(name) {
            return Ok(());
        }
        let rule = match self.session {
            Some(_) => "a session may name only itself",
            None => "only a session may send `Hearth-Session`",
        };
        Err(Code::Forbidden.because(format!("{rule}; set `sessions = true` under `[permissions]` to allow any name")))
    }
}

/// The calls that have led to a call. It is empty for a call from outside.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chain {
    /// How many calls in a row sandboxes have made, this one included.
    pub depth: u32,
    /// Those calls of the chain that cannot end before this one does.
    waiting: Vec<WaitingCall>,
}

/// A call whose sandbox waits for the answer to a call of its own.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct WaitingCall {
    /// The invocation's id. It is empty if the sandbox serves no call, and acts by itself.
    id: String,
    sandbox: String,
    function: String,
    session: Option<String>,
}

impl Chain {
    /// Returns the chain of a queued call, for which nobody waits.
    pub fn of_queued_call(depth: u32) -> Self {
        Self { depth, waiting: Vec::new() }
    }

    pub fn check_depth(&self) -> Result<()> {
        if self.depth <= MAX_DEPTH {
            return Ok(());
        }
        Err(Code::Conflict.because(format!(
            "functions have made {MAX_DEPTH} calls in a row, which looks like a loop; if it is meant to go on, queue the \
             next call with a `Hearth-Delay` of at least 1s"
        )))
    }

    /// Fails if the session is waiting for this call. Its program may serve one request at a time, and would then never
    /// get to this one.
    pub(crate) fn check_can_wait_for(&self, function: &str, session: &str) -> Result<()> {
        if !self.waiting.iter().any(|call| call.function == function && call.session.as_deref() == Some(session)) {
            return Ok(());
        }
        Err(Code::Conflict.because(format!(
            "the session {session:?} of {function:?} is waiting for this call, so the call would wait for its own sandbox; \
             queue it with `Prefer: respond-async`"
        )))
    }

    pub(crate) fn has_waiting_calls(&self) -> bool {
        !self.waiting.is_empty()
    }
}
