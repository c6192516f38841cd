//! Who is calling: a key, or an account on the control socket.

use actix_web::HttpRequest;

use super::App;
use super::origin::Origin;
use crate::db::DEFAULT_ORG;
use crate::error::{Code, Error, Result};
use crate::keys;

const KEY_HEADERS: [&str; 2] = ["authorization", "x-api-key"];

pub struct Caller {
    pub org: String,
    pub is_operator: bool,
}

/// The Hearth key in a header, if it has one. Any other credential is the function's own business.
pub fn key_in<'a>(name: &str, value: &'a [u8]) -> Option<&'a [u8]> {
    let mut words = value.split(|byte| b" \t,".contains(byte));
    KEY_HEADERS.contains(&name).then(|| words.find(|word| word.starts_with(keys::PREFIX.as_bytes())))?
}

/// `None` for a caller who offers no key. A wrong key is an error even where none is needed.
pub async fn identify(app: &App, request: &HttpRequest) -> Result<Option<Caller>> {
    let peer = Origin::of(request).is_admitted;
    if peer == Some(false) {
        return Err(Code::Unauthorized.because(
            "the control socket is for root and the server's own account; set HEARTH_URL and HEARTH_API_KEY",
        ));
    }
    let offered = |name: &'static str| request.headers().get_all(name).find_map(|value| key_in(name, value.as_bytes()));
    match KEY_HEADERS.into_iter().find_map(offered) {
        Some(key) => {
            let key = app.keys.find(key).await?.ok_or_else(|| Code::Unauthorized.because("the key is not valid"))?;
            Ok(Some(Caller { org: key.org.clone(), is_operator: key.is_operator }))
        }
        None => Ok(peer.map(|_| Caller { org: DEFAULT_ORG.into(), is_operator: true })),
    }
}

pub fn key_needed() -> Error {
    Code::Unauthorized.because("this needs a key: send `Authorization: Bearer hth_...`; the operator's is in the file `api-key` of the data dir")
}
