//! Defines [`Operation`], which is one row of the table of `/v1`'s routes.
//!
//! The router and the OpenAPI document are both built from that table, so the two cannot disagree.

use actix_web::http::{Method, StatusCode};
use actix_web::{FromRequest, Handler, HttpResponse, Route, web};
use hearth_engine::error::Result;
use schemars::{JsonSchema, Schema, SchemaGenerator};

use crate::audit::audited;
use crate::problem::WithProblems;

pub const OCTET_STREAM: &str = "application/octet-stream";

/// A function that returns the JSON schema of some type.
type SchemaFn = fn(&mut SchemaGenerator) -> Schema;

/// What the body of a request or a response holds.
#[derive(Clone, Copy)]
pub enum Content {
    Json(SchemaFn),
    Bytes { media_type: &'static str },
}

/// A route with its handler, and the facts about it that the OpenAPI document gives.
pub struct Operation {
    /// The HTTP method, or `None` if the route takes every method.
    pub method: Option<Method>,
    /// The path under `/v1`, as a pattern for actix's router.
    pub path: &'static str,
    pub summary: &'static str,
    pub query: Option<SchemaFn>,
    pub request_body: Option<Content>,
    /// The status of a successful response.
    pub status: StatusCode,
    /// The forms that a successful response can take.
    pub responses: Vec<Content>,
    route: Route,
}

impl Operation {
    /// Returns an operation that takes nothing and answers with 204, until the methods below say otherwise.
    ///
    /// `method_and_path` is for example `GET /keys`. The method `ANY` stands for every method.
    pub fn new<H, Args>(method_and_path: &'static str, handler: H, summary: &'static str) -> Self
    where
        H: Handler<Args, Output = Result<HttpResponse>>,
        Args: FromRequest + 'static,
    {
        let (method, path) = method_and_path.split_once(' ').unwrap_or_default();
        let method = if method == "ANY" { None } else { method.parse::<Method>().ok() };
        let route = match &method {
            Some(method) => web::method(method.clone()),
            None => web::route(),
        };
        Self {
            method,
            path,
            summary,
            query: None,
            request_body: None,
            status: StatusCode::NO_CONTENT,
            responses: Vec::new(),
            route: route.to(WithProblems(handler)),
        }
    }

    /// Has each request recorded in the audit log under `action`, such as `secret.set`.
    pub fn audited(self, action: &'static str) -> Self {
        Self { route: audited(self.route, action), ..self }
    }

    /// Documents the fields of `T` as the query's parameters.
    pub fn query<T: JsonSchema>(self) -> Self {
        Self { query: Some(T::json_schema), ..self }
    }

    /// Documents a request body that is a `T` in JSON.
    pub fn takes<T: JsonSchema>(self) -> Self {
        Self { request_body: Some(Content::Json(SchemaGenerator::subschema_for::<T>)), ..self }
    }

    /// Documents a request body of raw bytes.
    pub fn takes_bytes(self) -> Self {
        Self { request_body: Some(Content::Bytes { media_type: OCTET_STREAM }), ..self }
    }

    /// Documents a 200 response that is a `T` in JSON.
    pub fn returns<T: JsonSchema>(self) -> Self {
        self.with_response(Content::Json(SchemaGenerator::subschema_for::<T>))
    }

    /// Documents a 201 response that is a `T` in JSON.
    pub fn creates<T: JsonSchema>(self) -> Self {
        Self { status: StatusCode::CREATED, ..self.returns::<T>() }
    }

    /// Documents a 200 response of the given media type.
    pub fn returns_bytes(self, media_type: &'static str) -> Self {
        self.with_response(Content::Bytes { media_type })
    }

    fn with_response(mut self, content: Content) -> Self {
        self.responses.push(content);
        self.status = StatusCode::OK;
        self
    }
}

/// Adds the operations to a router. `fallback` answers the methods that a path does not have.
///
/// Operations on the same path must be next to each other, because actix tries only the first resource that matches.
pub fn register(config: &mut web::ServiceConfig, operations: Vec<Operation>, fallback: fn() -> Route) {
    let mut operations = operations.into_iter().peekable();
    while let Some(Operation { path, route, .. }) = operations.next() {
        let mut resource = web::resource(path).route(route).default_service(fallback());
        while let Some(next) = operations.next_if(|next| next.path == path) {
            resource = resource.route(next.route);
        }
        config.service(resource);
    }
}
