//! Works out who sent a request, from the API key in its headers, from its account on the control socket, or from
//! the sandbox that the gateway names.
//!
//! The front door calls [`identify`] itself. The API's handlers get the result through the extractors in
//! `api::extract`.

use actix_web::HttpRequest;
use hearth_db::KeyRecord;
use hearth_engine::calls::SandboxCaller;
use hearth_engine::error::{Code, Error, Result};
use hearth_engine::orgs::Traffic;
use hearth_engine::{Engine, keys};
use hearth_model::DEFAULT_ORG;

use crate::client_info::{ClientInfo, ClusterListener};

/// The headers that may carry an API key, in the order in which they are searched.
const KEY_HEADERS: [&str; 2] = ["authorization", "x-api-key"];

/// Who sent a request, and what they are allowed to do.
pub struct Identity {
    pub org: String,
    pub is_operator: bool,
    /// The id of the key that was sent. A caller on the control socket needs no key.
    pub key_id: Option<String>,
    /// The functions that an invoke-only key may call. This is `None` for a key of the whole org.
    pub functions: Option<Vec<String>>,
    /// This is set if the caller is a sandbox. It then has no key, and its `functions` are empty.
    pub sandbox: Option<Box<SandboxCaller>>,
}

impl Identity {
    /// Returns the identity of whoever holds `key`.
    pub fn of(key: &KeyRecord) -> Self {
        Self {
            org: key.org.clone(),
            is_operator: key.is_operator,
            key_id: Some(key.id.clone()),
            functions: key.functions.clone(),
            sandbox: None,
        }
    }

    fn of_sandbox(sandbox: Box<SandboxCaller>) -> Self {
        Self {
            org: sandbox.org.clone(),
            is_operator: false,
            key_id: None,
            functions: Some(Vec::new()),
            sandbox: Some(sandbox),
        }
    }

    /// Returns the identity of a trusted account on the control socket, which acts as the operator.
    fn local_operator() -> Self {
        Self { org: DEFAULT_ORG.into(), is_operator: true, key_id: None, functions: None, sandbox: None }
    }

    /// Returns the key's id if the key may only invoke certain functions.
    pub fn limited_key(&self) -> Option<&str> {
        if self.functions.is_some() { self.key_id.as_deref() } else { None }
    }

    /// Fails if the key is limited to other functions, or the sandbox's `[permissions]` do not list this one.
    pub fn may_invoke(&self, function: &str) -> Result<()> {
        if let Some(sandbox) = &self.sandbox {
            return sandbox.check_may_invoke(function);
        }
        match &self.functions {
            Some(allowed) if !allowed.iter().any(|name| name == function) => Err(invoke_only_error(allowed)),
            _ => Ok(()),
        }
    }

    /// Fails unless the caller may manage its org through the API, and counts the request against the org's rate.
    ///
    /// The operator's requests are not counted, because the operator must always be able to raise that rate.
    pub fn admit_to_api(&self, engine: &Engine, request: &HttpRequest) -> Result<()> {
        match &self.functions {
            Some(allowed) => return Err(invoke_only_error(allowed)),
            None if self.is_operator => {}
            None => count_request(engine, request, &self.org, Traffic::Api)?,
        }
        if request.method() == actix_web::http::Method::DELETE {
            engine.make_room_for_deletion();
        }
        Ok(())
    }
}

fn invoke_only_error(allowed: &[String]) -> Error {
    Code::Unauthorized.because(format!("this key may only invoke {}; use another", allowed.join(", ")))
}

/// Returns the error for a request that needs a key and has none.
pub fn key_needed() -> Error {
    Code::Unauthorized.because(
        "this needs a key: send `Authorization: Bearer hth_...`; \
         the operator's is in the file `api-key` of the data dir",
    )
}

/// Counts a request against the org's request rate, and fails if the org is over that rate.
///
/// A request that another host forwarded is not counted again, because only the host that first took it counts it.
pub fn count_request(engine: &Engine, request: &HttpRequest, org: &str, traffic: Traffic) -> Result<()> {
    let is_forwarded = request.app_data::<ClusterListener>().is_some();
    if is_forwarded { Ok(()) } else { engine.orgs.count_request(org, traffic) }
}

/// Returns the Hearth key in a header, if there is one. Any other credential is meant for the function.
pub fn key_in<'a>(header_name: &str, value: &'a [u8]) -> Option<&'a [u8]> {
    if !KEY_HEADERS.contains(&header_name) {
        return None;
    }
    let mut words = value.split(|byte| b" \t,".contains(byte));
    words.find(|word| word.starts_with(keys::PREFIX.as_bytes()))
}

/// Returns the first Hearth key in the request's headers.
pub fn offered_key(request: &HttpRequest) -> Option<&[u8]> {
    for name in KEY_HEADERS {
        for value in request.headers().get_all(name) {
            if let Some(key) = key_in(name, value.as_bytes()) {
                return Some(key);
            }
        }
    }
    None
}

/// Returns who sent the request, or `None` for an anonymous caller. A wrong key is an error even where no key is
/// needed. A request from an untrusted account on the control socket is an error even if it has a key.
pub async fn identify(engine: &Engine, request: &HttpRequest) -> Result<Option<Identity>> {
    let client = ClientInfo::of(request);
    // A key that a sandbox has got hold of adds nothing to its rights.
    if let Some(sandbox) = client.sandbox {
        return Ok(Some(Identity::of_sandbox(sandbox)));
    }
    let is_local_operator = match client.is_admitted {
        Some(true) => true,
        Some(false) => {
            return Err(Code::Unauthorized.because(
                "the control socket is for root and the server's own account; set HEARTH_URL and HEARTH_API_KEY",
            ));
        }
        // The request did not come through a control socket.
        None => false,
    };

    match offered_key(request) {
        Some(key) => match engine.keys.find(key).await? {
            Some(record) => Ok(Some(Identity::of(&record))),
            None => Err(Code::Unauthorized.because("the key is not valid")),
        },
        None if is_local_operator => Ok(Some(Identity::local_operator())),
        None => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_found_among_other_credentials() {
        assert_eq!(key_in("authorization", b"Basic abc,Bearer hth_12"), Some(&b"hth_12"[..]));
    }

    #[test]
    fn a_credential_without_the_prefix_is_not_a_key() {
        assert_eq!(key_in("authorization", b"Bearer 12"), None);
    }

    #[test]
    fn only_the_key_headers_carry_a_key() {
        assert_eq!(key_in("cookie", b"hth_12"), None);
    }

    #[test]
    fn an_invoke_only_key_may_invoke_only_its_functions() {
        let identity = Identity { functions: Some(vec!["mine".into()]), ..Identity::local_operator() };
        assert!(identity.may_invoke("mine").is_ok());
        assert!(identity.may_invoke("other").is_err());
    }
}
