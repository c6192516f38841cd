//! The admin listener's own routes: the probes, the metrics, and what only the dashboard needs.
//!
//! The dashboard calls `/v1` on the same listener. No function can answer on that origin, so none can read the key that
//! the dashboard holds.

mod call;
mod files;
mod sign_in;

use actix_web::middleware::DefaultHeaders;
use actix_web::{HttpResponse, web};
use hearth_engine::error::{Code, Result};

pub use self::call::CallSlots;
pub use self::sign_in::SignInLinks;
use crate::app_data::{AppData, EngineCell, when_ready};
use crate::problem::WithProblems;

/// This requires Trusted Types and defines no policy for them, so no string can become markup.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

/// Returns the middleware that adds security headers to every response of the admin listener.
pub fn security_headers() -> DefaultHeaders {
    DefaultHeaders::new()
        .add(("content-security-policy", CONTENT_SECURITY_POLICY))
        .add(("x-content-type-options", "nosniff"))
        .add(("cache-control", "no-store"))
}

/// Adds all of this module's routes.
pub fn routes(config: &mut web::ServiceConfig) {
    config
        .configure(probes)
        .configure(files::routes)
        .route("/metrics", web::get().to(WithProblems(metrics)))
        .route("/sign-in", web::post().to(WithProblems(sign_in::redeem_link)))
        .route("/identity", web::get().to(WithProblems(sign_in::identity)))
        .route("/call/{name}", web::post().to(WithProblems(call::call_function)));
}

/// Adds the liveness and readiness probes, which the front door serves too.
pub fn probes(config: &mut web::ServiceConfig) {
    config.route("/healthz", web::to(async || "alive\n")).route("/readyz", web::to(WithProblems(readiness)));
}

async fn readiness(engine_cell: EngineCell) -> Result<&'static str> {
    let engine = engine_cell.get().ok_or_else(|| Code::Unavailable.because("the server is still starting"))?;
    engine.check_ready()?;
    Ok("ready\n")
}

async fn metrics(data: web::Data<AppData>) -> Result<HttpResponse> {
    let engine = when_ready(&data.engine_cell).await?;
    let expiry = data.certificates.as_ref().map(|certificates| certificates.expiry().unwrap_or(0));
    let text = engine.render_metrics(expiry).await?;
    Ok(HttpResponse::Ok().content_type(prometheus::TEXT_FORMAT).body(text))
}
