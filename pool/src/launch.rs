//! The steps from nothing, or from what a kept sandbox saved, to a sandbox whose program answers requests.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use hearth_link::lambda::RUNTIME_REPORTS;
use hearth_link::message::{Program, Refusal, Request};
use hearth_runtime::{Instance, Limits};
use http_body_util::BodyExt;
use hyper::Method;
use tokio::time::timeout;

use crate::sandbox::Birth;
use crate::{Body, Egress, End, Host, LogSink, Pinned, Sandbox, WorkError, format_size};

/// All that is needed to run one version of a function.
#[derive(Clone)]
pub struct Blueprint {
    pub org: String,
    pub layers: Vec<Pinned>,
    pub limits: Limits,
    /// Another build of the runtime and the guest than the host's own.
    pub toolkit: Option<Pinned>,
    pub program: Program,
    pub protocol: Protocol,
    /// For the program to listen, and for each call that Hearth makes itself.
    pub timeout: Duration,
    pub warmup: Vec<String>,
    pub after_restore: Option<String>,
    pub logs: Arc<dyn LogSink>,
    /// Without it, nothing goes out.
    pub egress: Option<Arc<dyn Egress>>,
    /// Begins as false, and is set once the program has served two requests on one connection.
    pub keeps_alive: Arc<AtomicBool>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Protocol {
    /// The program keeps running, and serves on this port.
    Http { port: u16 },
    /// The program is run for each request.
    Stdio,
    /// The program keeps running, and asks Lambda's Runtime API for events. It is told the function's name and timeout.
    Lambda { name: String, timeout: Duration },
    /// There is no program.
    None,
}

/// One life of one sandbox.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Name {
    pub id: String,
    pub epoch: u64,
}

