//! What a run is to do. Flags and a file's keys have the same names.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use clap::ValueEnum;
use reqwest::header::{HeaderMap, HeaderName};
use reqwest::{Method, Url};
use serde::Deserialize;

use crate::arrivals::{self, Load, Shape};
use crate::threshold::Threshold;

const MAX_AT_ONCE: u32 = 50_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Scenario {
    /// Calls to sandboxes that are already serving
    Warm,
    /// An unused sandbox for each call
    Unused,
    /// Many calls at once to an idle function
    Burst,
    /// Users who think between calls, while their sessions pause and suspend
    Sessions,
    /// A new sandbox, to the end of its first command
    Create,
    /// A fork, to the end of the child's first command
    Forks,
    /// Signed deliveries, to the end of their invocations
    Webhooks,
}

/// From 1 ms to a day.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "serde_json::Value")]
pub struct Span(Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let span =
            humantime::parse_duration(text.trim()).ok().filter(|span| (1..=86_400_000).contains(&span.as_millis()));
        span.map(Self).ok_or_else(|| format!("{text:?} is not a duration from 1ms to 24h, such as \"30s\""))
    }
}

impl TryFrom<serde_json::Value> for Span {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
    }
}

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
    every: Option<Span>,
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
    think: Option<Span>,
    /// [default: 10s, or all of a replay]
    #[arg(long, help_heading = "Load")]
    duration: Option<Span>,
    /// For each request, from when it was due [default: 30s]
    #[arg(long, help_heading = "Load", value_name = "DURATION")]
    timeout: Option<Span>,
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

#[derive(Clone)]
pub struct Request {
    pub method: Method,
    pub headers: HeaderMap,
    pub body: Option<Bytes>,
    pub expect: Option<String>,
}

#[derive(Clone)]
pub enum Target {
    Url(Url, Request),
    /// Its name, and the path.
    Function(String, String, Request),
    /// With more settings.
    Scenario(Scenario, String),
}

pub struct Plan {
    pub(crate) name: String,
    pub(crate) target: Target,
    pub(crate) load: Load,
    pub(crate) duration: Duration,
    pub(crate) timeout: Duration,
    pub(crate) max_in_flight: usize,
    pub(crate) thresholds: Vec<Threshold>,
}

impl Plan {
    pub fn needs_server(&self) -> bool {
        !matches!(self.target, Target::Url(..))
    }
}

impl Options {
    pub fn has_target(&self) -> bool {
        self.url.is_some() || self.scenario.is_some() || self.function.is_some()
    }

    fn deploys(&self) -> bool {
        self.scenario.is_some_and(|scenario| ![Scenario::Create, Scenario::Forks].contains(&scenario))
    }

    fn loads(&self) -> usize {
        [self.rate.is_some(), self.burst.is_some(), self.replay.is_some(), self.connections.is_some()]
            .map(usize::from)
            .iter()
            .sum()
    }

    pub fn has_load(&self) -> bool {
        self.loads() > 0
    }

    pub fn warm() -> Self {
        Self { scenario: Some(Scenario::Warm), ..Self::default() }
    }

    /// Every scenario, briefly; with `--set`, those that it applies to.
    pub fn tour(&self) -> Vec<Self> {
        let briefly = |&scenario| {
            let duration = Some(Span(Duration::from_secs(if scenario == Scenario::Sessions { 12 } else { 4 })));
            Self { scenario: Some(scenario), duration, ..Self::default() }
        };
        Scenario::value_variants().iter().map(briefly).filter(|run| self.settings.is_empty() || run.deploys()).collect()
    }

    /// Paths in a file count from its folder.
    pub fn beside(mut self, folder: &Path) -> Self {
        self.replay = self.replay.map(|path| folder.join(path));
        let in_folder = |path| format!("@{}", folder.join(path).display());
        self.data = self.data.as_ref().and_then(|data| data.strip_prefix('@').map(in_folder)).or(self.data);
        self
    }

    /// A load that is given here replaces the other's whole.
    pub fn over(&self, mut other: Self) -> Self {
        if self.has_load() {
            (
                other.rate,
                other.arrivals,
                other.burst,
                other.every,
                other.replay,
                other.speed,
                other.connections,
                other.think,
            ) = Default::default();
        }
        macro_rules! take {
            ($($key:ident)+; $($list:ident)+) => {
                Self { $($key: self.$key.clone().or(other.$key),)+ $($list: [other.$list, self.$list.clone()].concat(),)+ }
            };
        }
        take!(url scenario function name rate arrivals burst every replay speed connections think duration timeout max_in_flight method data expect; headers settings thresholds)
    }

    /// `read` gives a text file's content.
    pub fn plan(self, read: &dyn Fn(&Path) -> anyhow::Result<String>) -> anyhow::Result<Plan> {
        for (name, count) in
            [("burst", self.burst), ("connections", self.connections), ("max-in-flight", self.max_in_flight)]
        {
            ensure!(
                count.is_none_or(|count| (1..=MAX_AT_ONCE).contains(&count)),
                "--{name} is from 1 to {MAX_AT_ONCE}"
            );
        }
        for (name, number) in [("rate", self.rate), ("speed", self.speed)] {
            ensure!(number.is_none_or(|number| (0.001..=1e6).contains(&number)), "--{name} is from 0.001 to 1000000");
        }
        let target = self.target()?;
        let load = self.load(read)?;
        let usual = match &load {
            Load::Replay(times) => times.last().map_or(Duration::ZERO, |last| *last + Duration::from_millis(1)),
            _ => Duration::from_secs(10),
        };
        let name = match &target {
            // It may hold a password or a token.
            Target::Url(url, _) => format!("{}{}", url.origin().ascii_serialization(), url.path()),
            Target::Function(name, ..) => name.clone(),
            Target::Scenario(scenario, _) => format!("{scenario:?}").to_lowercase(),
        };
        Ok(Plan {
            name: self.name.unwrap_or(name),
            target,
            load,
            duration: self.duration.map_or(usual, |span| span.0),
            timeout: self.timeout.map_or(Duration::from_secs(30), |span| span.0),
            max_in_flight: self.max_in_flight.unwrap_or(4096) as usize,
            thresholds: self.thresholds,
        })
    }

