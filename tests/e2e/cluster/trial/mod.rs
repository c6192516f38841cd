//! The trial that `tests/cluster` runs: three hosts go through one fault after another, under load.
//!
//! It is one test, because the load, the webhooks, the alarms and the writers go on through all of the faults, which
//! are in `faults.rs`.

mod alarms;
mod faults;
mod writers;

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, sleep};
use std::time::{Duration, Instant};

use hearth_harness::processes::Process;
use hearth_harness::{Cluster, Internet, S3Server, eventually};
use rustix::process::Signal;

use self::alarms::Alarms;
use self::writers::{GATED, Writers};
use super::network::{BALANCER, HUB, Machine, Running, balancer};
use super::{WEBHOOK, deliver, deploy_everywhere};
use crate::outside::{SECRET, set_secret};
use crate::queue::accepted;
use crate::*;

#[test]
#[ignore = "tests/cluster runs it, in network namespaces"]
fn three_hosts_lose_nothing_under_faults() {
    let sessions = std::env::var("TEST_CLUSTER_SESSIONS").expect("run it through tests/cluster").parse().unwrap();
    let mut trial = Trial::start(sessions);
    let _balancer = balancer(trial.cluster.hosts[0].root.path(), &trial.machines);
    let webhooks = WebhookSender::start(Duration::from_millis(1000 / sessions));
    let writers = Writers::start(&trial.cluster.hosts);
    let alarms = Alarms::start(&trial.cluster.hosts);

    trial.under_load("a drain", &[], Trial::drain);
    trial.under_load("a rolling restart", &[], Trial::restart_in_turn);
    let after_a_kill = ["recovered", "unavailable", "http_502", "http_503", "broken"];
    trial.under_load("kill -9", &after_a_kill, Trial::kill);
    trial.under_load("kill -9 at each fail point", &after_a_kill, Trial::kill_at_fail_points);
    trial.under_load("a partition from PostgreSQL", &["recovered", "unavailable", "broken"], Trial::partition);
    trial.under_load("an outage of PostgreSQL", &["unavailable", "broken"], Trial::lose_database);
    trial.under_load("an outage of S3", &["unavailable"], Trial::lose_store);
    alarms.assert_nothing_lost(&trial.cluster.hosts[0], &trial.internet["receiver"]);
    trial.assert_all_ran(&webhooks.stop());
    writers.assert_nothing_lost();

    trial.partition_without_fencing();

    // No fault has left a snapshot in the store that nothing owns.
    for function in ["probe", GATED] {
        trial.cluster.hosts[1].cli(&["function", "rm", function, "--force"]).success();
    }
    let snapshots = "SELECT COUNT(*) FROM objects WHERE state = 'live' AND id LIKE 'snap%'";
    eventually(|| trial.cluster.sql(snapshots), |count| count == "0");
}

/// Three hosts, each on its own machine.
struct Trial {
    cluster: Cluster<3>,
    machines: [Machine; 3],
    /// How many sessions the load keeps busy.
    sessions: u64,
    witness: Witness,
    internet: Internet,
}

impl Trial {
    /// Starts the hosts, and deploys the probe twice: with a webhook, and as [`GATED`].
    fn start(sessions: u64) -> Self {
        let witness = Witness::start();
        let mut model = unstarted();
        let config = model.root.path().join("server.toml");
        let internet = Internet::on(HUB, &model, &["receiver"]);
        let routes = format!("[gateway.hosts]\n'witness.test:80' = '{}'\n{}", witness.address, internet.routes);
        fs::write(&config, routes).unwrap();
        model.set_variable("HEARTH_CONFIG", config).set_variable("HEARTH_CLUSTER__LEASE", "9s").allow_warning(" WARN ");

        let mut cluster = Cluster::unstarted(model, S3Server::started_on(HUB));
        let machines = [0, 1, 2].map(Machine::new);
        for (host, machine) in cluster.hosts.iter_mut().zip(&machines) {
            host.network = Some(machine.network.clone());
            host.set_variable("HEARTH_LISTEN", format!("{}:8080", machine.address));
            host.set_variable("HEARTH_ADMIN_LISTEN", format!("{}:8081", machine.address));
            host.set_variable("HEARTH_CLUSTER__LINGER", "3s");
        }
        let cluster = cluster.start();

        set_secret(&cluster.hosts[0], "hook", SECRET);
        let losses = "http://receiver.mock.test/inbox/losses";
        cluster.hosts[0].cli(&["subscription", "set", "losses", losses, "--event", "sandbox.lost"]).success();
        let retry = "retry = { backoff = '100ms', max_backoff = '2s', attempts = 100 }";
        // The probe's sessions are saved only when a fault asks for that, so that it knows what they must go back to.
        let settings = format!("concurrency = 8\npool.warm = 0\nsession.durable = 'none'\n{retry}\n{WEBHOOK}");
        let settings = format!("permissions.invoke = ['self']\n{settings}");
        deploy_everywhere(&cluster.hosts, "probe", &settings);
        deploy_everywhere(&cluster.hosts, GATED, "pool.warm = 0");
        Self { cluster, machines, sessions, witness, internet }
    }

