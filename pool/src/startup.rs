//! This module has the steps that take a sandbox from a running guest to a program that answers requests. `launch` and
//! `base_snapshot` combine them, and [`run_startup`] decides whose fault a failure was.

use hearth_link::ResetKind;
use hearth_link::message::Request;
use http_body_util::BodyExt;
use hyper::{Method, StatusCode};
use tokio::time::timeout;

use crate::sandbox::{Body, EXIT_NOTICE_DELAY, EndReason, Sandbox, Target};
use crate::spec::{LaunchSpec, Protocol};

/// Why a sandbox could not be started.
#[derive(Debug, Clone, thiserror::Error)]
pub enum StartError {
    /// The host failed, and the function is not at fault.
    #[error("{0}")]
    Host(String),
    /// The function failed. `output` is the end of what its program printed.
    #[error("{cause}")]
    Function { cause: String, output: String },
}

/// What interrupted a start.
enum StartFailure {
    /// A step returned this error, and the sandbox was still alive.
    Step(String),
    SandboxEnded(EndReason),
}

/// Waits until the sandbox's guest is up, and then runs `steps`. After a failure, the sandbox has been destroyed.
pub(crate) async fn run_startup<T>(
    sandbox: &Sandbox,
    steps: impl Future<Output = Result<T, String>>,
) -> Result<T, StartError> {
    let mut phases = sandbox.watch_phases();
    // A Lambda runtime reports why it failed and then exits. Its report says more than its exit code does.
    let mut runtime_report = None;
    let steps = async {
        sandbox.watch_phases().started().await;
        let outcome = steps.await;
        if let Err(cause) = &outcome {
            if ResetKind::of(cause) == ResetKind::RuntimeFailed {
                runtime_report = Some(cause.clone());
            }
            // If the sandbox is dying, that is the better explanation, and it arrives in a moment.
            tokio::time::sleep(EXIT_NOTICE_DELAY).await;
        }
        outcome
    };

    let mut outcome = tokio::select! {
        biased;
        outcome = steps => outcome.map_err(StartFailure::Step),
        reason = phases.ended() => Err(StartFailure::SandboxEnded(reason)),
    };
    // The sandbox may have ended just as the steps finished.
    if let Some(reason) = phases.end_reason() {
        outcome = Err(StartFailure::SandboxEnded(reason));
    }
    let failure = match outcome {
        Ok(value) => return Ok(value),
        Err(failure) => failure,
    };

    sandbox.retire();
    phases.gone().await;
    let cause = match failure {
        StartFailure::Step(cause) => cause,
        StartFailure::SandboxEnded(reason) if reason.is_caused_by_program() => {
            runtime_report.unwrap_or_else(|| reason.to_string())
        }
        StartFailure::SandboxEnded(reason) => return Err(StartError::Host(reason.to_string())),
    };
    Err(StartError::Function { cause, output: sandbox.last_output() })
}

pub(crate) async fn enable_sudo(sandbox: &Sandbox, spec: &LaunchSpec) -> Result<(), String> {
    if spec.has_sudo { sandbox.ask_with_timeout(&Request::EnableSudo).await } else { Ok(()) }
}

/// Runs the start command, if there is one, and waits until the sandbox is ready.
pub(crate) async fn run_start_command(sandbox: &Sandbox, spec: &LaunchSpec) -> Result<(), String> {
    match &spec.start_command {
        Some(start_command) => start_command.run(sandbox).await,
        None => Ok(()),
    }
}

/// Tells the guest to start the program, and does not wait for the program to be ready. If the program is run for each
/// request, the guest only prepares to run it.
pub(crate) async fn launch_program(sandbox: &Sandbox, spec: &LaunchSpec) -> Result<(), String> {
    enable_sudo(sandbox, spec).await?;
    let program = spec.program.clone();
    let request = match spec.protocol {
        Protocol::Http { .. } => Request::Start(program),
        Protocol::Lambda { .. } => Request::StartRuntime(program),
        Protocol::Stdio | Protocol::None => Request::Prepare(program),
    };
    match timeout(spec.timeout, sandbox.ask::<()>(&request)).await {
        Ok(outcome) => outcome.map_err(|error| error.to_string()),
        Err(_) => Err("the guest did not start the program in time".into()),
    }
}

