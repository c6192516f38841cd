//! What the admin listener serves with no key: probes, metrics, and the dashboard's files. The dashboard then calls
//! `/v1` on the same origin, on which no function can answer.

use actix_web::middleware::DefaultHeaders;
use actix_web::{HttpResponse, web};
use hearth_engine::error::{Code, Result};

use super::{Readiness, when_ready};
use crate::problem::WithProblems;

const FILES: [(&str, &str, &str); 6] = [
    ("/", "text/html", include_str!("../dashboard/index.html")),
    ("/style.css", "text/css", include_str!("../dashboard/style.css")),
    ("/main.js", "text/javascript", include_str!("../dashboard/main.js")),
    ("/parts.js", "text/javascript", include_str!("../dashboard/parts.js")),
    ("/plots.js", "text/javascript", include_str!("../dashboard/plots.js")),
    ("/views.js", "text/javascript", include_str!("../dashboard/views.js")),
];
/// With Trusted Types and no policy for them, no string can become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub fn safe_headers() -> DefaultHeaders {
    let headers = DefaultHeaders::new().add(("content-security-policy", POLICY));
    headers.add(("x-content-type-options", "nosniff")).add(("cache-control", "no-store"))
}

pub fn routes(routes: &mut web::ServiceConfig) {
    routes.configure(probes).route("/metrics", web::get().to(WithProblems(metrics)));
    for (path, kind, text) in FILES {
        let serve =
            move || std::future::ready(HttpResponse::Ok().content_type(format!("{kind}; charset=utf-8")).body(text));
        routes.route(path, web::get().to(serve));
    }
}

pub fn probes(routes: &mut web::ServiceConfig) {
    let ready = async |readiness: Readiness| match readiness.get() {
        Some(engine) => engine.check_ready().map(|()| "ready\n"),
        None => Err(Code::Unavailable.because("the server is still starting")),
    };
    routes.route("/healthz", web::to(async || "alive\n")).route("/readyz", web::to(WithProblems(ready)));
}

async fn metrics(readiness: Readiness) -> Result<HttpResponse> {
    let engine = when_ready(&readiness).await?;
    let text = engine.render_metrics().await?;
    Ok(HttpResponse::Ok().content_type(prometheus::TEXT_FORMAT).body(text))
}
