//! Signs a browser in to the dashboard with a link that works once, and tells it whose key it holds.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use actix_web::{HttpResponse, web};
use hearth_engine::error::{Code, Result};
use hearth_templates::project::read_text;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::api::{Caller, JsonBody};
use crate::app_data::AppData;

const LINK_LIFETIME: Duration = Duration::from_hours(1);
/// A new link replaces the oldest if this many are unused.
const MAX_LINKS: usize = 16;

/// The unused sign-in links. Each can be exchanged for the operator's key.
pub struct SignInLinks {
    operator_key_file: PathBuf,
    /// The digest of each link's token, and when the link expires. Comparing digests reveals nothing about a token.
    unused: Mutex<VecDeque<([u8; 32], Instant)>>,
}

impl SignInLinks {
    pub fn new(operator_key_file: PathBuf) -> Self {
        Self { operator_key_file, unused: Mutex::default() }
    }

    /// Returns the token of a new link.
    pub fn issue(&self, now: Instant) -> String {
        let token = hex::encode(rand::random::<[u8; 16]>());
        let mut unused = self.unused.lock();
        unused.push_front((Sha256::digest(&token).into(), now + LINK_LIFETIME));
        unused.truncate(MAX_LINKS);
        token
    }

    /// Uses the token up, and returns whether it was valid.
    fn redeem(&self, token: &str, now: Instant) -> bool {
        let offered: [u8; 32] = Sha256::digest(token).into();
        let mut unused = self.unused.lock();
        let position = unused.iter().position(|(digest, _)| *digest == offered);
        position.and_then(|position| unused.remove(position)).is_some_and(|(_, expires_at)| now < expires_at)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SignIn {
    token: String,
}

pub async fn redeem_link(data: web::Data<AppData>, body: JsonBody<SignIn>) -> Result<HttpResponse> {
    let SignIn { token } = body.read().await?;
    let links = &data.sign_in_links;
    if !links.redeem(&token, Instant::now()) {
        return Err(Code::Unauthorized.because("this link has been used, or has expired; sign in with a key"));
    }
    let key = read_text(&links.operator_key_file).map_err(|error| Code::Unavailable.because(error))?;
    Ok(HttpResponse::Ok().json(json!({"key": key.trim()})))
}

pub async fn identity(caller: Caller) -> Result<HttpResponse> {
    Ok(HttpResponse::Ok().json(json!({"org": caller.org, "operator": caller.is_operator})))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_expires() {
        let links = SignInLinks::new(PathBuf::new());
        let now = Instant::now();
        assert!(links.redeem(&links.issue(now), now + LINK_LIFETIME / 2));
        assert!(!links.redeem(&links.issue(now), now + LINK_LIFETIME));
    }

    #[test]
    fn a_token_that_was_never_issued_is_refused() {
        let links = SignInLinks::new(PathBuf::new());
        links.issue(Instant::now());
        assert!(!links.redeem("", Instant::now()));
    }
}
