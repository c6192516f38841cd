//! Measures what a cluster costs: the database transactions that warm calls cause, and one hop between hosts.

use std::thread::sleep;
use std::time::Duration;

use hearth_harness::{Cluster, S3Server, Server, eventually};

use crate::load::{WrkResult, wrk_with_header};
use crate::measure::{Figure, Target, check_ratio, medians_in_turns, time_seconds};
use crate::setup::{ONE_SANDBOX, deploy_hello, hello_url, unstarted_server};

/// The longest that PostgreSQL's statistics lag behind.
const STATISTICS_LAG: Duration = Duration::from_secs(11);
const SESSION_HEADER: &str = "Hearth-Session: a";
const COUNT_TRANSACTIONS: &str =
    "SELECT xact_commit + xact_rollback FROM pg_stat_database WHERE datname = current_database()";
const HOP_ROUNDS: usize = 3;

pub fn run() -> bool {
    let cluster = Cluster::<2>::unstarted(unstarted_server(), S3Server::started()).start();
    let [owner, other] = &cluster.hosts;
    deploy_hello(owner, "hello", &format!("{ONE_SANDBOX}\nsession = {{ concurrency = 64, pause_after = 'never' }}"));
    eventually(|| other.get("/fn/hello").status, |&status| status == 200);
    // The first load starts the sandboxes, and makes `owner` the session's host.
    make_each_kind_of_call(owner, other);

    let is_met = check_transactions(&cluster);
    print_hop_cost(owner, other, "Median at 1 connection", "µs", |host| load(host, SESSION_HEADER, 1).median_micros);
    print_hop_cost(owner, other, "Rate at 32", "a second", |host| load(host, SESSION_HEADER, 32).requests_per_second);
    is_met
}

fn load(host: &Server, header: &str, connections: usize) -> WrkResult {
    wrk_with_header(host, &hello_url(host), connections, header)
}

/// Applies stateless calls, calls in a session at its owner, and calls that another host forwards to the owner.
fn make_each_kind_of_call(owner: &Server, other: &Server) {
    load(owner, "X-Kind: stateless", 32);
    load(owner, SESSION_HEADER, 32);
    load(other, SESSION_HEADER, 32);
}

/// Compares the transactions under load with those in an idle period of the same length.
fn check_transactions(cluster: &Cluster<2>) -> bool {
    let [owner, other] = &cluster.hosts;
    let count_calls = || owner.metric("hearth_responses_total");
    let count_transactions = || cluster.sql(COUNT_TRANSACTIONS).parse::<f64>().unwrap();

    sleep(STATISTICS_LAG);
    let calls_before = count_calls();
    let before_load = count_transactions();
    let seconds = time_seconds(|| {
        make_each_kind_of_call(owner, other);
        sleep(STATISTICS_LAG);
    });
    let under_load = count_transactions() - before_load;
    let calls = count_calls() - calls_before;

    let before_idle = count_transactions();
    sleep(Duration::from_secs_f64(seconds));
    let idle = count_transactions() - before_idle;

    let title =
        format!("Transactions in {seconds:.0} s, with {calls} warm calls: stateless, in a session, and forwarded");
    check_ratio(&title, "", Figure("under load", under_load), Figure("idle", idle), Target::AtMost(1.2))
}

/// Prints one figure for a session, as measured through another host and at the session's owner.
fn print_hop_cost(owner: &Server, other: &Server, title: &str, unit: &str, measure: impl Fn(&Server) -> f64) {
    let (forwarded, direct) = medians_in_turns(HOP_ROUNDS, other, owner, measure);
    println!(
        "{title}: through another host {forwarded:.0} {unit}, at the owner {direct:.0} {unit}: {:.2} times",
        forwarded / direct
    );
}
