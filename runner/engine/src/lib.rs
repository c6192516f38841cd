//! Everything that a Hearth server does, apart from speaking HTTP. [`Engine`] is the way in.
//!
//! Each module imports only from the rows below its own, except that the tools in the last row also use each other:
//!
//! | Modules | Their job |
//! |---|---|
//! | `engine` | Starts and stops all the rest, and offers the operations that span several modules. |
//! | `triggers` | Queues asynchronous calls, webhooks and scheduled runs, works through the queue, and sends callbacks. |
//! | `invoke` | Takes one request to a sandbox, for a waiting caller or for the queue. |
//! | `sandboxes` | Keeps sessions and API-made sandboxes: pause, suspend, wake and fork. |
//! | `history` | Keeps a day of each function's traffic, for the dashboard. |
//! | `functions` | Deploys functions, and holds each one's current version and warm pool. |
//! | `builds`, `base_snapshot` | Builds templates and layers; restores sandboxes from a base snapshot. |
//! | `services` | Bundles the parts below, for the modules above that need most of them. |
//! | `egress`, `setup`, `keys` | Connects sandboxes to the gateway; finds the runtime's programs; checks API keys. |
//! | `minting` | Gets short-lived tokens from token services, for the gateway to inject. |
//! | `cluster`, `secrets`, `storage` | Tracks the other hosts; holds secrets; stores snapshots and layers. |
//! | `audit`, `calls`, `orgs`, `telemetry` | Keeps the audit log; tracks calls between functions; holds each org's settings; writes logs, metrics and traces. |
//! | `allowance`, `data_dir`, `error`, `failpoint`, `heap`, `net`, `tasks` | Provide small tools for all the rest. |

mod allowance;
pub mod audit;
mod base_snapshot;
pub mod builds;
pub mod calls;
pub mod cluster;
pub mod data_dir;
pub mod egress;
mod engine;
pub mod error;
pub mod failpoint;
pub mod functions;
pub mod heap;
pub mod history;
pub mod invoke;
pub mod keys;
mod minting;
pub mod net;
pub mod orgs;
pub mod sandboxes;
pub mod secrets;
mod services;
pub mod setup;
pub mod storage;
mod tasks;
pub mod telemetry;
pub mod triggers;

pub use self::engine::{Engine, NodeSummary, OrgUsage, unenforced_limits};
pub use self::tasks::blocking;
