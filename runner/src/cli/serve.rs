//! `hearth serve` and `hearth up`.

use std::net::{Ipv4Addr, SocketAddr};

use hearth_engine::data_dir::DataDir;
use hearth_engine::setup::progress;
use hearth_model::config::{ServerFlags, ServerSettings};
use reqwest::Method;

use super::client::Client;
use super::deploy::{Checked, Folder};
use super::output::{harmless, print};
use crate::server::{Server, StopSignals};

/// Of the first response, in `up`.
const MAX_SHOWN: usize = 500;
const LOOK_EVERY: std::time::Duration = std::time::Duration::from_millis(250);

/// With a folder, and whether to watch it, this is `up`.
pub async fn serve(data: DataDir, flags: ServerFlags, up: Option<(Folder, bool)>) -> anyhow::Result<()> {
    let settings = ServerSettings::load(flags)?;
    let checked = up.as_ref().filter(|(_, watches)| !watches).map(|(folder, _)| folder.clone().check()).transpose()?;
    let mut signals = StopSignals::listen()?;
    let server = tokio::select! {
        server = Server::start(data, settings) => server?,
        () = signals.next() => return Ok(()),
    };
    let failure = async {
        match (&up, &checked) {
            (Some((folder, true)), _) => watch(&server, folder).await,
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

/// A deploy that fails is told, and the last good version goes on serving.
async fn watch(server: &Server, folder: &Folder) -> ! {
    let look = async || {
        let folder = folder.clone();
        hearth_engine::blocking(move || folder.state()).await
    };
    let mut state = look().await;
    loop {
        if let Err(error) = async { deploy_and_call(server, &folder.clone().check()?).await }.await {
            progress(&harmless(&format!("hearth: {error:#}")));
        }
        progress("watching for changes");
        // Until it has changed and then stood still, as a save or a checkout takes several steps.
        let deployed = state.clone();
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            if std::mem::replace(&mut state, look().await) == state && state != deployed {
                break;
            }
        }
    }
}

async fn deploy_and_call(server: &Server, folder: &Checked) -> anyhow::Result<()> {
    let client = Client::local(&server.data, None)?;
    let deployed = folder.deploy(&client).await?;
    let target = format!("/fn/{}/", folder.name);
    let began = std::time::Instant::now();
    let mut response = client.send(client.request(Method::GET, &target)).await?;
    let start = response.headers().get("hearth-start").and_then(|start| start.to_str().ok()).unwrap_or_default();
    progress(&format!(
        "GET {target} answered {} in {:.1?} (Hearth-Start: {start})",
        response.status(),
        began.elapsed()
    ));
    // The response may be a stream without an end.
    let mut shown = Vec::new();
    let read = async {
        while shown.len() <= MAX_SHOWN
            && let Ok(Some(piece)) = response.chunk().await
        {
            shown.extend_from_slice(&piece);
        }
    };
    let _ = tokio::time::timeout(std::time::Duration::from_secs(1), read).await;
    drop(response);
    progress(harmless(&String::from_utf8_lossy(&shown[..shown.len().min(MAX_SHOWN)])).trim_end());

    let key_file = shlex::try_quote(&server.data.api_key().to_string_lossy())?.into_owned();
    let key = if deployed["settings"]["public"] == true {
        String::new()
    } else {
        format!("-H \"Authorization: Bearer $(cat {key_file})\" ")
    };
    let address = match server.listeners.front {
        any if any.ip().is_unspecified() => SocketAddr::from((Ipv4Addr::LOCALHOST, any.port())),
        address => address,
    };
    super::deploy::triggers(&deployed, &format!("{}://{address}", server.listeners.scheme)).lines().for_each(progress);
    progress(&format!("The dashboard is at http://{}/, and takes the key in {key_file}", server.listeners.admin));
    progress("\nServing until Ctrl-C. Call it with:\n");
    let _ = print(format!("curl {key}{}://{address}{target}\n", server.listeners.scheme));
    Ok(())
}
