//! The faults of the trial. Each method causes one, checks what becomes of some sessions, and repairs the cluster.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use hearth_harness::{Cluster, Ledger, eventually};
use serde_json::json;

use super::Trial;
use super::writers::GATED;
use crate::cluster::deploy_everywhere;
use crate::*;

const COUNT: &str = "next(counter)";
/// An expression that starts a thread, which keeps calling the witness.
const CALL_WITNESS: &str = "threading.Thread(target=lambda: [(sh('curl -sm2 witness.test'), time.sleep(0.2)) for _ in itertools.count()]).start()";

/// What a host still did for a session after another host had taken the session over.
#[derive(Debug, PartialEq)]
struct Overlap {
    answered: bool,
    called_out: bool,
}

/// Calls a session through `host` until `is_over`. Returns the last time at which that host itself answered.
fn last_own_answer(host: &Server, session: &str, is_over: &AtomicBool) -> Option<Instant> {
    let began = Instant::now();
    let mut last = None;
    while !is_over.load(Ordering::SeqCst) && began.elapsed() < hearth_harness::timeout() {
        let reply = host.try_in_session(session, "1");
        if reply.status == 200 && reply.header("hearth-node") == host.node() {
            last = Some(Instant::now());
        }
        sleep(Duration::from_millis(20));
    }
    last
}

/// Adds a row in a session, through `host`, and checks the session's earlier rows.
fn add_row(host: &Server, function: &str, session: &str, ledger: &mut Ledger) {
    let write = || NamedProbe::new(host, function).try_in_session(session, &ledger.next_write());
    let reply = eventually(write, |reply| reply.status == 200);
    ledger.on_answer(&reply.json());
}

/// Has a host get to a fail point, with a request to the session of the same name, and kills the host there.
fn kill_at(host: &mut Server, point: &str, ledger: &mut Ledger) {
    let probe = NamedProbe::new(host, GATED);
    let upgrade = format!("POST /v1/sandboxes/{}/upgrade", probe.session(point).0);
    let file = host.arm(point, "wait");
    let mut wire = host.wire();
    if point == "upgrade-booted" {
        wire.send_head(&upgrade, &[("X-API-Key", &host.key)]);
    } else {
        wire = probe.script("GET", &[("Hearth-Session", point)], &format!("self.answer({})", ledger.next_write()));
    }
    await_arrival(&file);
    host.crash();
    drop(wire);
    fs::remove_file(file).unwrap();
}

impl Trial {
    /// A drain moves a session with its memory.
    pub fn drain(&mut self) {
        let [first, second, _] = &self.cluster.hosts;
        assert_eq!(first.in_session("moved", COUNT), 0);
        second.cli(&["node", "drain", &first.node()]).success();
        assert_eq!(first.in_session("moved", COUNT), 1);
        second.cli(&["node", "undrain", &first.node()]).success();
    }

    /// A session keeps its memory while each host restarts. It is the session that [`Trial::drain`] made.
    pub fn restart_in_turn(&mut self) {
        for number in 0..3 {
            self.cluster.hosts[number].stop().start();
            self.cluster.await_all_up();
            assert_eq!(self.cluster.hosts[number].in_session("moved", COUNT), 2 + number);
        }
    }

    /// When a host is killed, the others recover its sessions from their last snapshots, and report what was lost.
    pub fn kill(&mut self) {
        let [victim, other, _] = &mut self.cluster.hosts;
        for name in ["asleep", "awake", "unsaved", "unasked"] {
            assert_eq!(victim.in_session(name, COUNT), 0);
        }
        victim.act(&victim.session("asleep"), "suspend");
        let saved = victim.act(&victim.session("awake"), "suspend")["last_snapshot"]["id"].take();
        assert_eq!(victim.in_session("awake", COUNT), 1);

        victim.crash();
        for (name, count, recovered) in
            [("asleep", 1, ""), ("awake", 1, saved.as_str().unwrap()), ("unsaved", 0, "none")]
        {
            let reply = other.try_in_session(name, COUNT).expect(200);
            assert_eq!(reply.json(), count, "{name}");
            assert_eq!(reply.header("hearth-recovered"), recovered, "{name}");
        }
        assert_eq!(other.get(&format!("/v1/nodes/{}", victim.node())).json()["state"], "lost");
        let is_reported = |name| {
            let events = self.internet["receiver"].inbox("losses");
            events.iter().any(|event| event.json()["data"]["session"] == name)
        };
        eventually(|| ["awake", "unsaved", "asleep"].map(is_reported), |reported| *reported == [true, true, false]);

        // When the victim returns, it adopts only the sessions that no other host has taken.
        let taken = other.session("awake");
        let kept = other.session("unasked");
        let left = victim.start().sandboxes();
        assert!(left.contains(&kept.0) && !left.contains(&taken.0), "{left:?}");
        assert_eq!(["awake", "unasked"].map(|name| victim.in_session(name, COUNT)), [2, 1]);
    }