impl Name {
    /// All ids have one length, because runsc matches them by prefix.
    pub fn fresh() -> Self {
        Self { id: format!("sb-{:016x}", rand::random::<u64>()), epoch: 1 }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Restore,
    Boot,
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum StartError {
    /// Not the function's fault.
    #[error("{0}")]
    Host(String),
    /// `output` is the end of what the program printed.
    #[error("{cause}")]
    Function { cause: String, output: String },
}

impl Host {
    /// Boots a sandbox and starts the program in it.
    pub async fn boot(self: &Arc<Self>, blueprint: &Blueprint, name: Name) -> Result<Sandbox, StartError> {
        let sandbox = Sandbox::spawn(self, blueprint, name, Birth::Boot);
        let outcome = prepare(&sandbox, start_program(&sandbox, blueprint)).await;
        outcome.map(|()| sandbox)
    }

    /// Restores a kept sandbox as it was, whatever its program was doing. `is_copy` is for one that was another sandbox.
    pub async fn wake(
        self: &Arc<Self>,
        blueprint: &Blueprint,
        image: Pinned,
        guest_version: u16,
        name: Name,
        is_copy: bool,
    ) -> Result<Sandbox, StartError> {
        let sandbox = Sandbox::spawn(self, blueprint, name, Birth::Restore { image, guest_version });
        let refresh = async {
            sandbox.revive_program();
            match blueprint.after_restore.as_ref().filter(|_| is_copy) {
                Some(path) => call(&sandbox, blueprint, "after_restore", Method::POST, path).await,
                None => Ok(()),
            }
        };
        let outcome = prepare(&sandbox, refresh).await;
        outcome.map(|()| sandbox)
    }

    /// Boots a sandbox on what `Sandbox::save_files` wrote, apart from the folder `except`, and starts the program. If
    /// those files keep the program from serving, there is still a sandbox in which to mend them, unless `must_serve`.
    pub async fn boot_on_files(
        self: &Arc<Self>,
        blueprint: &Blueprint,
        name: Name,
        files: &Path,
        except: Option<&str>,
        must_serve: bool,
    ) -> Result<Sandbox, StartError> {
        let sandbox = Sandbox::spawn(self, blueprint, name, Birth::Boot);
        let steps = async {
            let files = tokio::fs::File::open(files).await.map_err(|error| error.to_string())?;
            let imported = timeout(sandbox.timeout_for_files(), sandbox.import(files, except)).await;
            imported.map_err(|_| "the saved files took too long to put back")?.map_err(|error| match error {
                WorkError::Refused(Refusal::DiskFull) => {
                    format!("the saved files do not fit in {}; raise `disk`", format_size(blueprint.limits.disk_bytes))
                }
                WorkError::Refused(Refusal::Invalid(cause) | Refusal::NotFound(cause)) => cause,
                WorkError::Broken(error) | WorkError::Input(error) => {
                    format!("the saved files could not be put back: {error}")
                }
            })?;
            if must_serve {
                start_program(&sandbox, blueprint).await
            } else {
                launch_program(&sandbox, blueprint).await
            }
        };
        let outcome = prepare(&sandbox, steps).await;
        outcome.map(|()| sandbox)
    }

    /// Takes up a kept sandbox that an earlier server left. The epoch must be higher than any that it has had.
    pub async fn adopt(
        self: &Arc<Self>,
        blueprint: &Blueprint,
        instance: Box<dyn Instance>,
        epoch: u64,
    ) -> Result<Sandbox, StartError> {
        let name = Name { id: instance.identity().id.clone(), epoch };
        let sandbox = Sandbox::spawn(self, blueprint, name, Birth::Adopt(instance));
        let outcome = prepare(&sandbox, async { Ok(()) }).await;
        outcome.map(|()| sandbox)
    }
}

/// Runs `steps` once the sandbox is up. After a failure the sandbox is gone, and the error says whose fault it was.
pub(crate) async fn prepare<T>(
    sandbox: &Sandbox,
    steps: impl Future<Output = Result<T, String>>,
) -> Result<T, StartError> {
    let mut watch = sandbox.watch();
    let mut reported = None;
    let steps = async {
        sandbox.watch().started().await;
        let outcome = steps.await;
        if let Err(cause) = &outcome {
            reported = Some(cause.clone()).filter(|cause| cause.starts_with(RUNTIME_REPORTS));
            // If the sandbox is dying, that is the better explanation, and it arrives in a moment.
            tokio::time::sleep(crate::sandbox::DYING).await;
        }
        outcome
    };
    let finished = tokio::select! {
        biased;
        outcome = steps => Ok(outcome),
        end = watch.ended() => Err(end),
    };
    let outcome = match (watch.end(), finished) {
        (Some(end), _) | (None, Err(end)) => Err(end),
        (None, Ok(Err(cause))) => Ok(cause),
        (None, Ok(Ok(value))) => return Ok(value),
    };
    sandbox.retire();
    watch.gone().await;
    let cause = match outcome {
        Ok(cause) => cause,
        Err(end @ (End::Exited(..) | End::OutOfMemory { .. } | End::TooManyProcesses | End::OutOfDiskShare)) => {
            reported.unwrap_or(format!("{end}"))
        }
        Err(end @ (End::NotStarted(_) | End::Lost(_) | End::Retired)) => return Err(StartError::Host(end.to_string())),
    };
    Err(StartError::Function { cause, output: sandbox.last_output() })
}

async fn launch_program(sandbox: &Sandbox, blueprint: &Blueprint) -> Result<(), String> {
    let request = match blueprint.protocol {
        Protocol::Http { .. } => Request::Start(blueprint.program.clone()),
        Protocol::Lambda { .. } => Request::StartRuntime(blueprint.program.clone()),
        Protocol::Stdio | Protocol::None => Request::Prepare(blueprint.program.clone()),
    };
    let started = timeout(blueprint.timeout, sandbox.ask::<()>(&request)).await;
    started.map_err(|_| "the guest did not start the program in time")?.map_err(|error| error.to_string())
}

pub(crate) async fn start_program(sandbox: &Sandbox, blueprint: &Blueprint) -> Result<(), String> {
    launch_program(sandbox, blueprint).await?;
    sandbox.supervise();
    await_runtime(sandbox, blueprint, false).await?;
    await_port(sandbox, blueprint).await
}

pub(crate) async fn await_runtime(sandbox: &Sandbox, blueprint: &Blueprint, is_copy: bool) -> Result<(), String> {
    let Protocol::Lambda { .. } = blueprint.protocol else { return Ok(()) };
    match timeout(blueprint.timeout, sandbox.ask::<()>(&Request::AwaitRuntime { is_copy })).await {
        Ok(outcome) => outcome.map_err(|error| error.to_string()),
        Err(_) => Err(format!(
            "the program did not ask $AWS_LAMBDA_RUNTIME_API for an event within {}; run a Lambda runtime, or raise `timeout`{}",
            humantime::format_duration(blueprint.timeout),
            sandbox.hint().await
        )),
    }
}

pub(crate) async fn await_port(sandbox: &Sandbox, blueprint: &Blueprint) -> Result<(), String> {
    let Blueprint { protocol: Protocol::Http { port }, timeout, .. } = *blueprint else { return Ok(()) };
    match tokio::time::timeout(timeout, sandbox.ask::<()>(&Request::AwaitAccepting(port))).await {
        Ok(outcome) => outcome.map_err(|error| error.to_string()),
        Err(_) => Err(format!(
            "the program did not take connections on $PORT ({port}) within {}; mend any error in its output, serve HTTP on that port, or raise `timeout`{}",
            humantime::format_duration(timeout),
            sandbox.hint().await
        )),
    }
}

/// A call that `setting` asks for. It fails on any status from 400 up.
pub(crate) async fn call(
    sandbox: &Sandbox,
    blueprint: &Blueprint,
    setting: &str,
    method: Method,
    path: &str,
) -> Result<(), String> {
    let exchange = async {
        let mut request = hyper::Request::builder().method(&method).uri(path);
        request = request.header("host", "localhost").header("connection", "close").header("hearth-trigger", setting);
        if method == Method::POST {
            request = request.header("content-length", "0");
        }
        let request = request.body(Body::default()).map_err(|error| error.to_string())?;
        let (response, _connection) = sandbox.send(request, None).await.map_err(|error| error.to_string())?;
        let (head, mut body) = response.into_parts();
        while let Some(piece) = body.frame().await {
            piece.map_err(|error| error.to_string())?;
        }
        if head.status.as_u16() < 400 { Ok(()) } else { Err(format!("the function answered {}", head.status)) }
    };
    let late = || format!("no answer within {}", humantime::format_duration(blueprint.timeout));
    let outcome = timeout(blueprint.timeout, exchange).await.unwrap_or_else(|_| Err(late()));
    outcome.map_err(|cause| format!("{method} {path}, from `{setting}`, failed: {cause}"))
}
