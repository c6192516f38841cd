//! One command: its process, its input, and the output that is kept of it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::pending;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use hearth_link::exec::{Ending, Event, Exec, Listed, MAX_PIECE, Window};
use hearth_link::message::Channel;
use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::sync::watch;

use crate::Step;
use crate::processes::{self, Child, Processes};
use crate::program::{Prepared, Streams};

/// The newest output is kept for whoever attaches later. The command waits while a listener is this far behind.
const KEPT_BYTES: usize = 256 << 10;
/// What a piece costs beside its bytes.
const OVERHEAD: usize = 64;
/// The most that a pipe can hold.
const MAX_LEFTOVER: usize = 1 << 20;
const END_OF_INPUT: u8 = 4;

#[derive(Default)]
struct Backlog {
    pieces: VecDeque<(Channel, Vec<u8>)>,
    /// The number of the first piece.
    first: usize,
    weight: usize,
    dropped: u64,
    /// The number of each listener's next piece.
    listeners: Vec<Weak<Cell<usize>>>,
}

impl Backlog {
    /// Drops old pieces that no listener lacks, and says whether that made room.
    fn make_room(&mut self) -> bool {
        self.listeners.retain(|listener| listener.strong_count() > 0);
        let needed = self.listeners.iter().filter_map(Weak::upgrade).map(|next| next.get()).min().unwrap_or(usize::MAX);
        while self.weight > KEPT_BYTES
            && self.first < needed
            && let Some((_, piece)) = self.pieces.pop_front()
        {
            self.first += 1;
            self.weight -= piece.len() + OVERHEAD;
            self.dropped += piece.len() as u64;
        }
        self.weight <= KEPT_BYTES
    }
}

pub struct Execution {
    pub pid: u32,
    command: String,
    label: String,
    is_background: bool,
    has_terminal: bool,
    child: Child,
    deadline: Option<Instant>,
    input: RefCell<Option<OwnedFd>>,
    /// stdout and stderr, until each has ended.
    outputs: [RefCell<Option<OwnedFd>>; 2],
    backlog: RefCell<Backlog>,
    timed_out: Cell<bool>,
    ending: Cell<Option<Ending>>,
    changed: watch::Sender<()>,
}

impl Execution {
    pub fn start(processes: &Processes, exec: &Exec) -> io::Result<Self> {
        let (theirs, input, outputs) = match exec.terminal {
            Some(window) => {
                let (ours, theirs) = open_terminal(window).step("open a terminal")?;
                (Streams::Terminal(theirs), ours.try_clone()?, [Some(ours), None])
            }
            None => {
                let (stdin, input) = io::pipe()?;
                let (out, stdout) = io::pipe()?;
                let (err, stderr) = io::pipe()?;
                let theirs = Streams::Plain { stdin: Some(stdin.into()), stdout: stdout.into(), stderr: stderr.into() };
                (theirs, input.into(), [Some(out.into()), Some(err.into())])
            }
        };
        outputs.iter().flatten().chain([&input]).try_for_each(|ours| rustix::io::ioctl_fionbio(ours, true))?;
        let child = processes.spawn(Prepared::new(exec.program.clone())?.command(&[], theirs)?)?;
        Ok(Self {
            pid: child.pid.as_raw_nonzero().get().unsigned_abs(),
            command: exec.program.argv.join(" ").chars().take(200).collect(),
            label: exec.label.clone(),
            is_background: exec.is_background,
            has_terminal: exec.terminal.is_some(),
            child,
            deadline: exec.timeout_millis.and_then(|millis| Instant::now().checked_add(Duration::from_millis(millis))),
            input: Some(input).into(),
            outputs: outputs.map(RefCell::new),
            backlog: RefCell::default(),
            timed_out: false.into(),
            ending: None.into(),
            changed: watch::Sender::new(()),
        })
    }

    pub fn has_ended(&self) -> bool {
        self.ending.get().is_some()
    }

