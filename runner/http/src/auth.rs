//! Who is calling: a key, or an account on the control socket.

use actix_web::HttpRequest;
use hearth_db::KeyRecord;
use hearth_engine::error::{Code, Error, Result};
use hearth_engine::orgs::Traffic;
use hearth_engine::{Engine, keys};
use hearth_model::DEFAULT_ORG;

use super::origin::{FromHost, Origin};

const KEY_HEADERS: [&str; 2] = ["authorization", "x-api-key"];

pub struct Caller {
    pub org: String,
    pub is_operator: bool,
    /// `None` on the control socket.
    pub key_id: Option<String>,
    /// If it may only invoke these.
    pub functions: Option<Vec<String>>,
}

impl Caller {
    pub fn of(key: &KeyRecord) -> Self {
        Self {
            org: key.org.clone(),
            is_operator: key.is_operator,
            key_id: Some(key.id.clone()),
            functions: key.functions.clone(),
        }
    }

    /// The id of its key, if that may only invoke some functions.
    pub fn limited_key(&self) -> Option<&str> {
        self.key_id.as_deref().filter(|_| self.functions.is_some())
    }

    pub fn may_invoke(&self, function: &str) -> Result<()> {
        match &self.functions {
            Some(allowed) if !allowed.iter().any(|name| name == function) => Err(limited(allowed)),
            _ => Ok(()),
        }
    }

    /// For the API. It counts against the org's rate, but for the operator, who must be able to raise that.
    pub fn may_manage(&self, engine: &Engine, request: &HttpRequest) -> Result<()> {
        match &self.functions {
            Some(allowed) => Err(limited(allowed)),
            None if self.is_operator => Ok(()),
            None => count(engine, request, &self.org, Traffic::Api),
        }
    }
}

fn limited(allowed: &[String]) -> Error {
    Code::Unauthorized.because(format!("this key may only invoke {}; use another", allowed.join(", ")))
}

/// On the host that took the request.
pub fn count(engine: &Engine, request: &HttpRequest, org: &str, traffic: Traffic) -> Result<()> {
    match request.app_data::<FromHost>() {
        Some(_) => Ok(()),
        None => engine.orgs.count_request(org, traffic),
    }
}

/// The Hearth key in a header, if it has one. Any other credential is the function's own business.
pub fn key_in<'a>(name: &str, value: &'a [u8]) -> Option<&'a [u8]> {
    let mut words = value.split(|byte| b" \t,".contains(byte));
    KEY_HEADERS.contains(&name).then(|| words.find(|word| word.starts_with(keys::PREFIX.as_bytes())))?
}

/// `None` for a caller who offers no key. A wrong key is an error even where none is needed.
pub async fn identify(engine: &Engine, request: &HttpRequest) -> Result<Option<Caller>> {
    let peer = Origin::of(request).is_admitted;
    if peer == Some(false) {
        return Err(Code::Unauthorized.because(
            "the control socket is for root and the server's own account; set HEARTH_URL and HEARTH_API_KEY",
        ));
    }
    let offered = |name: &'static str| request.headers().get_all(name).find_map(|value| key_in(name, value.as_bytes()));
    match KEY_HEADERS.into_iter().find_map(offered) {
        Some(key) => {
            let key = engine.keys.find(key).await?.ok_or_else(|| Code::Unauthorized.because("the key is not valid"))?;
            Ok(Some(Caller::of(&key)))
        }
        None => Ok(peer.map(|_| Caller { org: DEFAULT_ORG.into(), is_operator: true, key_id: None, functions: None })),
    }
}

pub fn key_needed() -> Error {
    Code::Unauthorized.because("this needs a key: send `Authorization: Bearer hth_...`; the operator's is in the file `api-key` of the data dir")
}
