//! Machines on the bridge that `tests/cluster` has made, and a load balancer before them.

use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Stdio};

use super::*;

pub const HUB: &str = "10.77.0.1";
pub const BALANCER: &str = "10.77.0.1:80";
const DATABASE: &str = "10.77.0.2";

fn run(line: &str) {
    let words: Vec<_> = line.split(' ').collect();
    Output::of(Command::new(words[0]).args(&words[1..])).success();
}

/// Dropping it ends it.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub struct Machine {
    pub address: String,
    pub network: PathBuf,
    _holder: Running,
}

impl Machine {
    pub fn new(number: usize) -> Self {
        assert!(std::env::var_os("TEST_CLUSTER_SESSIONS").is_some(), "run it through tests/cluster");
        let mut holder = Command::new("unshare");
        let holder = Running(holder.args(["--net", "cat"]).stdin(Stdio::piped()).spawn().unwrap());
        let (pid, address) = (holder.0.id(), format!("10.77.0.1{number}"));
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

    /// Its packets vanish, with no error.
    pub fn cut_from_database(&self) {
        self.ip(&format!("neighbour replace {DATABASE} lladdr 02:00:00:00:00:99 dev eth0"));
    }

    pub fn reconnect(&self) {
        self.ip(&format!("neighbour delete {DATABASE} dev eth0"));
    }
}

/// HAProxy, with the settings that the Compose file uses.
pub fn balancer(folder: &std::path::Path, machines: &[Machine]) -> Running {
    let servers = machines.iter().map(|it| format!("  server {0} {0}:8080\n", it.address)).collect::<String>();
    let settings = include_str!("../../../deploy/haproxy.cfg").replace(":8080\n", &format!("{BALANCER}\n"));
    let settings = settings.split("  server-template").next().unwrap();
    fs::write(folder.join("haproxy.cfg"), format!("{settings}{servers}")).unwrap();
    let mut haproxy = Command::new("haproxy");
    let haproxy = Running(haproxy.args(["-q", "-db", "-f", "haproxy.cfg"]).current_dir(folder).spawn().unwrap());
    eventually(|| TcpStream::connect(BALANCER).is_ok(), |&is_up| is_up);
    haproxy
}
