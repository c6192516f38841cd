//! What `tests/cluster` runs: three hosts under load, and all that can befall them.

use std::io::Write;
use std::net::TcpListener;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use hearth_harness::processes::Process;
use rustix::process::Signal;

use super::network::{BALANCER, HUB, Machine, Running, balancer};
use super::*;

const COUNT: &str = "next(counter)";
/// Starts a thread that keeps calling out.
const CALL_OUT: &str = "threading.Thread(target=lambda: [(sh('curl -sm2 witness.test'), time.sleep(0.2)) for _ in itertools.count()]).start()";

struct Trial {
    cluster: Cluster<3>,
    machines: [Machine; 3],
    sessions: usize,
    /// When a sandbox last called out, by its host's address.
    calls_out: Arc<Mutex<std::collections::HashMap<String, Instant>>>,
}

impl Trial {
    /// Does `harm` under `hearth loadtest` with counting sessions. Only the `excused` errors may come of it.
    fn under_load(&mut self, what: &str, excused: &[&str], harm: impl FnOnce(&mut Self)) {
        let began = Instant::now();
        let sessions = self.sessions.to_string();
        let client = unstarted();
        let mut load = client.command(&["loadtest", "--json", "--scenario", "sessions", "--connections", &sessions]);
        load.args(["--think", "500ms", "--duration", "20m", "--timeout", "2m", "--set", "pool.warm = 0"]);
        load.args(["--set", "session.checkpoint_every = '10s'"]);
        load.env("HEARTH_URL", format!("http://{BALANCER}")).env("HEARTH_API_KEY", &self.cluster.hosts[0].key);
        let report = client.root.path().join("report");
        load.env("no_proxy", "*").stdout(fs::File::create(&report).unwrap()).stderr(Stdio::null());
        let mut load = Running(load.spawn().unwrap());
        let made = "SELECT COUNT(*) FROM sandboxes WHERE function_name LIKE 'loadtest-%'";
        eventually(|| self.cluster.sql(made), |count| *count == sessions);
        harm(self);
        self.cluster.await_all_up();
        sleep(Duration::from_secs(2));
        Process::find(load.0.id() as i32).unwrap().signal(Signal::INT);
        load.0.wait().unwrap();
        let run = serde_json::from_slice::<Value>(&fs::read(report).unwrap()).unwrap()["runs"][0].take();
        let errors = run["by_error"].as_object().unwrap();
        let tally = Vec::from_iter(errors.iter().map(|(code, of_it)| format!("{} {code}", of_it["requests"])));
        println!("{what}: {} requests in {:.0?}, errors {tally:?}", run["requests"], began.elapsed());
        assert!(run["requests"].as_u64() > Some(2 * self.sessions as u64), "{run}");
        assert!(errors.keys().all(|code| excused.contains(&&**code)), "{what}: {errors:#?}");
        assert!(!self.cluster.hosts.iter().any(|host| host.log().contains("deadlock")), "{what}");
    }

    fn drain(&mut self) {
        let [first, second, _] = &self.cluster.hosts;
        assert_eq!(first.in_session("moved", COUNT), 0);
        second.cli(&["node", "drain", &first.node()]).success();
        assert_eq!(first.in_session("moved", COUNT), 1);
        second.cli(&["node", "undrain", &first.node()]).success();
    }

    fn restart_in_turn(&mut self) {
        for at in 0..3 {
            self.cluster.hosts[at].stop().start();
            self.cluster.await_all_up();
            assert_eq!(self.cluster.hosts[at].in_session("moved", COUNT), 2 + at);
        }
    }

    fn kill(&mut self) {
        let [victim, other, _] = &mut self.cluster.hosts;
        for name in ["asleep", "awake", "unsaved", "unasked"] {
            assert_eq!(victim.in_session(name, COUNT), 0);
        }
        let [_, saved] =
            ["asleep", "awake"].map(|name| victim.act(&victim.session(name), "suspend")["last_snapshot"]["id"].take());
        assert_eq!(victim.in_session("awake", COUNT), 1);
        victim.crash();
        for (name, count, recovered) in
            [("asleep", 1, ""), ("awake", 1, saved.as_str().unwrap()), ("unsaved", 0, "none")]
        {
            let reply = other.try_in_session(name, COUNT).expect(200);
            assert_eq!((reply.json(), reply.header("hearth-recovered")), (count.into(), recovered), "{name}");
        }
        assert_eq!(other.get(&format!("/v1/nodes/{}", victim.node())).json()["state"], "lost");

        // It adopts only what is still its own.
        let taken = other.session("awake");
        let kept = other.session("unasked");
        let left = victim.start().sandboxes();
        assert!(left.contains(&kept.0) && !left.contains(&taken.0), "{left:?}");
        assert_eq!(["awake", "unasked"].map(|name| victim.in_session(name, COUNT)), [2, 1]);
    }

