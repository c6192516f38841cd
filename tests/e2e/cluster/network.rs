//! Network namespaces on the bridge that `tests/cluster` has made, and a load balancer in front of them.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use hearth_harness::{Output, eventually};

/// The bridge's own address, on which the services outside the hosts listen.
pub const HUB: &str = "10.77.0.1";
pub const BALANCER: &str = "10.77.0.1:80";
/// PostgreSQL has its own address, so that a host can be cut off from it alone.
const DATABASE: &str = "10.77.0.2";

fn run(line: &str) {
    let words: Vec<_> = line.split(' ').collect();
    Output::of(Command::new(words[0]).args(&words[1..])).success();
}

/// A process that is killed when this is dropped.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// A network namespace with an address on the bridge, for one host to run in.
pub struct Machine {
    pub address: String,
    /// The namespace's file, for [`Server::network`](hearth_harness::Server::network).
    pub network: PathBuf,
    /// An idle process, which keeps the namespace alive.
    _holder: Running,
}

impl Machine {
    /// Makes a machine. `number` is one digit, which no other machine may have.
    pub fn new(number: usize) -> Self {
        assert!(std::env::var_os("TEST_CLUSTER_SESSIONS").is_some(), "run it through tests/cluster");
        let mut holder = Command::new("unshare");
        let holder = Running(holder.args(["--net", "cat"]).stdin(Stdio::piped()).spawn().unwrap());
        let pid = holder.0.id();
        let address = format!("10.77.0.1{number}");
        let network = PathBuf::from(format!("/proc/{pid}/ns/net"));
        eventually(|| fs::read_link(&network).ok(), |own| *own != fs::read_link("/proc/self/ns/net").ok());

        run(&format!("ip link add host{number} master hub up type veth peer name eth0 netns {pid}"));
        let machine = Self { address, network, _holder: holder };
        for words in ["link set lo up", "link set eth0 up", &format!("address add {}/24 dev eth0", machine.address)] {
            machine.ip(words);
        }
        machine
    }

    fn ip(&self, words: &str) {
        run(&format!("nsenter --net={} ip {words}", self.network.display()));
    }

    /// Makes the machine's packets to PostgreSQL vanish with no error, by sending them to a MAC address nobody has.
    pub fn cut_from_database(&self) {
        self.ip(&format!("neighbour replace {DATABASE} lladdr 02:00:00:00:00:99 dev eth0"));
    }

    pub fn reconnect(&self) {
        self.ip(&format!("neighbour delete {DATABASE} dev eth0"));
    }
}

/// Returns the settings that the Compose file gives HAProxy, with fixed addresses in place of its DNS names.
pub fn balancer_settings(bind: &str, hosts: &[String]) -> String {
    let settings = include_str!("../../../deploy/haproxy.cfg").replace(":8080\n", &format!("{bind}\n"));
    let servers = hosts.iter().enumerate().map(|(number, host)| format!("  server host{number} {host}\n"));
    settings.split("  server-template").next().unwrap().to_owned() + &servers.collect::<String>()
}

/// Starts HAProxy at [`BALANCER`], in front of the front doors of these machines.
pub fn balancer(folder: &Path, machines: &[Machine]) -> Running {
    let hosts: Vec<_> = machines.iter().map(|machine| format!("{}:8080", machine.address)).collect();
    fs::write(folder.join("haproxy.cfg"), balancer_settings(BALANCER, &hosts)).unwrap();
    let mut haproxy = Command::new("haproxy");
    let haproxy = Running(haproxy.args(["-q", "-db", "-f", "haproxy.cfg"]).current_dir(folder).spawn().unwrap());
    eventually(|| TcpStream::connect(BALANCER).is_ok(), |&is_up| is_up);
    haproxy
}
