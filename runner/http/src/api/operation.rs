//! An operation of `/v1`. One table of these gives both the routes and their description, so the two cannot differ.

use actix_web::http::Method;
use actix_web::{FromRequest, Handler, HttpResponse, Route, web};
use hearth_engine::error::Result;
use schemars::{JsonSchema, Schema, SchemaGenerator};

use crate::problem::WithProblems;

type Shape = fn(&mut SchemaGenerator) -> Schema;

#[derive(Clone, Copy)]
pub enum Content {
    Nothing,
    Json(Shape),
    /// Of this media type.
    Bytes(&'static str),
}

pub struct Operation {
    /// `None` for any.
    pub method: Option<Method>,
    /// In actix's form.
    pub path: &'static str,
    pub summary: &'static str,
    pub query: Option<Shape>,
    pub body: Content,
    pub status: u16,
    pub answers: Vec<Content>,
    route: Route,
}

impl Operation {
    /// `line` is a method, or `ANY`, and a path.
    pub fn new<F, A>(line: &'static str, handler: F, summary: &'static str) -> Self
    where
        F: Handler<A, Output = Result<HttpResponse>>,
        A: FromRequest + 'static,
    {
        let (method, path) = line.split_once(' ').unwrap_or_default();
        let method = method.parse::<Method>().ok().filter(|method| method != "ANY");
        let route = method.clone().map_or_else(web::route, web::method).to(WithProblems(handler));
        Self { method, path, summary, query: None, body: Content::Nothing, status: 204, answers: Vec::new(), route }
    }

    pub fn query<T: JsonSchema>(self) -> Self {
        Self { query: Some(T::json_schema), ..self }
    }

    pub fn takes<T: JsonSchema>(self) -> Self {
        Self { body: Content::Json(SchemaGenerator::subschema_for::<T>), ..self }
    }

    pub fn takes_bytes(self) -> Self {
        Self { body: Content::Bytes("application/octet-stream"), ..self }
    }

    pub fn gives<T: JsonSchema>(self) -> Self {
        self.answering(Content::Json(SchemaGenerator::subschema_for::<T>))
    }

    pub fn creates<T: JsonSchema>(self) -> Self {
        Self { status: 201, ..self.gives::<T>() }
    }

    pub fn gives_bytes(self, media_type: &'static str) -> Self {
        self.answering(Content::Bytes(media_type))
    }

    fn answering(mut self, content: Content) -> Self {
        self.answers.push(content);
        Self { status: 200, ..self }
    }
}

/// Operations on one path stand together.
pub fn register(routes: &mut web::ServiceConfig, operations: Vec<Operation>, otherwise: fn() -> Route) {
    let mut operations = operations.into_iter().peekable();
    while let Some(Operation { path, route, .. }) = operations.next() {
        let mut resource = web::resource(path).route(route).default_service(otherwise());
        while let Some(next) = operations.next_if(|next| next.path == path) {
            resource = resource.route(next.route);
        }
        routes.service(resource);
    }
}
