//! `[[schedule]]`.

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Year};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::text::{Mistake, Text};
use super::values::Target;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedule {
    pub cron: String,
    pub timezone: String,
    pub path: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[schedule]] table")]
pub(super) struct ScheduleTable {
    cron: Spanned<String>,
    timezone: Option<Spanned<String>>,
    path: Option<Target>,
}

fn zone(name: &str) -> Result<TimeZone, String> {
    let known = TimeZone::get(name).ok().filter(|zone| !zone.is_unknown());
    known.ok_or_else(|| {
        let likeness = |known: &String| {
            let of = |part: &str| (strsim::jaro_winkler(&name.to_lowercase(), &part.to_lowercase()) * 1000.0) as u32;
            of(known).max(of(known.rsplit('/').next().unwrap_or_default()))
        };
        let names = jiff::tz::db().available().map(|name| name.to_string()).filter(|name| name.contains('/'));
        let nearest = names.max_by_key(likeness).filter(|nearest| likeness(nearest) >= 900);
        format!("{name:?} is not an IANA time zone, such as {:?}", nearest.unwrap_or("America/New_York".into()))
    })
}

impl ScheduleTable {
    pub fn settle(&self, text: &Text) -> Result<Schedule, Mistake> {
        text.check(&self.timezone, |name| zone(name).err())?;
        let schedule = Schedule {
            cron: self.cron.get_ref().split_whitespace().collect::<Vec<_>>().join(" "),
            timezone: self.timezone.clone().map_or("UTC".into(), Spanned::into_inner),
            path: self.path.clone().map_or("/".into(), |path| path.0),
        };
        let at_its_line = |cause| text.mistake(self.cron.span().start, cause);
        match schedule.timetable().map_err(at_its_line)?.next_after(crate::db::now()) {
            Some(_) => Ok(schedule),
            None => Err(at_its_line("that time never comes; check the day and the month".into())),
        }
    }
}

impl Schedule {
    /// Names it in the database.
    pub fn key(&self) -> String {
        blake3::hash(format!("{}\n{}\n{}", self.cron, self.timezone, self.path).as_bytes()).to_hex()[..32].into()
    }

    pub fn timetable(&self) -> Result<Timetable, String> {
        let parser = CronParser::builder().year(Year::Disallowed).fixed_time_rule(FixedTimeRule::NoWildcard).build();
        let cron = parser.parse(&self.cron).map_err(|error| {
            let error = error.to_string();
            format!(
                "{}; `cron` is minute, hour, day, month and weekday, such as \"*/5 * * * *\"",
                error.trim_end_matches('.')
            )
        })?;
        Ok(Timetable { cron, zone: zone(&self.timezone)? })
    }
}

/// Times are milliseconds since 1970.
pub struct Timetable {
    cron: Cron,
    zone: TimeZone,
}

impl Timetable {
    fn local(&self, time: i64) -> Option<jiff::ZonedDateTime> {
        Some(Timestamp::from_second(time / 1000).ok()?.to_zoned_datetime(self.zone.clone()))
    }

    pub fn next_after(&self, time: i64) -> Option<i64> {
        Some(self.cron.find_next_occurrence(&self.local(time)?, false).ok()?.timestamp().as_millisecond())
    }

    pub fn last_until(&self, time: i64) -> Option<i64> {
        Some(self.cron.find_previous_occurrence(&self.local(time)?, true).ok()?.timestamp().as_millisecond())
    }
}