    /// Cuts the owner of a new session off from the database until another host has it. Returns whether the first then
    /// still answered for it, and whether its sandbox still got out.
    fn split(&mut self, name: &str) -> [bool; 2] {
        let [cut, other, _] = &self.cluster.hosts;
        let machine = &self.machines[0];
        cut.in_session(name, CALL_OUT);
        let session = cut.session(name);
        let last_call = || self.calls_out.lock().unwrap().get(&machine.address).copied();
        let saved = cut.try_act(&session, "snapshots", json!({})).expect(201).json()["id"].take();
        let since = Some(Instant::now());
        eventually(last_call, |last| *last > since);
        cut.eval("1");
        machine.cut_from_database();

        let is_over = AtomicBool::new(false);
        let (answered_until, (passed_at, first)) = thread::scope(|scope| {
            let asker = scope.spawn(|| {
                let mut last = None;
                let began = Instant::now();
                while !is_over.load(Ordering::SeqCst) && began.elapsed() < hearth_harness::timeout() {
                    let reply = cut.try_in_session(name, "1");
                    last =
                        (reply.status == 200 && reply.header("hearth-node") == cut.node()).then(Instant::now).or(last);
                    sleep(Duration::from_millis(20));
                }
                last
            });
            let is_others = |reply: &Reply| reply.status == 200 && reply.header("hearth-node") != cut.node();
            let first = eventually(|| other.try_in_session(name, "1"), is_others);
            let passed_at = Some(Instant::now());
            sleep(Duration::from_secs(3));
            is_over.store(true, Ordering::SeqCst);
            (asker.join().unwrap(), (passed_at, first))
        });
        assert_eq!(first.header("hearth-recovered"), saved);
        assert_eq!(cut.try_eval("6 * 7").expect(200).header("hearth-node"), cut.node());
        let overlaps = [answered_until > passed_at, last_call() > passed_at];
        machine.reconnect();
        overlaps
    }

    fn partition(&mut self) {
        assert_eq!(self.split("fenced"), [false; 2], "two hosts acted for one session");
        let cut = &self.cluster.hosts[0];
        let again = eventually(|| cut.try_in_session("fenced", "1"), |reply| reply.status == 200);
        assert_ne!(again.header("hearth-node"), cut.node());
        eventually(|| cut.sandboxes(), |own| !own.iter().any(|id| id == again.header("hearth-sandbox")));
        cut.delete(&cut.session("fenced"));
    }

    /// Shows that `split` can see two owners, and that the database refuses the old one's snapshot even so.
    fn partition_without_fencing(&mut self) {
        let switch = self.cluster.hosts[0].arm("no-fencing", "");
        sleep(Duration::from_secs(2));
        assert_eq!(self.split("unfenced"), [true; 2]);
        let [stale, owner, _] = &mut self.cluster.hosts;
        let session = owner.session("unfenced");
        let before = owner.show(&session)["last_snapshot"].take();
        stale.try_act(&session, "suspend", json!({})).expect_error(503, "unavailable", "was not suspended");
        assert_eq!(owner.show(&session)["last_snapshot"], before);
        fs::remove_file(switch).unwrap();
        stale.crash().start().delete(&session);
        println!("with fencing off, the same check sees two owners");
    }

    fn lose_database(&mut self) {
        let hosts = &self.cluster.hosts;
        for (at, host) in hosts.iter().enumerate() {
            assert_eq!([host.in_session(&format!("steady-{at}"), COUNT), host.eval("0")], [0, 0]);
        }
        self.machines.iter().for_each(Machine::cut_from_database);
        for (at, host) in hosts.iter().enumerate() {
            eventually(|| host.try_in_session(&format!("steady-{at}"), "1").status, |&status| status == 503);
            assert_eq!((host.eval("1"), host.get("/readyz").status), (1.into(), 200));
        }
        let ended = "SELECT bool_and(lease_until < clock_millis()) FROM nodes";
        eventually(|| self.cluster.sql(ended), |all| all == "t");
        self.machines.iter().for_each(Machine::reconnect);
        for at in 0..3 {
            let ask = || hosts[(at + 1) % 3].try_in_session(&format!("steady-{at}"), COUNT);
            assert_eq!(eventually(ask, |reply| reply.status == 200).json(), 1);
        }
    }

    fn lose_store(&mut self) {
        let Cluster { hosts: [one, other, _], s3, .. } = &mut self.cluster;
        assert_eq!(["stored", "stranded"].map(|name| one.in_session(name, COUNT)), [0, 0]);
        other.act(&other.session("stored"), "suspend");
        s3.stop();
        other.try_act(&other.session("stranded"), "suspend", json!({})).expect_error(503, "unavailable", "S3");
        assert_eq!(other.in_session("stranded", COUNT), 1);
        sleep(Duration::from_secs(5));
        s3.start();
        other.cli(&["node", "drain", &one.node()]).success();
        assert_eq!(["stored", "stranded"].map(|name| other.in_session(name, COUNT)), [1, 2]);
        other.cli(&["node", "undrain", &one.node()]).success();
    }
}

