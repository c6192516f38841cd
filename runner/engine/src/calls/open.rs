//! The calls that this host's sandboxes are serving. Only functions that may call others are tracked.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use hearth_model::FunctionKey;
use hyper::HeaderMap;
use parking_lot::Mutex;

use super::{Chain, WaitingCall};

const TRACEPARENT: &str = "traceparent";

/// A call that a sandbox is serving.
pub struct OpenCall {
    /// The invocation's id.
    pub id: String,
    pub chain: Chain,
    /// The trace headers that the sandbox was sent.
    pub trace_headers: HeaderMap,
    /// The sandbox's `memory` setting.
    pub memory_bytes: u64,
}

#[derive(Default)]
pub struct OpenCalls {
    /// Each sandbox's calls, oldest first, by the sandbox's id.
    by_sandbox: Mutex<HashMap<String, Vec<Arc<OpenCall>>>>,
    /// For each function, how many requests for its pool each of its own open calls is waiting for.
    blocked: Mutex<HashMap<FunctionKey, HashMap<String, usize>>>,
}

/// Keeps a call open until it is dropped.
pub struct OpenGuard {
    calls: Arc<OpenCalls>,
    sandbox: String,
    call: Arc<OpenCall>,
}

/// Marks some open calls as waiting for their own function's pool, until it is dropped.
pub struct BlockedGuard<'a> {
    calls: &'a OpenCalls,
    function: FunctionKey,
    ids: Vec<String>,
    /// How many of the pool's calls were waiting for it when this guard was made, including those in `ids`.
    pub blocked_calls: usize,
}

impl OpenCalls {
    pub fn open(self: &Arc<Self>, sandbox: &str, call: OpenCall) -> OpenGuard {
        let call = Arc::new(call);
        self.by_sandbox.lock().entry(sandbox.into()).or_default().push(call.clone());
        OpenGuard { calls: self.clone(), sandbox: sandbox.into(), call }
    }

    /// Returns the chain of a request that a sandbox sends with these `headers`. If the request has no trace headers,
    /// it gets those of the call that it is made for.
    ///
    /// A sandbox that serves several calls may not show which of them this is. The chain then has only what all of them
    /// have in common, so that no call is refused for another's sake.
    pub fn continue_chain(
        &self,
        sandbox: &str,
        function: &str,
        session: Option<&str>,
        headers: &mut HeaderMap,
    ) -> Chain {
        let parents = self.possible_parents(sandbox, headers);
        if let [parent] = &parents[..]
            && !headers.contains_key(TRACEPARENT)
        {
            headers.extend(parent.trace_headers.clone());
        }

        let depth = parents.iter().map(|parent| parent.chain.depth).min().unwrap_or_default();
        let mut waiting = parents.first().map(|oldest| oldest.chain.waiting.clone()).unwrap_or_default();
        waiting.retain(|call| parents.iter().all(|parent| parent.chain.waiting.contains(call)));
        waiting.push(WaitingCall {
            id: parents.first().map(|oldest| oldest.id.clone()).unwrap_or_default(),
            sandbox: sandbox.into(),
            function: function.into(),
            session: session.map(Into::into),
        });
        Chain { depth: depth + 1, waiting }
    }

    /// Returns the call that the request's `Hearth-Invocation` names, or else all that the sandbox is serving.
    fn possible_parents(&self, sandbox: &str, headers: &HeaderMap) -> Vec<Arc<OpenCall>> {
        let by_sandbox = self.by_sandbox.lock();
        let open = by_sandbox.get(sandbox).map(Vec::as_slice).unwrap_or_default();
        let named = headers.get("hearth-invocation").and_then(|id| open.iter().find(|call| id == &call.id));
        named.map_or_else(|| open.to_vec(), |call| vec![call.clone()])
    }

    /// Notes that a request with this chain waits for a place in the function's pool.
    pub fn block_on_pool(&self, function: &FunctionKey, chain: &Chain) -> BlockedGuard<'_> {
        let in_pool = chain.waiting.iter().filter(|call| call.function == function.name && call.session.is_none());
        let ids: Vec<_> = in_pool.filter(|call| self.find(call).is_some()).map(|call| call.id.clone()).collect();