/// Starts the program, and waits until it is ready for requests. If the program is meant to keep running, the sandbox
/// is also made to end with it.
pub(crate) async fn start_program(sandbox: &Sandbox, spec: &LaunchSpec) -> Result<(), String> {
    launch_program(sandbox, spec).await?;
    sandbox.end_with_program();
    let is_copy = false;
    await_lambda_runtime(sandbox, spec, is_copy).await?;
    run_start_command(sandbox, spec).await?;
    await_port(sandbox, spec).await
}

/// Waits until a Lambda runtime asks for an event. With `is_copy`, the runtime's restore hooks run first. For any other
/// protocol, this returns at once.
pub(crate) async fn await_lambda_runtime(sandbox: &Sandbox, spec: &LaunchSpec, is_copy: bool) -> Result<(), String> {
    let Protocol::Lambda { .. } = spec.protocol else { return Ok(()) };
    match timeout(spec.timeout, sandbox.ask::<()>(&Request::AwaitRuntime { is_copy })).await {
        Ok(outcome) => outcome.map_err(|error| error.to_string()),
        Err(_) => Err(format!(
            "the program did not ask $AWS_LAMBDA_RUNTIME_API for an event within {}; run a Lambda runtime, or raise `timeout`{}",
            humantime::format_duration(spec.timeout),
            sandbox.hint().await
        )),
    }
}

/// Waits until an HTTP program accepts a connection on its port. For any other protocol, this returns at once.
pub(crate) async fn await_port(sandbox: &Sandbox, spec: &LaunchSpec) -> Result<(), String> {
    let Protocol::Http { port } = spec.protocol else { return Ok(()) };
    match timeout(spec.timeout, sandbox.ask::<()>(&Request::AwaitAccepting(port))).await {
        Ok(outcome) => outcome.map_err(|error| error.to_string()),
        Err(_) => Err(format!(
            "the program did not take connections on $PORT ({port}) within {}; fix any error in its output, serve HTTP on that port, or raise `timeout`{}",
            humantime::format_duration(spec.timeout),
            sandbox.hint().await
        )),
    }
}

/// Sends the requests that the `warmup` setting lists, one after another.
pub(crate) async fn warm_up(sandbox: &Sandbox, spec: &LaunchSpec) -> Result<(), String> {
    for path in &spec.warmup {
        call_for_setting(sandbox, spec, "warmup", Method::GET, path).await?;
    }
    Ok(())
}

/// Sends the request that the `after_restore` setting names, if there is one.
pub(crate) async fn call_after_restore(sandbox: &Sandbox, spec: &LaunchSpec) -> Result<(), String> {
    match &spec.after_restore {
        Some(path) => call_for_setting(sandbox, spec, "after_restore", Method::POST, path).await,
        None => Ok(()),
    }
}

/// Sends the program a request on behalf of the setting named `setting`. Any status from 400 up is a failure.
async fn call_for_setting(
    sandbox: &Sandbox,
    spec: &LaunchSpec,
    setting: &str,
    method: Method,
    path: &str,
) -> Result<(), String> {
    let cause = match timeout(spec.timeout, fetch_status(sandbox, setting, &method, path)).await {
        Ok(Ok(status)) if status < StatusCode::BAD_REQUEST => return Ok(()),
        Ok(Ok(status)) => format!("the function answered {status}"),
        Ok(Err(cause)) => cause,
        Err(_) => format!("no answer within {}", humantime::format_duration(spec.timeout)),
    };
    Err(format!("{method} {path}, from `{setting}`, failed: {cause}"))
}

/// Sends a request with no body, reads the response to its end, and returns the response's status.
async fn fetch_status(sandbox: &Sandbox, trigger: &str, method: &Method, path: &str) -> Result<StatusCode, String> {
    let mut request = hyper::Request::builder()
        .method(method)
        .uri(path)
        .header("host", "localhost")
        .header("connection", "close")
        .header("hearth-trigger", trigger);
    if method == Method::POST {
        request = request.header("content-length", "0");
    }
    let request = request.body(Body::default()).map_err(|error| error.to_string())?;

    let (response, _connection) = sandbox.send(request, Target::Program).await.map_err(|error| error.to_string())?;
    let (head, mut body) = response.into_parts();
    while let Some(frame) = body.frame().await {
        frame.map_err(|error| error.to_string())?;
    }
    Ok(head.status)
}