    /// A terminal's shell is at work only while someone is at that terminal, and the host knows of those.
    pub fn is_at_work(&self) -> bool {
        !self.has_ended() && (self.is_background || !self.has_terminal)
    }

    pub fn describe(&self) -> Listed {
        let Self { pid, is_background, has_terminal, .. } = *self;
        Listed {
            pid,
            command: self.command.clone(),
            label: self.label.clone(),
            is_background,
            has_terminal,
            ending: self.ending.get(),
        }
    }

    /// Keeps the output until the process has exited. Its children are not waited for.
    pub async fn record(&self) {
        if self.has_ended() {
            return;
        }
        let enforce_deadline = async {
            if let Some(deadline) = self.deadline {
                tokio::time::sleep_until(deadline.into()).await;
                self.timed_out.set(true);
                let _ = self.signal(Signal::KILL.as_raw());
            }
        };
        let meanwhile = async {
            let _ = tokio::join!(self.drain(Channel::Stdout), self.drain(Channel::Stderr), enforce_deadline);
            pending().await
        };
        let exit = tokio::select! {
            biased;
            exit = self.child.clone().exit() => exit,
            never = meanwhile => never,
        };
        for channel in [Channel::Stdout, Channel::Stderr] {
            let mut total = 0;
            while total < MAX_LEFTOVER
                && let Ok(count @ 1..) = self.read_piece(channel)
            {
                total += count;
            }
        }
        self.input.take();
        self.ending.set(Some(Ending { exit, timed_out: self.timed_out.get() }));
        self.changed.send_replace(());
    }

    /// A closed pipe would kill what the command has left running.
    pub async fn discard_the_rest(&self) {
        if !self.has_terminal {
            let _ = tokio::join!(self.drain(Channel::Stdout), self.drain(Channel::Stderr));
        }
        self.outputs.iter().for_each(|output| drop(output.take()));
    }

    async fn drain(&self, channel: Channel) -> io::Result<()> {
        let output = watched(&self.outputs[channel as usize], Interest::READABLE)?;
        loop {
            let _ =
                self.changed.subscribe().wait_for(|()| self.has_ended() || self.backlog.borrow_mut().make_room()).await;
            if output.async_io(Interest::READABLE, |_| self.read_piece(channel)).await? == 0 {
                return Ok(());
            }
            tokio::task::yield_now().await;
        }
    }

    fn read_piece(&self, channel: Channel) -> io::Result<usize> {
        let output = self.outputs[channel as usize].borrow();
        let mut piece = Vec::with_capacity(MAX_PIECE);
        let count = rustix::io::read(
            output.as_ref().ok_or(io::ErrorKind::NotConnected)?,
            rustix::buffer::spare_capacity(&mut piece),
        )?;
        if count > 0 && !self.has_ended() {
            piece.shrink_to_fit();
            let mut backlog = self.backlog.borrow_mut();
            backlog.weight += count + OVERHEAD;
            backlog.pieces.push_back((channel, piece));
            drop(backlog);
            self.changed.send_replace(());
        }
        Ok(count)
    }

    /// From the oldest output that is kept.
    pub fn listen(self: &Rc<Self>) -> Listener {
        let mut backlog = self.backlog.borrow_mut();
        let next = Rc::new(Cell::new(backlog.first));
        backlog.listeners.push(Rc::downgrade(&next));
        Listener { execution: self.clone(), next, dropped: backlog.dropped }
    }

