//! Starts real Hearth servers for tests and benchmarks, and checks that they leave nothing behind.
#![allow(clippy::unwrap_used, reason = "a panic here is a failed test")]

mod cluster;
mod helper;
mod prepared;
pub mod processes;
mod s3;
mod sandbox;
mod server;
mod shared;
mod upstream;
mod wire;

use std::fmt::Debug;
use std::process::Command;
use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use helper::Helper;
pub use s3::S3Server;
pub use sandbox::Sandbox;
pub use server::{Output, Server};
pub use shared::Shared;
pub use upstream::Internet;
pub use wire::{Reply, Wire};

/// After this, something has hung. No test measures speed.
pub fn timeout() -> Duration {
    Duration::from_secs(std::env::var("TEST_TIMEOUT_SECONDS").map_or(90, |seconds| seconds.parse().unwrap()))
}

/// What servers run on: Firecracker where `tests/firecracker` has named one.
pub fn runtime() -> &'static str {
    if std::env::var_os("TEST_FIRECRACKER").is_some() { "firecracker" } else { "gvisor" }
}

/// Polls `read` until `holds`, and returns that value.
#[track_caller]
pub fn eventually<T: Debug>(mut read: impl FnMut() -> T, holds: impl Fn(&T) -> bool) -> T {
    let began = Instant::now();
    loop {
        let value = read();
        if holds(&value) {
            return value;
        }
        assert!(began.elapsed() < timeout(), "gave up waiting; last saw {value:?}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Runs `work` on `count` threads.
pub fn at_once<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|number| scope.spawn(move || work(number))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// The URL of a new database on the PostgreSQL server that `tests/run` starts.
pub fn fresh_postgres_database() -> String {
    let server = std::env::var("TEST_POSTGRES_URL").expect("this test needs PostgreSQL: run it through tests/run");
    let name = format!("test_{:x}", std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0));
    let mut psql = Command::new("psql");
    assert!(
        psql.args(["-Xq", &format!("{server}/postgres"), "-c", &format!("CREATE DATABASE {name}")])
            .status()
            .unwrap()
            .success()
    );
    format!("{server}/{name}")
}
