//! Checks a run's options and fills in their defaults, to make a [`Plan`]. The errors are shown to the user.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};

use super::Options;
use crate::arrivals::{Load, Shape};
use crate::plan::{Plan, RequestSpec, Scenario, Target};
use crate::replay;

const MAX_CONCURRENT_REQUESTS: u32 = 50_000;

const DEFAULT_DURATION: Duration = Duration::from_secs(10);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_MAX_IN_FLIGHT: u32 = 4096;
const DEFAULT_CALLERS: u32 = 8;
const DEFAULT_BURST: u32 = 16;
const DEFAULT_UNUSED_RATE: f64 = 2.0;
const DEFAULT_WEBHOOK_RATE: f64 = 50.0;
const DEFAULT_SESSION_THINK: Duration = Duration::from_millis(2500);

/// A function that returns the content of a text file.
type ReadText<'a> = &'a dyn Fn(&Path) -> anyhow::Result<String>;

impl Options {
    /// Checks these options and returns their plan. `read_text` is used to read the file of `--replay`.
    pub fn plan(self, read_text: ReadText) -> anyhow::Result<Plan> {
        self.check_ranges()?;
        let target = self.target()?;
        let load = self.load(read_text)?;
        self.check_modifiers_fit(&load)?;

        let duration = match (self.duration, &load) {
            (Some(duration), _) => duration.into(),
            // A request is made only if it is due before the end, so the run must outlast the last arrival.
            (None, Load::Replay(times)) => times.last().map_or(Duration::ZERO, |last| *last + Duration::from_millis(1)),
            (None, _) => DEFAULT_DURATION,
        };
        Ok(Plan {
            name: self.name.unwrap_or_else(|| target.default_name()),
            target,
            load,
            duration,
            timeout: self.timeout.map_or(DEFAULT_TIMEOUT, Duration::from),
            max_in_flight: self.max_in_flight.unwrap_or(DEFAULT_MAX_IN_FLIGHT) as usize,
            thresholds: self.thresholds,
        })
    }

    fn check_ranges(&self) -> anyhow::Result<()> {
        let counts = [("burst", self.burst), ("connections", self.connections), ("max-in-flight", self.max_in_flight)];
        for (flag, count) in counts {
            let is_in_range = count.is_none_or(|count| (1..=MAX_CONCURRENT_REQUESTS).contains(&count));
            ensure!(is_in_range, "--{flag} is from 1 to {MAX_CONCURRENT_REQUESTS}");
        }
        for (flag, number) in [("rate", self.rate), ("speed", self.speed)] {
            let is_in_range = number.is_none_or(|number| (0.001..=1e6).contains(&number));
            ensure!(is_in_range, "--{flag} is from 0.001 to 1000000");
        }
        Ok(())
    }

    fn target(&self) -> anyhow::Result<Target> {
        let deploys_function = self.scenario.is_some_and(Scenario::deploys_function);
        ensure!(self.settings.is_empty() || deploys_function, "--set is for a --scenario that deploys a function");

        match (&self.url, &self.function, self.scenario) {
            (Some(text), None, None) => match Url::parse(text) {
                Ok(url) if matches!(url.scheme(), "http" | "https") => {
                    Ok(Target::Url { url, request: self.request()? })
                }
                _ => bail!("{text:?} is not an http:// or https:// URL; see --function, --scenario and --file"),
            },
            (None, Some(function), None) => {
                let name_length = function.find(['/', '?']).unwrap_or(function.len());
                let (name, path) = function.split_at(name_length);
                Ok(Target::Function { name: name.into(), path: path.into(), request: self.request()? })
            }
            (None, None, Some(scenario)) => {
                let has_request_options =
                    self.method.is_some() || !self.headers.is_empty() || self.data.is_some() || self.expect.is_some();
                ensure!(!has_request_options, "a scenario makes its own requests; give a URL or --function for yours");
                Ok(Target::Scenario { scenario, settings: self.settings.join("\n") })
            }
            _ => bail!("a run has one of a URL, --function and --scenario"),
        }
    }

