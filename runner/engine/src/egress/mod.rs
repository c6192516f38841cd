//! Connects sandboxes to the gateway, through which all of their outgoing traffic passes.
//!
//! The `hearth-gateway` crate enforces rules and injects credentials, but it knows nothing of functions or orgs. This
//! module tells it which rules and secrets apply to each sandbox, and records its decisions.
//!
//! | Module | Its job |
//! |---|---|
//! | `state` | Holds the server's one [`Egress`]: the gateway, and the current rules of functions and kept sandboxes. |
//! | `context` | Says what a sandbox was launched for: a function's version, a template or a build. |
//! | `tenant` | Combines those two to answer the gateway's questions about one sandbox. |
//! | `limits` | Counts the requests that get a credential with a `limit`. |
//! | `roots` | Collects the trusted certificates. |

mod context;
mod limits;
mod roots;
mod state;
mod tenant;

pub use self::context::{EgressContext, Tokens};
pub use self::state::Egress;
