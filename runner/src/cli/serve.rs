//! `hearth serve` runs a server until it is told to stop. `hearth up` does the same, and also deploys a folder to it.

use std::time::{Duration, Instant};

use hearth_engine::data_dir::DataDir;
use hearth_engine::setup::progress;
use hearth_model::config::{ServerFlags, ServerSettings};
use reqwest::Method;
use serde_json::Value;

use super::client::Client;
use super::deploy::{CheckedFolder, Folder, describe_triggers};
use super::output::{escape_controls, print};
use crate::server::{Server, StopSignals};

/// How much of the function's first response `hearth up` prints.
const MAX_SHOWN_BYTES: usize = 500;
/// How long `hearth up` reads that response, which may be a stream without an end.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
const WATCH_INTERVAL: Duration = Duration::from_millis(250);

/// What `hearth up` deploys.
pub struct Up {
    pub folder: Folder,
    pub watch: bool,
}

/// Runs a server until a stop signal arrives, or until the deploy of `hearth up` without `--watch` fails.
pub async fn run(data: DataDir, flags: ServerFlags, up: Option<Up>) -> anyhow::Result<()> {
    let settings = ServerSettings::load(flags)?;
    // Without `--watch`, a mistake in the folder is fatal, so it is best found before the server starts.
    let checked = match &up {
        Some(Up { folder, watch: false }) => Some(folder.clone().check()?),
        _ => None,
    };

    let mut signals = StopSignals::listen()?;
    let server = tokio::select! {
        server = Server::start(data, settings) => server?,
        () = signals.next() => return Ok(()),
    };

    let failure = async {
        match (&up, &checked) {
            (Some(Up { folder, watch: true }), _) => watch(&server, folder).await,
            (_, Some(folder)) if let Err(error) = deploy_and_call(&server, folder).await => error,
            _ => std::future::pending().await,
        }
    };
    let outcome = tokio::select! {
        error = failure => Err(error),
        () = signals.next() => Ok(()),
    };
    server.stop(&mut signals).await;
    outcome
}

/// Deploys the folder, and again after each change. A failed deploy is reported, and the last good version keeps
/// serving.
async fn watch(server: &Server, folder: &Folder) -> ! {
    let read_stamps = async || {
        let folder = folder.clone();
        hearth_engine::blocking(move || folder.file_stamps()).await
    };
    let mut stamps = read_stamps().await;
    loop {
        if let Err(error) = async { deploy_and_call(server, &folder.clone().check()?).await }.await {
            progress(&escape_controls(&format!("hearth: {error:#}")));
        }
        progress("watching for changes");

        // Wait until the files have changed and then stayed the same, as a save or a checkout takes several steps.
        let deployed = stamps.clone();
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            let previous = stamps;
            stamps = read_stamps().await;
            if stamps == previous && stamps != deployed {
                break;
            }
        }
    }
}

async fn deploy_and_call(server: &Server, folder: &CheckedFolder) -> anyhow::Result<()> {
    let client = Client::local(&server.data, None)?;
    let deployed = folder.deploy(&client).await?;
    let target = format!("/fn/{}/", folder.name);
    call_once(&client, &target).await?;
    print_usage(server, &deployed, &target)
}

/// Calls the function, and prints the status and the start of the body.
async fn call_once(client: &Client, target: &str) -> anyhow::Result<()> {
    let began = Instant::now();
    let mut response = client.send(client.request(Method::GET, target)).await?;
    let start = response.headers().get("hearth-start").and_then(|start| start.to_str().ok()).unwrap_or_default();
    progress(&format!(
        "GET {target} answered {} in {:.1?} (Hearth-Start: {start})",
        response.status(),
        began.elapsed()
    ));

    let mut shown = Vec::new();
    let read = async {
        while shown.len() <= MAX_SHOWN_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            shown.extend_from_slice(&chunk);
        }
    };
    let _ = tokio::time::timeout(READ_TIMEOUT, read).await;
    // Dropping the response ends a stream that is still open, which frees its sandbox.
    drop(response);
    progress(escape_controls(&String::from_utf8_lossy(&shown[..shown.len().min(MAX_SHOWN_BYTES)])).trim_end());
    Ok(())
}

/// Prints the addresses of the function's triggers and of the dashboard, and a `curl` command that calls the function.
fn print_usage(server: &Server, deployed: &Value, target: &str) -> anyhow::Result<()> {
    let key_file = shlex::try_quote(&server.data.api_key().to_string_lossy())?.into_owned();
    let key_flag = if deployed["settings"]["public"] == true {
        String::new()
    } else {
        format!("-H \"Authorization: Bearer $(cat {key_file})\" ")
    };
    let origin = server.listeners.front_url();

    for line in describe_triggers(deployed, origin).lines() {
        progress(line);
    }
    progress(&format!("This link signs you in to the dashboard, once: {}", server.listeners.sign_in_link()));
    progress("\nServing until Ctrl-C. Call it with:\n");
    // A closed stdout must not stop the server.
    let _ = print(format!("curl {key_flag}{origin}{target}\n"));
    Ok(())
}
