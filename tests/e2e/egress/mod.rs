//! What a sandbox may reach, and how its traffic passes the gateway.

mod changes;
mod policy;
mod protocols;
mod upstream_proxy;
