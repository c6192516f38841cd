//! The egress gateway: every connection that a sandbox opens passes through here. The gateway checks the destination
//! against the sandbox's [`Policy`], adds credentials to HTTPS requests, and removes secrets from the responses.
//!
//! The server makes one [`Gateway`], and from it one [`SandboxGateway`] for each sandbox. It then hands over each of
//! the sandbox's connections as a byte stream. The gateway listens on no socket, so no other process can use it or
//! pose as a sandbox.
//!
//! A connection passes through these modules:
//!
//! 1. `connection` learns the destination, and decides whether to relay the bytes or to intercept them.
//! 2. `route` applies the `policy` and resolves the name. The result is a `Route`, which is all that `dial` accepts.
//! 3. `exchange` handles each intercepted request: `inject` adds the credentials, `send` hands the request to
//!    `upstream`, and `redact` cleans the response. `sigv4` signs a request for AWS just before it is sent.
//!
//! `front_door` is the one route that leads back into Hearth. `client` sends the server's own requests, under a
//! sandbox's rules.

mod activity;
mod address;
mod authority;
mod buffer;
mod client;
mod connection;
mod credential;
mod decision;
mod destination;
mod dial;
mod exchange;
mod front_door;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod gateway;
mod headers;
mod inject;
mod io;
mod mitm;
mod path;
mod pattern;
mod policy;
mod redact;
mod refusal;
mod resolver;
mod route;
mod rules;
mod secret;
mod send;
mod settings;
mod sigv4;
mod slots;
mod tenant;
#[cfg(test)]
mod testing;
mod tls;
mod upstream;

pub use self::activity::Activity;
pub use self::address::check_private_range;
pub use self::authority::AuthorityKeys;
pub use self::client::{OutsideUrl, PostError};
pub use self::credential::{Aws, Credential, GithubApp, Limit, MAX_CREDENTIALS, OAuth2, TokenKind};
pub use self::decision::{Decision, Outcome};
pub use self::destination::Destination;
pub use self::front_door::FRONT_DOOR_HOST;
pub use self::gateway::{Gateway, MAX_CONNECTIONS, SandboxGateway};
pub use self::pattern::{Pattern, Patterns};
pub use self::policy::Policy;
pub use self::rules::{EgressLists, Rules};
pub use self::secret::{AWS_PREFIX, Secret, Token, check_secret_name, check_secret_reference};
pub use self::settings::{Settings, UpstreamProxy};
pub use self::tenant::{EndSpan, Tenant};
pub use self::tls::SetupError;
