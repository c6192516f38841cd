//! `[[schedule]]`.

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Year};
use hearth_templates::project::{ConfigError, Text};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use toml::Spanned;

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
    pub fn settle(&self, text: &Text) -> Result<Schedule, ConfigError> {
        text.check(&self.timezone, |name| zone(name).err())?;
        let schedule = Schedule {
            cron: self.cron.get_ref().split_whitespace().collect::<Vec<_>>().join(" "),
            timezone: self.timezone.clone().map_or("UTC".into(), Spanned::into_inner),
            path: self.path.clone().map_or("/".into(), |path| path.0),
        };
        let at_its_line = |cause| text.mistake(self.cron.span().start, cause);
        let steps = |field: &str| field.split(',').filter_map(|part| part.split_once('/')?.1.parse::<u32>().ok()).max();
        if schedule.cron.split(' ').rev().zip([7, 12, 31, 24, 60, 60]).any(|(field, span)| steps(field) > Some(span)) {
            let advice = "a step counts within its field, and this one is longer; for every 90 minutes, write \"0 0-21/3 * * *\" and \"30 1-22/3 * * *\" as two schedules";
            return Err(at_its_line(advice.into()));
        }
        match schedule.timetable().map_err(at_its_line)?.next_after(crate::clock::now()) {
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
            let cause = match (error.to_string(), self.cron.split(' ').count()) {
                (_, ..5 | 7..) => "this is not 5 fields, or a word such as @daily".into(),
                (cause, _) if cause.contains("Range out") => {
                    "a range is out of bounds or wraps; write 22-2 as 22-23,0-2".into()
                }
                (cause, _) => cause.trim_start_matches("Component error: ").trim_end_matches('.').to_owned(),
            };
            format!("{cause}; `cron` is minute (0-59), hour (0-23), day, month and weekday, such as \"*/5 * * * *\"")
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