    /// Causes a fault while `hearth loadtest` calls sessions that count. The load may see only the `excused` errors.
    fn under_load(&mut self, name: &str, excused: &[&str], fault: impl FnOnce(&mut Self)) {
        let began = Instant::now();
        let client = unstarted();
        let report = client.root.path().join("report");
        let mut load = self.start_load(&client, fs::File::create(&report).unwrap());

        fault(self);

        // The load goes on for a moment on the repaired cluster.
        self.cluster.await_all_up();
        sleep(Duration::from_secs(2));
        Process::find(load.0.id() as i32).unwrap().signal(Signal::INT);
        load.0.wait().unwrap();

        let run = serde_json::from_slice::<Value>(&fs::read(report).unwrap()).unwrap()["runs"][0].take();
        let errors = run["by_error"].as_object().unwrap();
        let counts: Vec<_> = errors.iter().map(|(code, error)| format!("{} {code}", error["requests"])).collect();
        println!("{name}: {} requests in {:.0?}, errors {counts:?}", run["requests"], began.elapsed());
        assert!(run["requests"].as_u64().unwrap() > 2 * self.sessions, "{run}");
        assert!(errors.keys().all(|code| excused.contains(&code.as_str())), "{name}: {errors:#?}");
        assert!(!self.cluster.hosts.iter().any(|host| host.log().contains("deadlock")), "{name}");
    }

    /// Starts `hearth loadtest` against the balancer, and waits until all of its sessions exist.
    fn start_load(&self, client: &Server, report: fs::File) -> Running {
        let sessions = self.sessions.to_string();
        let mut load = client.command(&["loadtest", "--json", "--scenario", "sessions", "--connections", &sessions]);
        load.args(["--think", "500ms", "--duration", "20m", "--timeout", "2m", "--set", "pool.warm = 0"]);
        load.args(["--set", "session.checkpoint_every = '10s'"]);
        load.env("HEARTH_URL", format!("http://{BALANCER}")).env("HEARTH_API_KEY", &self.cluster.hosts[0].key);
        let load = Running(load.env("no_proxy", "*").stdout(report).stderr(Stdio::null()).spawn().unwrap());

        let created = "SELECT COUNT(*) FROM sandboxes WHERE function_name LIKE 'loadtest-%'";
        eventually(|| self.cluster.sql(created), |count| *count == sessions);
        load
    }

    /// Waits for the queue to empty, and asserts that each of these invocations has succeeded.
    fn assert_all_ran(&self, acknowledged: &[String]) {
        eventually(|| self.cluster.sql("SELECT unfinished FROM functions WHERE name = 'probe'"), |left| left == "0");
        let succeeded = self.cluster.sql("SELECT id FROM invocations WHERE state = 'succeeded'");
        let lost: Vec<_> = acknowledged.iter().filter(|id| !succeeded.contains(*id)).collect();
        assert!(acknowledged.len() > 20 && lost.is_empty(), "of {}, these did not run: {lost:?}", acknowledged.len());
        println!("all {} acknowledged webhooks ran", acknowledged.len());
    }
}

/// The server that sandboxes reach as `witness.test`. It notes when each host last let a sandbox call it.
struct Witness {
    address: SocketAddr,
    /// The time of the last call, by the IP address of its host.
    last_calls: Arc<Mutex<HashMap<String, Instant>>>,
}

impl Witness {
    fn start() -> Self {
        let listener = TcpListener::bind((HUB, 0)).unwrap();
        let witness = Self { address: listener.local_addr().unwrap(), last_calls: Arc::default() };
        let last_calls = witness.last_calls.clone();
        thread::spawn(move || {
            while let Ok((mut caller, address)) = listener.accept() {
                last_calls.lock().unwrap().insert(address.ip().to_string(), Instant::now());
                let _ = caller.write_all(b"HTTP/1.1 204 Seen\r\nConnection: close\r\n\r\n");
            }
        });
        witness
    }

    fn last_call_from(&self, host_address: &str) -> Option<Instant> {
        self.last_calls.lock().unwrap().get(host_address).copied()
    }
}

/// A thread that keeps delivering webhooks through the balancer. Every other delivery is for one of two sessions.
struct WebhookSender {
    is_over: Arc<AtomicBool>,
    thread: JoinHandle<Vec<String>>,
}

impl WebhookSender {
    const MAX_DELIVERIES: usize = 100_000;

    fn start(interval: Duration) -> Self {
        let is_over = Arc::new(AtomicBool::new(false));
        let should_stop = is_over.clone();
        let thread = thread::spawn(move || {
            let mut acknowledged = Vec::new();
            for number in 0..Self::MAX_DELIVERIES {
                if should_stop.load(Ordering::SeqCst) {
                    break;
                }
                sleep(interval);
                let session = number.is_multiple_of(2).then(|| format!("thread-{}", number % 4));
                let reply = deliver(BALANCER, &number.to_string(), session.as_deref(), &number.to_string());
                if reply.status == 202 {
                    acknowledged.push(accepted(reply));
                }
            }
            acknowledged
        });
        Self { is_over, thread }
    }

    /// Stops delivering, and returns the ids of the invocations that the cluster acknowledged.
    fn stop(self) -> Vec<String> {
        self.is_over.store(true, Ordering::SeqCst);
        self.thread.join().unwrap()
    }
}
