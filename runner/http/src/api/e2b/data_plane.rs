//! Requests for one sandbox: to its commands and files, or to a port of its own.

use std::sync::Arc;

use actix_web::dev::RequestHead;
use actix_web::{HttpRequest, HttpResponse, web};
use aws_lc_rs::constant_time::verify_slices_are_equal;
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use hearth_engine::Engine;
use hearth_engine::error::Code;
use hearth_engine::sandboxes::{SandboxHandle, UseGuard};
use hearth_link::OWN_PORTS;

use super::super::{Readiness, ports, when_ready, work};
use super::{Fault, Result, connect, contents, paths, process};
use crate::body_memory::Reservation;
use crate::{RoutingConfig, relay, route};

/// Stands for commands and files. Nothing listens on it.
const ENVD_PORT: u16 = 49983;
/// The first that has all that is asked of it here.
const MIN_GUEST: u16 = 2;

pub struct Address {
    sandbox: String,
    port: u16,
}

fn header<'a>(request: &'a RequestHead, name: &str) -> Option<&'a str> {
    request.headers.get(name)?.to_str().ok()
}

impl Address {
    /// From `PORT-ID.DOMAIN`.
    fn by_host(request: &RequestHead, domain: &str) -> Option<Self> {
        let label = route::function_by_host(request, domain)?;
        let (port, sandbox) = label.split_once('-')?;
        let is_id = sandbox.strip_prefix("sb-").is_some_and(|digits| digits.len() == 16);
        Some(Self { sandbox: sandbox.into(), port: port.parse().ok().filter(|_| is_id)? })
    }

    fn by_headers(request: &RequestHead) -> Option<Self> {
        let port = header(request, "e2b-sandbox-port").map_or(Some(ENVD_PORT), |port| port.parse().ok())?;
        Some(Self { sandbox: header(request, "e2b-sandbox-id")?.into(), port })
    }

    fn of(request: &RequestHead, domain: &str) -> Option<Self> {
        Self::by_host(request, domain).or_else(|| Self::by_headers(request))
    }

    pub fn is_given(request: &RequestHead, domain: &str) -> bool {
        Self::of(request, domain).is_some()
    }
}

pub fn access_token(engine: &Engine, sandbox: &str) -> String {
    engine.secrets.token("sandbox access", sandbox)
}

pub fn traffic_token(engine: &Engine, sandbox: &str) -> String {
    engine.secrets.token("sandbox ports", sandbox)
}

pub fn is_same(offered: Option<&str>, expected: &str) -> bool {
    offered.is_some_and(|offered| verify_slices_are_equal(offered.as_bytes(), expected.as_bytes()).is_ok())
}

/// An authorised call, inside its sandbox.
pub struct Call {
    pub request: HttpRequest,
    pub kept: Arc<SandboxHandle>,
    pub visit: UseGuard,
    pub user: String,
    /// Covers the message that is being read or acted on.
    pub reservation: Reservation,
}

impl Call {
    /// A relative path counts from the template's folder, or else from the user's home, as `~` does.
    pub async fn resolve(&self, path: &str) -> Result<String> {
        if path.contains('\0') {
            return Err(Code::Invalid.because("a path cannot hold a NUL").into());
        }
        let in_home = path.strip_prefix("~/").or((path == "~").then_some(""));
        let base = match self.kept.record().lineage.settings.dir {
            _ if path.starts_with('/') => String::new(),
            dir if in_home.is_none() && !dir.is_empty() => dir,
            _ => work::ask(&self.visit, self.visit.sandbox.home_of(&self.user)).await?,
        };
        let mut parts = Vec::new();
        for part in base.split('/').chain(in_home.unwrap_or(path).split('/')) {
            match part {
                "" | "." => {}
                ".." => drop(parts.pop()),
                part => parts.push(part),
            }
        }
        Ok(format!("/{}", parts.join("/")))
    }
}

/// As Basic authentication with no password, or in the query.
fn named_user(request: &HttpRequest) -> Option<String> {
    let basic = header(request.head(), "authorization").and_then(|value| value.strip_prefix("Basic "));
    let basic = basic.and_then(|digits| String::from_utf8(BASE64_STANDARD.decode(digits).ok()?).ok());
    let named = basic.map(|pair| pair.split(':').next().unwrap_or_default().into());
    named.or_else(|| contents::parameter(request, "username")).filter(|user| !user.is_empty())
}

pub async fn handle(
    readiness: Readiness,
    door: web::Data<RoutingConfig>,
    request: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let engine = when_ready(&readiness).await?;
    let address = Address::of(request.head(), &door.domain);
    let Address { sandbox, port } = address.ok_or_else(Fault::gone)?;
    let kept = engine.sandboxes.by_id(&sandbox).await?.filter(|kept| kept.term().is_some()).ok_or_else(Fault::gone)?;
    let kept = relay::fenced(&request, kept);
    let settings = kept.record().lineage.settings;
    let token = access_token(engine, &sandbox);
    let needed = match port {
        ENVD_PORT if is_same(header(request.head(), "x-access-token"), &token) => None,
        ENVD_PORT if contents::is_signed(&request, &token) => None,
        ENVD_PORT => Some("its token in `X-Access-Token`, or a signature that has not expired"),
        // The guest's proxy would lend the sandbox's credentials to anyone.
        _ if port == 0 || OWN_PORTS.contains(&port) => {
            return Err(Code::Invalid.because("that port is Hearth's own").into());
        }
        _ if settings.has_public_ports => None,
        _ if is_same(header(request.head(), "e2b-traffic-access-token"), &traffic_token(engine, &sandbox)) => None,
        _ => Some("its traffic token in `E2B-Traffic-Access-Token`"),
    };
    if let Some(needed) = needed {
        return Err(Code::Unauthorized.because(format!("this sandbox needs {needed}")).into());
    }
    if !kept.ensure_term().await? {
        return Err(Fault::paused());
    }
    if port != ENVD_PORT {
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        return Ok(ports::reach(engine, &door, (&request, payload), &kept, port, ("", target)).await?);
    } else if request.path() == "/health" {
        return Ok(HttpResponse::NoContent().finish());
    }
    let visit = kept
        .enter()
        .await
        .map_err(|error| if error.code() == Code::NotFound { Fault::gone() } else { error.into() })?;
    if visit.sandbox.guest_version() < MIN_GUEST {
        return Err(Code::Invalid
            .because("this sandbox's memory is of an older Hearth; resume it on its files alone")
            .into());
    }
    let reservation = crate::BodyMemory::of(&request).authenticated(&kept.record().org);
    let call = Call {
        user: named_user(&request).unwrap_or(settings.user),
        request: request.clone(),
        kept,
        visit,
        reservation,
    };
    match (request.method().as_str(), request.path()) {
        ("GET", "/files") => contents::read(call).await,
        ("POST", "/files") => contents::write(call, payload).await.map_err(Fault::of_writing),
        ("POST", path) if let Some(method) = path.strip_prefix("/process.Process/") => {
            Ok(connect::conclude(&request, process::answer(method, call, payload).await))
        }
        ("POST", path) if let Some(method) = path.strip_prefix("/filesystem.Filesystem/") => {
            Ok(connect::conclude(&request, paths::answer(method, call, payload).await))
        }
        (method, path) => Err(Fault::not_built(&format!("{method} {path}"))),
    }
}

/// With `E2B_SANDBOX_URL`, an SDK's signed URL does not say which sandbox it is for.
pub async fn refuse_signed_url() -> Result<HttpResponse> {
    Err(Code::Invalid.because(format!("this URL names no sandbox; send it to the host {ENVD_PORT}-ID.DOMAIN")).into())
}
