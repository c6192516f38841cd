//! Serves the routes that E2B's SDKs call. They only translate to and from the operations that `/v1` also uses.
//!
//! E2B's API has two halves:
//!
//! - The control plane creates and manages sandboxes, and takes an API key. It is in `create`, `lifecycle`,
//!   `listing`, `monitoring` and `templates`.
//! - The data plane runs commands and code, reaches files and ports, and takes a token for one sandbox. It begins in
//!   `data_plane`. At E2B, a daemon named envd serves it from inside the sandbox, whereas Hearth serves it from the
//!   host.
//!
//! A sandbox's timeout in E2B is its term in Hearth, and a pause in E2B is a suspend that ends the term.

mod address;
mod call;
mod connect;
mod create;
mod data_plane;
mod describe;
mod error;
mod extract;
mod file_transfer;
mod filesystem;
mod lifecycle;
mod listing;
mod monitoring;
mod network;
mod process;
mod run_code;
mod templates;
mod tokens;

use actix_web::web::{delete, post, put};
use actix_web::{HttpRequest, HttpResponse, Resource, guard, web};

use self::address::SandboxAddress;
use self::error::{E2bError, Result};
use self::templates::{builds, uploads};
use crate::audit::audited;

/// Adds the data plane to a listener. Call this before adding the functions' routes: a sandbox's host name has the same
/// form as a function's, and would otherwise be taken for one.
pub fn data_plane(config: &mut web::ServiceConfig, domain: String) {
    let is_for_sandbox = guard::fn_guard(move |request| SandboxAddress::of(request.head(), &domain).is_some());
    config.service(web::scope("").guard(is_for_sandbox).default_service(web::to(data_plane::handle)));
}

/// Adds the control plane to a listener.
pub fn control_plane(config: &mut web::ServiceConfig) {
    config
        .service(
            resource_with_v2("/sandboxes")
                .get(listing::list_sandboxes)
                .route(audited(post().to(create::create), "sandbox.create")),
        )
        .service(
            resource("/sandboxes/{id}")
                .get(lifecycle::show)
                .route(audited(delete().to(lifecycle::kill), "sandbox.delete")),
        )
        .service(
            resource_with_v2("/sandboxes/{id}/{verb:connect|resume}")
                .route(audited(post().to(lifecycle::connect), "sandbox.connect")),
        )
        .service(
            resource("/sandboxes/{id}/timeout").route(audited(post().to(lifecycle::set_timeout), "sandbox.update")),
        )
        .service(resource("/sandboxes/{id}/pause").route(audited(post().to(lifecycle::pause), "sandbox.suspend")))
        .service(resource("/sandboxes/{id}/fork").route(audited(post().to(create::fork), "sandbox.fork")))
        .service(resource("/sandboxes/{id}/network").route(audited(put().to(lifecycle::set_network), "sandbox.update")))
        .service(
            resource("/sandboxes/{id}/snapshots")
                .route(audited(post().to(lifecycle::take_snapshot), "sandbox.snapshot")),
        )
        .service(resource("/snapshots").get(listing::list_snapshots))
        .service(resource("/sandboxes/{id}/metrics").get(monitoring::metrics))
        .service(resource_with_v2("/sandboxes/{id}/logs").get(monitoring::logs))
        .service(resource("/v3/templates").post(builds::register))
        .service(resource("/v2/templates").get(templates::list))
        .service(
            resource("/templates/tags")
                .route(audited(post().to(templates::add_tags), "template.tag"))
                .route(audited(delete().to(templates::remove_tags), "template.delete")),
        )
        .service(resource("/templates/aliases/{id}").get(templates::show))
        .service(resource("/templates/uploads/{hash}").put(uploads::receive))
        .service(resource("/templates/{id}").route(audited(delete().to(templates::delete), "template.delete")))
        .service(resource("/templates/{id}/tags").get(templates::list_tags))
        .service(resource("/templates/{id}/files/{hash}").get(uploads::locate))
        .service(resource("/templates/{id}/builds/{build}/status").get(builds::status))
        .service(resource("/v2/templates/{id}").get(templates::show))
        .service(
            resource("/v2/templates/{id}/builds/{build}")
                .route(audited(post().to(builds::start), "template.start_build")),
        )
        .service(web::resource("/files").to(data_plane::refuse_url_without_sandbox))
        // The rest of E2B's API answers that Hearth does not have it.
        .service(resource("/{kind:(v[23]/)?(sandboxes|templates|volumes|secrets)}{rest:(/.*)?}"));
}

fn resource(path: &str) -> Resource {
    web::resource(path).default_service(web::to(unsupported_route))
}

/// Returns a resource that is served both at `path` and under `/v2`.
fn resource_with_v2(path: &str) -> Resource {
    web::resource([path.to_owned(), format!("/v2{path}")]).default_service(web::to(unsupported_route))
}

async fn unsupported_route(request: HttpRequest) -> Result<HttpResponse> {
    Err(E2bError::unsupported_route(&request))
}