    pub async fn feed(&self, source: &mut (impl AsyncRead + Unpin), closes: bool) -> io::Result<()> {
        let closed = |_| io::Error::other("the command's stdin is closed; start it with `keep_stdin`");
        let input = watched(&self.input, Interest::WRITABLE).map_err(closed)?;
        let mut piece = Vec::with_capacity(MAX_PIECE);
        let write = async |mut bytes: &[u8]| {
            while !bytes.is_empty() {
                bytes =
                    &bytes[input.async_io(Interest::WRITABLE, |input| Ok(rustix::io::write(input, bytes)?)).await?..];
            }
            io::Result::Ok(())
        };
        while source.read_buf(&mut piece).await? > 0 {
            write(&piece).await.step("write to the command")?;
            piece.clear();
        }
        match (closes, self.has_terminal) {
            (true, true) => write(&[END_OF_INPUT]).await?,
            (true, false) => drop(self.input.take()),
            (false, _) => {}
        }
        Ok(())
    }

    /// To its whole process group. A command that has ended takes none, as its id may be another's by now.
    pub fn signal(&self, number: i32) -> io::Result<()> {
        let signal =
            Signal::from_named_raw(number).ok_or_else(|| io::Error::other(format!("there is no signal {number}")))?;
        if !self.has_ended() {
            let _ = rustix::process::kill_process_group(self.child.pid, signal);
            // A shell on a terminal runs each job in a group of its own.
            if self.has_terminal && [Signal::KILL, Signal::WINCH].contains(&signal) {
                processes::signal_session(self.child.pid, signal);
            }
        }
        Ok(())
    }

    pub fn resize(&self, window: Window) -> io::Result<()> {
        let input = self.input.borrow();
        let terminal = input
            .as_ref()
            .filter(|_| self.has_terminal)
            .ok_or_else(|| io::Error::other("the command has no terminal, or has ended"))?;
        set_window(terminal, window)?;
        // gVisor does not send this itself.
        self.signal(Signal::WINCH.as_raw())
    }
}

pub struct Listener {
    execution: Rc<Execution>,
    next: Rc<Cell<usize>>,
    dropped: u64,
}

impl Listener {
    /// Leaves out what has been written so far.
    pub fn catch_up(&mut self) {
        let backlog = self.execution.backlog.borrow();
        self.next.set(backlog.first + backlog.pieces.len());
        self.dropped = 0;
    }

    /// Writes events, up to the command's end.
    pub async fn tell(&self, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let Execution { backlog, ending, changed, .. } = &*self.execution;
        if self.dropped > 0 {
            to.write_all(&Event::Dropped(self.dropped).encode()?).await?;
        }
        loop {
            let mut change = changed.subscribe();
            let piece = { backlog.borrow().pieces.get(self.next.get() - backlog.borrow().first).cloned() };
            match (piece, ending.get()) {
                (Some((channel, bytes)), _) => {
                    to.write_all(&Event::Output(channel, bytes).encode()?).await?;
                    self.next.update(|next| next + 1);
                    changed.send_replace(());
                }
                (None, Some(ending)) => return to.write_all(&Event::Ended(ending).encode()?).await,
                (None, None) => drop(change.changed().await),
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.next.set(usize::MAX);
        self.execution.changed.send_replace(());
    }
}

/// A copy of the descriptor, in this incarnation's event loop.
fn watched(descriptor: &RefCell<Option<OwnedFd>>, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    let copy = descriptor.borrow().as_ref().ok_or(io::ErrorKind::NotConnected)?.try_clone()?;
    // SAFETY: an `OwnedFd` is open, and the same descriptor, for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(copy, interest) }?)
}

/// Our end, and the command's.
fn open_terminal(window: Window) -> io::Result<(OwnedFd, OwnedFd)> {
    use rustix::fs::{Mode, OFlags};
    let ours = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    pty::unlockpt(&ours)?;
    set_window(&ours, window)?;
    let theirs = rustix::fs::open(
        pty::ptsname(&ours, Vec::new())?,
        OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    Ok((ours, theirs))
}

fn set_window(terminal: &OwnedFd, window: Window) -> io::Result<()> {
    Ok(termios::tcsetwinsize(
        terminal,
        Winsize { ws_row: window.rows, ws_col: window.cols, ws_xpixel: 0, ws_ypixel: 0 },
    )?)
}
