//! Defines [`Call`], which holds what every request for a sandbox's commands or files needs.

use std::sync::Arc;

use actix_web::HttpRequest;
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use hearth_engine::Engine;
use hearth_engine::error::Code;
use hearth_engine::sandboxes::{SandboxHandle, UseGuard};

use super::error::{E2bError, Result};
use crate::api::guest;
use crate::api::input::{query_param, text_header};
use crate::body_memory::{BodyMemory, Reservation};

/// The first version of the guest that understands everything that the data plane asks of it.
const MIN_GUEST: u16 = 2;

/// An authorized request for the commands or files of a running sandbox.
pub struct Call {
    pub engine: Arc<Engine>,
    pub request: HttpRequest,
    pub sandbox: Arc<SandboxHandle>,
    /// The guard that keeps the sandbox running during the call.
    pub guard: UseGuard,
    /// The user in the sandbox as whom the call acts.
    pub user: String,
    /// The memory for the message that is being read or acted on.
    pub reservation: Reservation,
}

impl Call {
    /// Wakes the sandbox if need be. The caller must already have checked the request's token.
    pub async fn begin(
        engine: Arc<Engine>,
        request: HttpRequest,
        sandbox: Arc<SandboxHandle>,
        body_memory: &BodyMemory,
    ) -> Result<Self> {
        let guard = match sandbox.enter().await {
            Ok(guard) => guard,
            Err(error) if error.code() == Code::NotFound => return Err(E2bError::sandbox_gone()),
            Err(error) => return Err(error.into()),
        };
        if guard.sandbox.guest_version() < MIN_GUEST {
            let detail = "this sandbox's memory is of an older Hearth; resume it on its files alone";
            return Err(Code::Invalid.because(detail).into());
        }

        let record = sandbox.record();
        let reservation = body_memory.authenticated(&record.org);
        let user = requested_user(&request).unwrap_or(record.spec.settings.user);
        Ok(Self { engine, request, sandbox, guard, user, reservation })
    }

    /// Returns `path` as an absolute path without `.` and `..`.
    ///
    /// `~` is the user's home. A relative path counts from the template's folder, or from the home if there is none.
    pub async fn resolve_path(&self, path: &str) -> Result<String> {
        if path.contains('\0') {
            return Err(Code::Invalid.because("a path cannot hold a NUL").into());
        }
        if path.starts_with('/') {
            return Ok(normalize(path));
        }

        let path_in_home = if path == "~" { Some("") } else { path.strip_prefix("~/") };
        let template_dir = self.sandbox.record().spec.settings.dir;
        let base = if path_in_home.is_some() || template_dir.is_empty() {
            guest::call(&self.guard, self.guard.sandbox.home_of(&self.user)).await?
        } else {
            template_dir
        };
        Ok(normalize(&format!("{base}/{}", path_in_home.unwrap_or(path))))
    }
}

/// Removes `.`, `..` and repeated slashes from a path that counts from the root. It does not follow links.
fn normalize(path: &str) -> String {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => {
                names.pop();
            }
            name => names.push(name),
        }
    }
    format!("/{}", names.join("/"))
}

/// Returns the user that the request names, either as Basic authentication without a password or in the query.
fn requested_user(request: &HttpRequest) -> Option<String> {
    let user = basic_auth_user(request).or_else(|| query_param(request, "username"))?;
    if user.is_empty() { None } else { Some(user) }
}

fn basic_auth_user(request: &HttpRequest) -> Option<String> {
    let encoded = text_header(request.head(), "authorization")?.strip_prefix("Basic ")?;
    let user_and_password = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
    user_and_password.split(':').next().map(String::from)
}

#[cfg(test)]
mod tests {
    use actix_web::test::TestRequest;

    use super::*;

    #[test]
    fn a_path_cannot_climb_above_the_root() {
        assert_eq!(normalize("/home/./user//../../../etc/"), "/etc");
    }

    #[test]
    fn the_user_in_the_header_wins_over_the_user_in_the_query() {
        let request = TestRequest::with_uri("/files?username=me").insert_header(("authorization", "Basic cm9vdDo="));
        assert_eq!(requested_user(&request.to_http_request()).unwrap(), "root");
    }
}
