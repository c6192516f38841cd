//! The options of one run, as the user gives them: in flags, or in a `[[run]]` table whose keys have the same names.
//! This module merges the two sources, and `to_plan` checks the result.

mod to_plan;

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use clap::ValueEnum;
use serde::Deserialize;

use crate::arrivals::Shape;
use crate::plan::Scenario;
use crate::threshold::Threshold;

const MAX_DURATION_MILLIS: u128 = 24 * 60 * 60 * 1000;
/// How long each scenario runs when all are run in turn.
const SHORT_RUN: Duration = Duration::from_secs(4);
/// Sessions need longer, to have time to pause and suspend.
const SHORT_SESSIONS_RUN: Duration = Duration::from_secs(12);

/// A duration from 1 ms to a day, written like "30s".
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "serde_json::Value")]
pub struct DurationArg(Duration);

impl FromStr for DurationArg {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match humantime::parse_duration(text.trim()) {
            Ok(duration) if (1..=MAX_DURATION_MILLIS).contains(&duration.as_millis()) => Ok(Self(duration)),
            _ => Err(format!("{text:?} is not a duration from 1ms to 24h, such as \"30s\"")),
        }
    }
}

impl TryFrom<serde_json::Value> for DurationArg {
    type Error = String;

    /// Takes a value of any type, so that a bare number in a file gets the same advice as any other wrong duration.
    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        match value.as_str() {
            Some(text) => text.parse(),
            None => value.to_string().parse(),
        }
    }
}

impl From<DurationArg> for Duration {
    fn from(argument: DurationArg) -> Self {
        argument.0
    }
}

// The fields' doc comments are the command's help. A doc comment on the type could replace the command's summary.
#[derive(Debug, Clone, Default, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// Any HTTP URL. It is sent no key
    url: Option<String>,
    /// Load on a Hearth server, with a function or sandboxes that the harness makes and removes
    #[arg(long, value_enum)]
    scenario: Option<Scenario>,
    /// Call this deployed function, as NAME or NAME/PATH
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    /// The run's name in reports
    #[arg(long)]
    name: Option<String>,

    /// Open loop: requests a second, however slow the answers are
    #[arg(long, help_heading = "Load", value_name = "N")]
    rate: Option<f64>,
    /// How --rate is spread [default: constant]
    #[arg(long, help_heading = "Load", value_enum)]
    arrivals: Option<Shape>,
    /// Open loop: this many requests at once
    #[arg(long, help_heading = "Load", value_name = "N")]
    burst: Option<u32>,
    /// Repeat the burst this often
    #[arg(long, help_heading = "Load", value_name = "DURATION")]
    every: Option<DurationArg>,
    /// Open loop: the arrival times in a CSV file
    #[arg(long, help_heading = "Load", value_name = "FILE")]
    replay: Option<PathBuf>,
    /// Replay this many times as fast
    #[arg(long, help_heading = "Load", value_name = "FACTOR")]
    speed: Option<f64>,
    /// Closed loop: callers who each wait for their answer
    #[arg(short, long, help_heading = "Load", value_name = "N")]
    connections: Option<u32>,
    /// Their mean pause between calls
    #[arg(long, help_heading = "Load", value_name = "DURATION")]
    think: Option<DurationArg>,
    /// [default: 10s, or all of a replay]
    #[arg(long, help_heading = "Load")]
    duration: Option<DurationArg>,
    /// For each request, from when it was due [default: 30s]
    #[arg(long, help_heading = "Load", value_name = "DURATION")]
    timeout: Option<DurationArg>,
    /// Open loop: further requests wait, and that counts as latency [default: 4096]
    #[arg(long, help_heading = "Load", value_name = "N")]
    max_in_flight: Option<u32>,

    /// [default: GET, or POST with --data]
    #[arg(short = 'X', long, help_heading = "Request")]
    method: Option<String>,
    /// As 'Name: value'; may be repeated
    #[arg(short = 'H', long = "header", help_heading = "Request", value_name = "HEADER")]
    headers: Vec<String>,
    /// The body: text, @FILE, or @- for stdin
    #[arg(short, long, help_heading = "Request", allow_hyphen_values = true)]
    data: Option<String>,
    /// Text that each answer must hold in its first 64 KiB
    #[arg(long, help_heading = "Request", value_name = "TEXT")]
    expect: Option<String>,
    /// More lines for the hearth.toml of a scenario's function, such as 'pool.warm = 8'; may be repeated
    #[arg(long = "set", help_heading = "Request", value_name = "LINE")]
    settings: Vec<String>,

    /// Exit with 1 unless this holds: 'p99<50ms', 'wake.p50<1s', 'errors<1%' or 'rate>100'; may be repeated
    #[arg(long = "threshold", help_heading = "Results", value_name = "RULE")]
    thresholds: Vec<Threshold>,
}

