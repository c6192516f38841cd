//! Serves the dashboard's files, which are compiled into the program.

use std::path::Path;

use actix_web::{HttpResponse, web};
use include_dir::{Dir, include_dir};

static DASHBOARD: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/dashboard");

pub fn routes(config: &mut web::ServiceConfig) {
    config.route("/", web::get().to(async || respond_with("index.html")));
    config.route("/dashboard/{path:.+}", web::get().to(async |path: web::Path<String>| respond_with(&path)));
}

fn respond_with(path: &str) -> HttpResponse {
    let Some(file) = DASHBOARD.get_file(path) else { return HttpResponse::NotFound().finish() };
    let media_type = match Path::new(path).extension().and_then(|extension| extension.to_str()) {
        Some("html") => "text/html",
        Some("css") => "text/css",
        Some("js") => "text/javascript",
        _ => "text/plain",
    };
    HttpResponse::Ok().content_type(format!("{media_type}; charset=utf-8")).body(file.contents())
}
