//! The server's HTTP layer: the front door, the `/v1` API and the dashboard. It turns requests into calls on the
//! [`hearth_engine::Engine`], and holds all of the actix code.
//!
//! Two words have one meaning each here. To *proxy* a request is to send it to a server in a sandbox. To *forward* a
//! request is to send it to another host of the cluster.
//!
//! # The path of a request
//!
//! 1. `listeners` accepts the connection, with `tls` if the front door has a certificate.
//! 2. The `connection` middleware drops the request if its caller leaves.
//! 3. The `forward` middleware runs the handler. In a cluster, it forwards the request if the handler asks for that.
//! 4. `api` handles `/v1`, E2B's API and Lambda's, and `admin` handles the probes. Everything else goes to `invoke`.
//! 5. `invoke` finds the function with `route`, and the caller with `auth`. It hands deliveries to `webhook`, and
//!    asynchronous calls to `queued`. For any other call, it has the engine lease a sandbox.
//! 6. `proxy` sends the request to that sandbox, and streams the response back.
//!
//! A request from a sandbox to `hearth.internal` has a listener of its own, with only the routes in `internal`.
//!
//! # Shared parts
//!
//! - `app_data` is the state that handlers share, and `client_info` says where a request came from.
//! - `own_client` calls the server's own routes.
//! - `request_body` reads a body within its limits, and `body_memory` bounds the bodies that are held whole.
//! - `response_body` streams a response, and `problem` turns an error into a response.
//! - `headers` and `websocket` hold the rules of HTTP that both proxying and forwarding follow.

mod admin;
mod api;
mod app_data;
mod audit;
mod auth;
mod body_memory;
mod client_info;
mod connection;
mod forward;
mod headers;
mod internal;
mod invoke;
mod listeners;
mod own_client;
mod problem;
mod proxy;
mod queued;
mod request_body;
mod response_body;
mod route;
mod tls;
mod webhook;
mod websocket;

pub use self::listeners::Listeners;