    fn request(&self) -> anyhow::Result<RequestSpec> {
        let mut headers = HeaderMap::new();
        for line in &self.headers {
            let (name, value) = parse_header(line).context("write a header as 'Name: value'")?;
            headers.append(name, value);
        }
        let method = self.method.as_deref().unwrap_or(if self.data.is_some() { "POST" } else { "GET" });
        let method = method.to_uppercase().parse().with_context(|| format!("{method:?} is not a method"))?;
        let body = self.data.as_deref().map(read_body).transpose()?;
        Ok(RequestSpec { method, headers, body, expect: self.expect.clone() })
    }

    /// Returns the load that the options give, or else the scenario's default load.
    fn load(&self, read_text: ReadText) -> anyhow::Result<Load> {
        ensure!(self.load_count() <= 1, "a run has one of --rate, --burst, --replay and --connections");
        let think = self.think.map(Duration::from);

        if self.scenario == Some(Scenario::Sessions) {
            let is_open_loop = self.rate.is_some() || self.burst.is_some() || self.replay.is_some();
            ensure!(!is_open_loop, "each session has a caller who waits for the answer; give --connections");
            let callers = self.connections.unwrap_or(DEFAULT_CALLERS);
            return Ok(Load::Closed { callers, think: think.or(Some(DEFAULT_SESSION_THINK)) });
        }

        let rate_load = |rate| Load::Rate(rate, self.arrivals.unwrap_or(Shape::Constant));
        let burst_load = |count| Load::Burst { count, every: self.every.map(Duration::from) };
        let closed_load = |callers| Load::Closed { callers, think };
        Ok(if let Some(rate) = self.rate {
            rate_load(rate)
        } else if let Some(count) = self.burst {
            burst_load(count)
        } else if let Some(path) = &self.replay {
            self.replay_load(path, read_text)?
        } else if let Some(callers) = self.connections {
            closed_load(callers)
        } else {
            match self.scenario {
                Some(Scenario::Burst) => burst_load(DEFAULT_BURST),
                Some(Scenario::Unused) => rate_load(DEFAULT_UNUSED_RATE),
                Some(Scenario::Webhooks) => rate_load(DEFAULT_WEBHOOK_RATE),
                Some(Scenario::Create | Scenario::Forks) => closed_load(1),
                _ => closed_load(DEFAULT_CALLERS),
            }
        })
    }

    fn replay_load(&self, path: &Path, read_text: ReadText) -> anyhow::Result<Load> {
        let text = read_text(path)?;
        let mut times = replay::parse_arrivals(&text, self.speed.unwrap_or(1.0))
            .with_context(|| format!("cannot replay {}", path.display()))?;
        if let Some(duration) = self.duration.map(Duration::from) {
            times.retain(|time| *time < duration);
        }
        Ok(Load::Replay(times.into()))
    }

    /// Fails for an option that modifies a different kind of load, and would therefore be ignored.
    fn check_modifiers_fit(&self, load: &Load) -> anyhow::Result<()> {
        ensure!(self.arrivals.is_none() || matches!(load, Load::Rate(..)), "--arrivals goes with --rate");
        ensure!(self.every.is_none() || matches!(load, Load::Burst { .. }), "--every goes with --burst");
        ensure!(self.speed.is_none() || matches!(load, Load::Replay(_)), "--speed goes with --replay");
        ensure!(self.think.is_none() || load.is_closed_loop(), "--think goes with --connections");
        ensure!(
            self.max_in_flight.is_none() || !load.is_closed_loop(),
            "--max-in-flight goes with --rate, --burst or --replay"
        );
        Ok(())
    }
}

fn parse_header(line: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_once(':')?;
    Some((name.trim().parse().ok()?, value.trim().parse().ok()?))
}

/// Returns the body that `--data` names: the text itself, a file's content for `@FILE`, or stdin for `@-`.
fn read_body(data: &str) -> anyhow::Result<Bytes> {
    let body = match data.strip_prefix('@') {
        Some("-") => {
            let mut body = Vec::new();
            std::io::stdin().read_to_end(&mut body).context("cannot read stdin")?;
            body
        }
        Some(path) => std::fs::read(path).with_context(|| format!("cannot read {path}"))?,
        None => data.into(),
    };
    Ok(body.into())
}