        let mut blocked = self.blocked.lock();
        let counts = blocked.entry(function.clone()).or_default();
        for id in &ids {
            *counts.entry(id.clone()).or_default() += 1;
        }
        BlockedGuard { calls: self, function: function.clone(), ids, blocked_calls: counts.len() }
    }

    /// Returns the `memory` of each sandbox on this host that waits in the chain.
    pub fn memory_of_waiting_sandboxes(&self, chain: &Chain) -> Vec<u64> {
        let mut seen = HashSet::new();
        let distinct = chain.waiting.iter().filter(|call| seen.insert(&call.sandbox));
        distinct.filter_map(|call| Some(self.find(call)?.memory_bytes)).collect()
    }

    /// Returns a waiting call, if it is still open and is on this host.
    fn find(&self, call: &WaitingCall) -> Option<Arc<OpenCall>> {
        self.by_sandbox.lock().get(&call.sandbox)?.iter().find(|open| open.id == call.id).cloned()
    }
}

impl BlockedGuard<'_> {
    /// Returns whether a call of the request's own chain holds a place in the pool.
    pub fn holds_a_place(&self) -> bool {
        !self.ids.is_empty()
    }
}

impl Drop for OpenGuard {
    fn drop(&mut self) {
        let mut by_sandbox = self.calls.by_sandbox.lock();
        let Some(open) = by_sandbox.get_mut(&self.sandbox) else { return };
        open.retain(|call| !Arc::ptr_eq(call, &self.call));
        if open.is_empty() {
            by_sandbox.remove(&self.sandbox);
        }
    }
}

impl Drop for BlockedGuard<'_> {
    fn drop(&mut self) {
        let mut blocked = self.calls.blocked.lock();
        let Some(counts) = blocked.get_mut(&self.function) else { return };
        for id in &self.ids {
            counts.entry(id.clone()).and_modify(|count| *count -= 1);
        }
        counts.retain(|_, count| *count > 0);
        if counts.is_empty() {
            blocked.remove(&self.function);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(id: &str, chain: Chain) -> OpenCall {
        let trace_headers = HeaderMap::from_iter([(TRACEPARENT.parse().unwrap(), id.parse().unwrap())]);
        OpenCall { id: id.into(), chain, trace_headers, memory_bytes: 1 }
    }

    /// Returns the chain of a request from the pooled sandbox `sandbox` of the function `app`.
    fn chain_from(calls: &OpenCalls, sandbox: &str, headers: &mut HeaderMap) -> Chain {
        calls.continue_chain(sandbox, "app", None, headers)
    }

    fn app() -> FunctionKey {
        FunctionKey { org: "org".into(), name: "app".into() }
    }

    /// Returns a sandbox `s` that serves the call `deep` for the session `ann` of `agent`, and the call `new` from outside.
    fn serving_two_calls() -> (Arc<OpenCalls>, [OpenGuard; 2]) {
        let calls = Arc::new(OpenCalls::default());
        let from_ann = calls.continue_chain("a", "agent", Some("ann"), &mut HeaderMap::new());
        let guards = [calls.open("s", call("deep", from_ann)), calls.open("s", call("new", Chain::default()))];
        (calls, guards)
    }

    #[test]
    fn a_request_that_could_be_for_either_call_gets_only_what_they_share() {
        let (calls, _guards) = serving_two_calls();
        let mut headers = HeaderMap::new();
        let chain = chain_from(&calls, "s", &mut headers);
        assert_eq!(chain.depth, 1);
        assert!(chain.check_can_wait_for("agent", "ann").is_ok());
        assert!(headers.is_empty());
    }

    #[test]
    fn a_request_that_names_its_call_continues_that_chain() {
        let (calls, _guards) = serving_two_calls();
        let mut headers = HeaderMap::from_iter([("hearth-invocation".parse().unwrap(), "deep".parse().unwrap())]);
        let chain = chain_from(&calls, "s", &mut headers);
        assert_eq!(chain.depth, 2);
        assert!(chain.check_can_wait_for("agent", "ann").is_err());
        assert_eq!(headers[TRACEPARENT], "deep");
    }

    #[test]
    fn calls_that_wait_for_their_own_pool_are_counted_together() {
        let calls = Arc::new(OpenCalls::default());
        let _open = ["a", "b"].map(|name| calls.open(name, call(name, Chain::default())));
        let block = |sandbox| calls.block_on_pool(&app(), &chain_from(&calls, sandbox, &mut HeaderMap::new()));

        let first = block("a");
        assert_eq!(block("a").blocked_calls, 1);
        assert_eq!(block("b").blocked_calls, 2);
        drop(first);
        assert_eq!(block("b").blocked_calls, 1);
    }

    #[test]
    fn nothing_is_remembered_of_calls_that_have_ended() {
        let (calls, guards) = serving_two_calls();
        drop(calls.block_on_pool(&app(), &chain_from(&calls, "s", &mut HeaderMap::new())));
        drop(guards);
        assert!(calls.by_sandbox.lock().is_empty());
        assert!(calls.blocked.lock().is_empty());
    }
}
