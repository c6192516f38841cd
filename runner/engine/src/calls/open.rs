//! The calls that this host's sandboxes are serving. Only functions that may call others are tracked.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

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
}

/// Keeps a call open until it is dropped.
pub struct OpenGuard {
    calls: Arc<OpenCalls>,
    sandbox: String,
    call: Arc<OpenCall>,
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

    /// Returns the call that the request's `Hearth-Invocation` names, unless it has ended. Without that header, it
    /// returns all calls that the sandbox is serving.
    fn possible_parents(&self, sandbox: &str, headers: &HeaderMap) -> Vec<Arc<OpenCall>> {
        let by_sandbox = self.by_sandbox.lock();
        let open = by_sandbox.get(sandbox).map(Vec::as_slice).unwrap_or_default();
        let named = headers.get("hearth-invocation");
        open.iter().filter(|call| named.is_none_or(|id| id == &call.id)).cloned().collect()
    }

    /// Returns the function and the id of each call that waits in the chain, and holds a place in a pool of this host.
    pub fn holders_of_places(&self, chain: &Chain) -> Vec<(String, String)> {
        let in_pools = chain.waiting.iter().filter(|call| call.session.is_none() && self.find(call).is_some());
        in_pools.map(|call| (call.function.clone(), call.id.clone())).collect()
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

    /// Returns a sandbox `s` that serves the call `deep` for the session `ann` of `agent`, and the call `new` from
    /// outside.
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
    fn a_request_for_a_call_that_has_ended_begins_a_new_chain() {
        let calls = Arc::new(OpenCalls::default());
        let _unrelated = calls.open("s", call("deep", Chain::of_queued_call(9)));
        let mut headers = HeaderMap::from_iter([("hearth-invocation".parse().unwrap(), "ended".parse().unwrap())]);
        assert_eq!(chain_from(&calls, "s", &mut headers).depth, 1);
    }

    #[test]
    fn nothing_is_remembered_of_calls_that_have_ended() {
        let (calls, guards) = serving_two_calls();
        drop(guards);
        assert!(calls.by_sandbox.lock().is_empty());
    }
}
