//! Creates the function, secret or sandbox that a run needs, and removes everything that the run has created.

use std::time::Duration;

use anyhow::{anyhow, ensure};
use reqwest::Method;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::{Workload, string_of};
use crate::failure::Failure;
use crate::plan::{Scenario, Target};
use crate::server::send;

/// How long to wait for a new function's pool to fill. The run then starts anyway.
const POOL_FILL_TIMEOUT: Duration = Duration::from_secs(60);
const POOL_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long the clean-up waits for sandboxes that are still being created.
const CREATION_TIMEOUT: Duration = Duration::from_secs(120);

impl Workload {
    /// Makes the target ready for its first request.
    pub async fn prepare(&self) -> anyhow::Result<()> {
        let prepared = match &self.target {
            Target::Url { .. } => Ok(()),
            // This only checks that the function exists.
            Target::Function { name, .. } => self.server.get(&format!("/functions/{name}")).await.map(drop),
            Target::Scenario { scenario, settings } if scenario.deploys_function() => {
                self.deploy(*scenario, settings).await
            }
            Target::Scenario { .. } => self.create_first_sandbox().await,
        };
        prepared.map_err(|failure| anyhow!("cannot prepare the run: {}", failure.detail))
    }

    /// Creates the parent for forks. The `create` scenario needs this too, because a template's first sandbox takes
    /// the base snapshot and starts the pool, which should not be measured.
    async fn create_first_sandbox(&self) -> Result<(), Failure> {
        let sandbox = self.create_sandbox().await?;
        let parent = self.fork_parent.get_or_init(|| sandbox.id);
        let run_id = &self.run_id;
        self.exec(parent, &format!("echo {run_id} > /tmp/mark; echo {run_id}"), run_id).await
    }

    /// Deploys the scenarios' function, and waits up to `POOL_FILL_TIMEOUT` for its pool to fill. For `webhooks`, this
    /// first stores the secret.
    async fn deploy(&self, scenario: Scenario, user_settings: &str) -> Result<(), Failure> {
        let name = &self.run_id;
        if scenario == Scenario::Webhooks {
            self.server.api(Method::PUT, &format!("/secrets/{name}"), json!({"value": self.webhook_secret})).await?;
        }

        let settings = merge_settings(&self.scenario_settings(scenario), user_settings);
        // `prepare` shows only a failure's detail, so this failure needs no code.
        let no_code = "";
        let archive = function_archive(&settings).map_err(|error| Failure::new(no_code, error))?;
        let deployed = send(self.server.request(Method::PUT, &format!("/v1/functions/{name}")).body(archive)).await?;

        let wanted_warm = deployed.json()["settings"]["pool"]["warm"].as_u64();
        let start = Instant::now();
        // `None` is less than any number, so a failed sample is retried, and an unknown target is not waited for.
        while self.pool_depth().await.map(|depth| depth.warm) < wanted_warm && start.elapsed() < POOL_FILL_TIMEOUT {
            sleep(POOL_POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Returns the lines of hearth.toml that a scenario needs.
    fn scenario_settings(&self, scenario: Scenario) -> Vec<String> {
        let mut lines = match scenario {
            Scenario::Warm => vec!["concurrency = 16".into()],
            Scenario::Unused => vec!["isolation = 'request'".into()],
            Scenario::Sessions => vec!["session.pause_after = '1s'".into(), "session.suspend_after = '3s'".into()],
            Scenario::Webhooks => vec![
                "concurrency = 16".into(),
                format!("webhook = [{{ scheme = 'github', secret = '{}' }}]", self.run_id),
            ],
            Scenario::Burst | Scenario::Create | Scenario::Forks => Vec::new(),
        };
        lines.push("warmup = ['/']".into());
        lines
    }

    /// Removes everything that the run has created on the server.
    pub async fn clean_up(&self) -> anyhow::Result<()> {
        self.creations.close();
        let creations_have_ended = timeout(CREATION_TIMEOUT, self.creations.wait()).await.is_ok();

        let deleted = match self.target {
            Target::Url { .. } | Target::Function { .. } => Ok(()),
            Target::Scenario { scenario, .. } if scenario.deploys_function() => self.delete_function().await,
            Target::Scenario { .. } => self.delete_sandboxes().await,
        };
        deleted.map_err(|failure| anyhow!("{}", failure.detail))?;
        ensure!(creations_have_ended, "some sandboxes were still being made");
        Ok(())
    }

    async fn delete_function(&self) -> Result<(), Failure> {
        self.delete(&format!("/functions/{}?force=true", self.run_id)).await?;
        self.delete(&format!("/secrets/{}", self.run_id)).await
    }

    /// Deletes every sandbox that has the run's label.
    async fn delete_sandboxes(&self) -> Result<(), Failure> {
        loop {
            let page = self.server.get(&format!("/sandboxes?label={}%3D1&limit=20", self.run_id)).await?;
            let sandboxes = match page["items"].as_array() {
                Some(sandboxes) if !sandboxes.is_empty() => sandboxes,
                _ => return Ok(()),
            };
            for sandbox in sandboxes {
                self.delete(&format!("/sandboxes/{}", string_of(&sandbox["id"]))).await?;
            }
        }
    }
}

/// Returns a hearth.toml with the user's settings, and those of the scenario's lines whose keys the user has not set.
fn merge_settings(scenario_lines: &[String], user_settings: &str) -> String {
    let mut lines: Vec<&str> = Vec::new();
    for line in scenario_lines {
        let is_overridden = user_settings.lines().any(|user_line| key_of(user_line) == key_of(line));
        if !is_overridden {
            lines.push(line);
        }
    }
    lines.push(user_settings);
    lines.join("\n")
}

fn key_of(line: &str) -> &str {
    line.split('=').next().unwrap_or_default().trim()
}

/// Returns a tar archive of the scenarios' function, with `settings` as its hearth.toml.
fn function_archive(settings: &str) -> std::io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in [("main.py", include_str!("../function.py")), ("hearth.toml", settings)] {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, content.as_bytes())?;
    }
    archive.into_inner()
}
