//! Tests of the records, by topic. They run on SQLite and on PostgreSQL.
//!
//! A test that cannot run without PostgreSQL has a name that begins with `postgres_only_`. The quick tier, which starts
//! no PostgreSQL server, skips tests by that prefix.

mod encryption;
mod keys;
mod objects;
mod opening;
mod releases;
mod sandboxes;
mod stored_rows;
mod versions;
