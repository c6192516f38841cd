//! Servers that share a database, a store and a master key.

use std::process::Command;

use crate::{Output, S3Server, Server, eventually, fresh_postgres_database};

pub struct Cluster<const N: usize> {
    pub hosts: [Server; N],
    pub database: String,
    pub s3: S3Server,
    /// Has the master key.
    _model: Server,
}

impl<const N: usize> Cluster<N> {
    /// Each host is like `model`, which is never started.
    pub fn unstarted(mut model: Server, s3: S3Server) -> Self {
        let database = fresh_postgres_database();
        let key_file = model.root.path().join("master-key");
        std::fs::write(&key_file, "5a".repeat(32)).unwrap();
        s3.variables().into_iter().for_each(|(name, value)| _ = model.set_variable(name, value));
        model.set_variable("HEARTH_DATABASE", &database).set_variable("HEARTH_MASTER_KEY_FILE", key_file);
        model.set_variable("HEARTH_CLUSTER__LINGER", "100ms");
        Self { hosts: std::array::from_fn(|_| model.sibling()), database, s3, _model: model }
    }

    /// All at once.
    pub fn start(mut self) -> Self {
        std::thread::scope(|scope| self.hosts.iter_mut().for_each(|host| _ = scope.spawn(|| host.start())));
        self.await_all_up();
        self
    }

    pub fn await_all_up(&self) {
        for host in &self.hosts {
            eventually(|| host.metric("hearth_hosts_up"), |&count| count == N as f64);
        }
    }

    pub fn sql(&self, statement: &str) -> String {
        Output::of(Command::new("psql").args(["-XqAt", &self.database, "-c", statement])).success().trim().into()
    }
}

impl Server {
    /// The sum of its series.
    pub fn metric(&self, name: &str) -> f64 {
        let text = crate::Wire::connect(&self.admin_address).exchange("GET /metrics", &[], b"").text();
        let series = text.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}