    fn target(&self) -> anyhow::Result<Target> {
        ensure!(self.settings.is_empty() || self.deploys(), "--set is for a --scenario that deploys a function");
        match (&self.url, &self.function, self.scenario) {
            (Some(text), None, None) => {
                let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
                let url = url.with_context(|| {
                    format!("{text:?} is not an http:// or https:// URL; see --function, --scenario and --file")
                })?;
                Ok(Target::Url(url, self.request()?))
            }
            (None, Some(function), None) => {
                let (name, path) = function.split_at(function.find(['/', '?']).unwrap_or(function.len()));
                Ok(Target::Function(name.into(), path.into(), self.request()?))
            }
            (None, None, Some(scenario)) => {
                let is_plain =
                    self.method.is_none() && self.headers.is_empty() && self.data.is_none() && self.expect.is_none();
                ensure!(is_plain, "a scenario makes its own requests; give a URL or --function for yours");
                Ok(Target::Scenario(scenario, self.settings.join("\n")))
            }
            _ => bail!("a run has one of a URL, --function and --scenario"),
        }
    }

    fn request(&self) -> anyhow::Result<Request> {
        let mut headers = HeaderMap::new();
        for line in &self.headers {
            let pair = line
                .split_once(':')
                .and_then(|(name, value)| Some((name.trim().parse::<HeaderName>().ok()?, value.trim().parse().ok()?)));
            let (name, value) = pair.context("write a header as 'Name: value'")?;
            headers.append(name, value);
        }
        let body = self.data.as_ref().map(|data| match data.strip_prefix('@') {
            Some("-") => {
                let mut body = Vec::new();
                std::io::Read::read_to_end(&mut std::io::stdin(), &mut body).map(|_| body).context("cannot read stdin")
            }
            Some(path) => std::fs::read(path).with_context(|| format!("cannot read {path}")),
            None => Ok(data.clone().into()),
        });
        let method = self.method.as_deref().unwrap_or(if body.is_some() { "POST" } else { "GET" });
        let method = method.to_uppercase().parse().with_context(|| format!("{method:?} is not a method"))?;
        Ok(Request { method, headers, body: body.transpose()?.map(Into::into), expect: self.expect.clone() })
    }

    fn load(&self, read: &dyn Fn(&Path) -> anyhow::Result<String>) -> anyhow::Result<Load> {
        ensure!(self.loads() <= 1, "a run has one of --rate, --burst, --replay and --connections");
        let think = self.think.map(|span| span.0);
        let every = self.every.map(|span| span.0);
        let closed = |callers| Load::Closed { callers, think };
        let load = match (self.rate, self.burst, &self.replay, self.scenario) {
            (None, None, None, Some(Scenario::Sessions)) => Load::Closed {
                callers: self.connections.unwrap_or(8),
                think: think.or(Some(Duration::from_millis(2500))),
            },
            (.., Some(Scenario::Sessions)) => {
                bail!("each session has a caller who waits for the answer; give --connections")
            }
            (Some(rate), ..) => Load::Rate(rate, self.arrivals.unwrap_or(Shape::Constant)),
            (_, Some(count), ..) => Load::Burst { count, every },
            (_, _, Some(path), _) => {
                let times = arrivals::from_csv(&read(path)?, self.speed.unwrap_or(1.0));
                let mut times = times.with_context(|| format!("cannot replay {}", path.display()))?;
                times.retain(|time| self.duration.is_none_or(|span| *time < span.0));
                Load::Replay(times.into())
            }
            _ if let Some(callers) = self.connections => closed(callers),
            (.., Some(Scenario::Burst)) => Load::Burst { count: 16, every },
            (.., Some(Scenario::Unused)) => Load::Rate(2.0, self.arrivals.unwrap_or(Shape::Constant)),
            (.., Some(Scenario::Webhooks)) => Load::Rate(50.0, self.arrivals.unwrap_or(Shape::Constant)),
            (.., Some(Scenario::Create | Scenario::Forks)) => closed(1),
            _ => closed(8),
        };
        for (flag, is_given, needs, fits) in [
            ("arrivals", self.arrivals.is_some(), "rate", matches!(load, Load::Rate(..))),
            ("every", every.is_some(), "burst", matches!(load, Load::Burst { .. })),
            ("speed", self.speed.is_some(), "replay", matches!(load, Load::Replay(_))),
            ("think", think.is_some(), "connections", matches!(load, Load::Closed { .. })),
            (
                "max-in-flight",
                self.max_in_flight.is_some(),
                "rate, --burst or --replay",
                !matches!(load, Load::Closed { .. }),
            ),
        ] {
            ensure!(fits || !is_given, "--{flag} goes with --{needs}");
        }
        Ok(load)
    }
}
