//! Runs the command of one `sudo`. This process is root, and its stdin is the socket to the client.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::{Gid, Pid, Signal, Uid, kill_process_group};

use super::Order;
use crate::account::Account;
use crate::error::Context;
use crate::program::{add_default_variables, switch_user};

/// A shell's exit code for a process that a signal has ended is this plus the signal's number.
const SIGNAL_BASE: i32 = 128;

/// Whether the command has ended.
static HAS_ENDED: AtomicBool = AtomicBool::new(false);

pub fn run() -> io::Result<()> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let streams = receive_standard_streams(&socket)?;
    let mut client_stderr = File::from(streams[2].try_clone()?);
    let mut from_client = BufReader::new(socket.try_clone()?);
    let mut line = String::new();
    from_client.read_line(&mut line)?;

    let exit_code = match start(serde_json::from_str(&line)?, streams) {
        Ok(mut child) => {
            let group = Pid::from_child(&child);
            std::thread::spawn(move || forward_signals(from_client, group));
            let status = child.wait()?;
            status.code().unwrap_or_else(|| SIGNAL_BASE + status.signal().unwrap_or_default()) as u8
        }
        Err(error) => {
            writeln!(client_stderr, "sudo: {error}")?;
            1
        }
    };
    // The client's exit must not be taken for its death, which would kill what the command has left running.
    HAS_ENDED.store(true, Ordering::SeqCst);
    socket.write_all(&[exit_code])
}

fn receive_standard_streams(socket: &UnixStream) -> io::Result<[OwnedFd; 3]> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let streams: Vec<OwnedFd> = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(streams)) => streams.collect(),
        _ => Vec::new(),
    };
    streams.try_into().map_err(|_| io::Error::other("the client has sent no streams"))
}

fn start(order: Order, [stdin, stdout, stderr]: [OwnedFd; 3]) -> io::Result<Child> {
    let account = Account::prepare(&order.user)?;
    let (program, arguments) = order.argv.split_first().ok_or_else(|| io::Error::other("the command is empty"))?;
    let mut defaults = BTreeMap::from([("LOGNAME".into(), account.name.clone())]);
    add_default_variables(&mut defaults, &account);

    let mut command = Command::new(program);
    command.args(arguments).current_dir(order.dir.unwrap_or_else(|| account.home.clone().into()));
    command.env_clear().envs(defaults).envs(order.env);
    command.stdin(stdin).stdout(stdout).stderr(stderr).process_group(0);

    let uid = Uid::from_raw(account.uid);
    let gid = Gid::from_raw(account.gid);
    let other_groups: Vec<Gid> = account.other_groups().into_iter().map(Gid::from_raw).collect();
    // SAFETY: `switch_user` only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(move || switch_user(uid, gid, &other_groups)) };

    match command.spawn() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Err(io::Error::other(format!("{}: command not found", program.display())))
        }
        outcome => outcome.context(&format!("run {}", program.display())),
    }
}

/// Passes the client's signals on to the command. If the client is killed, as at a timeout, so is the command.
fn forward_signals(from_client: BufReader<UnixStream>, group: Pid) {
    for number in from_client.bytes().map_while(Result::ok) {
        if let Some(signal) = Signal::from_named_raw(number.into()) {
            let _ = kill_process_group(group, signal);
        }
    }
    if !HAS_ENDED.load(Ordering::SeqCst) {
        let _ = kill_process_group(group, Signal::KILL);
    }
}
