//! Several servers that share a PostgreSQL database, an S3 store and a master key.

use std::process::Command;

use crate::{Output, S3Server, Server, eventually, fresh_postgres_database};

/// A cluster of `N` hosts.
pub struct Cluster<const N: usize> {
    pub hosts: [Server; N],
    /// The URL of the database.
    pub database: String,
    pub s3: S3Server,
    /// This server never starts. It is kept because its folder holds the master key.
    _model: Server,
}

impl<const N: usize> Cluster<N> {
    /// Makes hosts that have not started. Each has the variables and the allowed warnings of `model`.
    pub fn unstarted(mut model: Server, s3: S3Server) -> Self {
        let database = fresh_postgres_database();
        let key_file = model.root.path().join("master-key");
        std::fs::write(&key_file, "5a".repeat(32)).unwrap();

        s3.configure(&mut model);
        model.set_variable("HEARTH_DATABASE", &database).set_variable("HEARTH_MASTER_KEY_FILE", key_file);
        model.set_variable("HEARTH_CLUSTER__LINGER", "100ms");
        Self { hosts: std::array::from_fn(|_| model.sibling()), database, s3, _model: model }
    }

    /// Starts all hosts at once, and waits until they see each other.
    pub fn start(mut self) -> Self {
        std::thread::scope(|scope| {
            for host in &mut self.hosts {
                scope.spawn(|| host.start());
            }
        });
        self.await_all_up();
        self
    }

    /// Waits until each host counts all hosts as up.
    pub fn await_all_up(&self) {
        for host in &self.hosts {
            eventually(|| host.metric("hearth_hosts_up"), |&count| count == N as f64);
        }
    }

    /// Runs a statement on the database, and returns its rows, one to a line.
    pub fn sql(&self, statement: &str) -> String {
        Output::of(Command::new("psql").args(["-XqAt", &self.database, "-c", statement])).success().trim().into()
    }
}
