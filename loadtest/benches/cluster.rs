//! What a cluster costs: queries for a warm call, as PostgreSQL counts them, and one hop between hosts.

use std::thread::sleep;
use std::time::Duration;

use hearth_harness::{Cluster, S3Server, Server, eventually};

use crate::calls::{ONE_SANDBOX, wrk_with};
use crate::{Must, deploy_hello, judge, median, seconds};

/// PostgreSQL's counters lag by up to this long.
const SETTLING: Duration = Duration::from_secs(11);
const SESSION: &str = "Hearth-Session: a";

pub fn run() -> bool {
    let cluster = Cluster::<2>::unstarted(Server::new(env!("CARGO_BIN_EXE_hearth")), S3Server::started()).start();
    let [owner, other] = &cluster.hosts;
    deploy_hello(owner, "hello", &format!("{ONE_SANDBOX}\nsession = {{ concurrency = 64, pause_after = 'never' }}"));
    eventually(|| other.get("/fn/hello").status, |&status| status == 200);
    let load = |host: &Server, header: &str, connections| {
        wrk_with(host, &format!("http://{}/fn/hello", host.address), connections, header)
    };
    let kinds = [(owner, "X-Kind: stateless"), (owner, SESSION), (other, SESSION)];
    kinds.iter().for_each(|(host, header)| _ = load(host, header, 32));

    let answered = || owner.metric("hearth_responses_total");
    let count = "SELECT xact_commit + xact_rollback FROM pg_stat_database WHERE datname = current_database()";
    let transactions = || cluster.sql(count).parse::<f64>().unwrap();
    sleep(SETTLING);
    let calls_before = answered();
    let before = transactions();
    let span = seconds(|| {
        kinds.iter().for_each(|(host, header)| _ = load(host, header, 32));
        sleep(SETTLING);
    });
    let busy = transactions() - before;
    let calls = answered() - calls_before;
    let before = transactions();
    sleep(Duration::from_secs_f64(span));
    let what = format!("Transactions in {span:.0} s, with {calls} warm calls: stateless, in a session, and forwarded");
    let is_met = judge(&what, "", [("under load", busy), ("idle", transactions() - before)], Must::AtMost(1.2));

    for (what, connections, figure, unit) in [("Median at 1 connection", 1, 1, "µs"), ("Rate at 32", 32, 0, "a second")]
    {
        let rounds = [(); 3].map(|()| [other, owner].map(|host| load(host, SESSION, connections)[figure]));
        let [far, near] = [0, 1].map(|side| median(rounds.iter().map(|round| round[side]).collect()));
        println!(
            "{what}: through another host {far:.0} {unit}, at the owner {near:.0} {unit}: {:.2} times",
            far / near
        );
    }
    is_met
}