    /// When a host dies at any step of a commit or an upgrade, the host that takes over has every answered row. Without
    /// the gate, the same check finds a row missing.
    pub fn kill_at_fail_points(&mut self) {
        // Two hosts die in each round, so that they share the wait for their leases to end.
        for points in [["commit-fetched", "commit-written"], ["gate-passed", "upgrade-booted"]] {
            let mut ledgers = [Ledger::default(), Ledger::default()];
            let mut ungated = Ledger::default();
            for (number, point) in points.into_iter().enumerate() {
                add_row(&self.cluster.hosts[number], GATED, point, &mut ledgers[number]);
            }
            add_row(&self.cluster.hosts[0], "probe", points[0], &mut ungated);
            deploy_everywhere(&self.cluster.hosts, GATED, "pool.warm = 0");

            for (number, point) in points.into_iter().enumerate() {
                kill_at(&mut self.cluster.hosts[number], point, &mut ledgers[number]);
            }
            let survivor = &self.cluster.hosts[2];
            for (point, ledger) in points.into_iter().zip(&mut ledgers) {
                add_row(survivor, GATED, point, ledger);
                assert!(ledger.lost.is_empty(), "a row was lost at {point}");
            }
            add_row(survivor, "probe", points[0], &mut ungated);
            assert_eq!(ungated.lost.len(), 1);

            for host in &mut self.cluster.hosts[..2] {
                host.start();
            }
            self.cluster.await_all_up();
        }
        println!("with the gate off, the same check finds a row missing");
    }

    /// Cuts the owner of a new session off from the database, until another host has taken the session over.
    fn cut_off_owner(&mut self, name: &str) -> Overlap {
        let [cut, other, _] = &self.cluster.hosts;
        let machine = &self.machines[0];
        let last_call_out = || self.witness.last_call_from(&machine.address);

        cut.in_session(name, CALL_WITNESS);
        let snapshot = cut.try_act(&cut.session(name), "snapshots", json!({})).expect(201).json()["id"].take();
        let saved_at = Some(Instant::now());
        eventually(last_call_out, |last| *last > saved_at);
        // This gives the host's pool a sandbox, with which it must go on serving.
        cut.eval("1");

        machine.cut_from_database();
        let is_over = AtomicBool::new(false);
        let overlap = thread::scope(|scope| {
            let last_answer = scope.spawn(|| last_own_answer(cut, name, &is_over));
            let is_taken_over = |reply: &Reply| reply.status == 200 && reply.header("hearth-node") != cut.node();
            let first_reply = eventually(|| other.try_in_session(name, "1"), is_taken_over);
            let taken_over_at = Some(Instant::now());
            sleep(Duration::from_secs(3));
            is_over.store(true, Ordering::SeqCst);

            let answered = last_answer.join().unwrap() > taken_over_at;
            assert_eq!(first_reply.header("hearth-recovered"), snapshot);
            assert_eq!(cut.try_eval("6 * 7").expect(200).header("hearth-node"), cut.node());
            Overlap { answered, called_out: last_call_out() > taken_over_at }
        });
        machine.reconnect();
        overlap
    }

    /// A host that is cut off from the database stops serving a session before another host takes it over.
    pub fn partition(&mut self) {
        let overlap = self.cut_off_owner("fenced");
        assert_eq!(overlap, Overlap { answered: false, called_out: false }, "two hosts acted for one session");

        // Once it is back, the old owner forwards to the new one, and destroys its own copy.
        let cut = &self.cluster.hosts[0];
        let again = eventually(|| cut.try_in_session("fenced", "1"), |reply| reply.status == 200);
        assert_ne!(again.header("hearth-node"), cut.node());
        eventually(|| cut.sandboxes(), |own| !own.iter().any(|id| id == again.header("hearth-sandbox")));
        cut.delete(&cut.session("fenced"));
    }

    /// With fencing turned off, the same check does see two owners. The database still refuses the old one's snapshot.
    pub fn partition_without_fencing(&mut self) {
        let switch = self.cluster.hosts[0].arm("no-fencing", "");
        sleep(Duration::from_secs(2));
        assert_eq!(self.cut_off_owner("unfenced"), Overlap { answered: true, called_out: true });

        let [stale, owner, _] = &mut self.cluster.hosts;
        let session = owner.session("unfenced");
        let before = owner.show(&session)["last_snapshot"].take();
        stale.try_act(&session, "suspend", json!({})).expect_error(503, "unavailable", "was not suspended");
        assert_eq!(owner.show(&session)["last_snapshot"], before);

        fs::remove_file(switch).unwrap();
        stale.crash().start().delete(&session);
        println!("with fencing off, the same check sees two owners");
    }

    /// Without the database, hosts serve plain calls but no sessions. The sessions come back with their memory.
    pub fn lose_database(&mut self) {
        let hosts = &self.cluster.hosts;
        for (number, host) in hosts.iter().enumerate() {
            assert_eq!([host.in_session(&format!("steady-{number}"), COUNT), host.eval("0")], [0, 0]);
        }

        for machine in &self.machines {
            machine.cut_from_database();
        }
        for (number, host) in hosts.iter().enumerate() {
            eventually(|| host.try_in_session(&format!("steady-{number}"), "1").status, |&status| status == 503);
            assert_eq!(host.eval("1"), 1);
            assert_eq!(host.get("/readyz").status, 200);
        }
        let all_leases_ended = "SELECT bool_and(lease_until < clock_millis()) FROM nodes";
        eventually(|| self.cluster.sql(all_leases_ended), |all| all == "t");

        for machine in &self.machines {
            machine.reconnect();
        }
        for number in 0..3 {
            let ask = || hosts[(number + 1) % 3].try_in_session(&format!("steady-{number}"), COUNT);
            assert_eq!(eventually(ask, |reply| reply.status == 200).json(), 1);
        }
    }

    /// Without the store a suspend fails, but the session goes on running, and can be moved later.
    pub fn lose_store(&mut self) {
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