/// Until `is_over`. Returns the ids of the deliveries that were acknowledged.
fn keep_delivering(is_over: &AtomicBool, every: Duration) -> Vec<String> {
    let deliver = |number: usize| {
        sleep(every);
        let thread = if number.is_multiple_of(2) { format!("thread-{}", number % 4) } else { String::new() };
        let reply = deliver(BALANCER, &number.to_string(), &thread, &number.to_string());
        (reply.status == 202).then(|| accepted(reply))
    };
    (0..100_000).take_while(|_| !is_over.load(Ordering::SeqCst)).filter_map(deliver).collect()
}

#[test]
#[ignore = "tests/cluster runs it, in network namespaces"]
fn three_hosts_lose_nothing_and_never_share_a_session() {
    let sessions: usize =
        std::env::var("TEST_CLUSTER_SESSIONS").expect("run it through tests/cluster").parse().unwrap();
    let witness = TcpListener::bind((HUB, 0)).unwrap();
    let calls_out = Arc::default();
    let mut model = unstarted();
    let config = model.root.path().join("server.toml");
    fs::write(&config, format!("gateway.hosts.'witness.test:80' = '{}'", witness.local_addr().unwrap())).unwrap();
    model.set_variable("HEARTH_CONFIG", config).set_variable("HEARTH_CLUSTER__LEASE", "9s").allow_warning(" WARN ");
    let mut cluster = Cluster::unstarted(model, S3Server::started_on(HUB));
    let machines = [0, 1, 2].map(Machine::new);
    for (host, machine) in cluster.hosts.iter_mut().zip(&machines) {
        host.network = Some(machine.network.clone());
        host.set_variable("HEARTH_LISTEN", format!("{}:8080", machine.address));
        host.set_variable("HEARTH_ADMIN_LISTEN", format!("{}:8081", machine.address));
        host.set_variable("HEARTH_CLUSTER__LINGER", "3s");
    }
    let mut trial = Trial { cluster: cluster.start(), machines, sessions, calls_out };
    let calls_out = trial.calls_out.clone();
    thread::spawn(move || {
        while let Ok((mut caller, address)) = witness.accept() {
            calls_out.lock().unwrap().insert(address.ip().to_string(), Instant::now());
            let _ = caller.write_all(b"HTTP/1.1 204 Seen\r\nConnection: close\r\n\r\n");
        }
    });
    let _balancer = balancer(trial.cluster.hosts[0].root.path(), &trial.machines);
    set_secret(&trial.cluster.hosts[0], "hook", SECRET);
    let settings = format!(
        "concurrency = 8\npool.warm = 0\nretry = {{ backoff = '100ms', max_backoff = '2s', attempts = 100 }}\n{WEBHOOK}"
    );
    deploy_everywhere(&trial.cluster.hosts, &settings);

    let is_over = Arc::new(AtomicBool::new(false));
    let signal = is_over.clone();
    let every = Duration::from_millis(1000 / sessions as u64);
    let sender = thread::spawn(move || keep_delivering(&signal, every));
    trial.under_load("a drain", &[], Trial::drain);
    trial.under_load("a rolling restart", &[], Trial::restart_in_turn);
    trial.under_load("kill -9", &["recovered", "unavailable", "http_502", "broken"], Trial::kill);
    trial.under_load("a partition from PostgreSQL", &["recovered", "unavailable", "broken"], Trial::partition);
    trial.under_load("an outage of PostgreSQL", &["unavailable", "broken"], Trial::lose_database);
    trial.under_load("an outage of S3", &["unavailable"], Trial::lose_store);
    is_over.store(true, Ordering::SeqCst);

    let acknowledged = sender.join().unwrap();
    let cluster = &trial.cluster;
    eventually(|| cluster.sql("SELECT unfinished FROM functions WHERE name = 'probe'"), |left| left == "0");
    let succeeded = cluster.sql("SELECT id FROM invocations WHERE state = 'succeeded'");
    let lost = Vec::from_iter(acknowledged.iter().filter(|id| !succeeded.contains(*id)));
    assert!(acknowledged.len() > 20 && lost.is_empty(), "of {}, these did not run: {lost:?}", acknowledged.len());
    println!("all {} acknowledged webhooks ran", acknowledged.len());

    trial.partition_without_fencing();
    trial.cluster.hosts[1].cli(&["function", "rm", "probe", "--force"]).success();
    let left = "SELECT COUNT(*) FROM objects WHERE state = 'live' AND id LIKE 'snap%'";
    eventually(|| trial.cluster.sql(left), |count| count == "0");
}