impl Options {
    /// Returns the options for the `warm` scenario, with nothing else set.
    pub fn warm() -> Self {
        Self { scenario: Some(Scenario::Warm), ..Self::default() }
    }

    /// Returns the options for a short run of each scenario. With `--set`, only scenarios that deploy a function are
    /// included.
    pub fn all_scenarios(&self) -> Vec<Self> {
        let mut runs = Vec::new();
        for &scenario in Scenario::value_variants() {
            if self.settings.is_empty() || scenario.deploys_function() {
                let duration = if scenario == Scenario::Sessions { SHORT_SESSIONS_RUN } else { SHORT_RUN };
                runs.push(Self { scenario: Some(scenario), duration: Some(DurationArg(duration)), ..Self::default() });
            }
        }
        runs
    }

    pub fn has_target(&self) -> bool {
        self.url.is_some() || self.scenario.is_some() || self.function.is_some()
    }

    pub fn has_load(&self) -> bool {
        self.load_count() > 0
    }

    /// Returns how many kinds of load are given. A valid run has at most one.
    fn load_count(&self) -> usize {
        let given = [self.rate.is_some(), self.burst.is_some(), self.replay.is_some(), self.connections.is_some()];
        given.into_iter().filter(|&is_given| is_given).count()
    }

    /// Resolves the paths in these options against `folder`, which is that of the file that they were read from.
    pub fn relative_to(mut self, folder: &Path) -> Self {
        self.replay = self.replay.map(|path| folder.join(path));
        if let Some(path) = self.data.as_ref().and_then(|data| data.strip_prefix('@')) {
            self.data = Some(format!("@{}", folder.join(path).display()));
        }
        self
    }

    /// Returns `base` overridden by these options. Lists are joined. If these options have a load, it replaces the
    /// load of `base` together with the options that modify that load.
    pub fn overriding(&self, base: Self) -> Self {
        let base = if self.has_load() { base.without_load() } else { base };
        let own = self.clone();
        Self {
            url: own.url.or(base.url),
            scenario: own.scenario.or(base.scenario),
            function: own.function.or(base.function),
            name: own.name.or(base.name),
            rate: own.rate.or(base.rate),
            arrivals: own.arrivals.or(base.arrivals),
            burst: own.burst.or(base.burst),
            every: own.every.or(base.every),
            replay: own.replay.or(base.replay),
            speed: own.speed.or(base.speed),
            connections: own.connections.or(base.connections),
            think: own.think.or(base.think),
            duration: own.duration.or(base.duration),
            timeout: own.timeout.or(base.timeout),
            max_in_flight: own.max_in_flight.or(base.max_in_flight),
            method: own.method.or(base.method),
            data: own.data.or(base.data),
            expect: own.expect.or(base.expect),
            headers: [base.headers, own.headers].concat(),
            settings: [base.settings, own.settings].concat(),
            thresholds: [base.thresholds, own.thresholds].concat(),
        }
    }

    fn without_load(self) -> Self {
        Self {
            rate: None,
            arrivals: None,
            burst: None,
            every: None,
            replay: None,
            speed: None,
            connections: None,
            think: None,
            ..self
        }
    }
}
