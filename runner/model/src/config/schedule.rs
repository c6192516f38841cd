//! The `[[schedule]]` tables of `hearth.toml`, and the times at which a schedule is due.

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Year};
use hearth_templates::project::{ConfigError, Text};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::toml_file::similarity;
use super::values::RequestPath;

/// How many values each cron field has, from the last field to the first: weekday, month, day, hour, minute, and the
/// optional second.
const FIELD_SIZES_FROM_LAST: [u32; 6] = [7, 12, 31, 24, 60, 60];
/// The [`similarity`] from which a time zone is suggested in place of an unknown one.
const SUGGESTION_SIMILARITY: u32 = 900;

/// A path of a function that is called at regular times. This is stored as JSON.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedule {
    /// The cron expression, with one space between its fields.
    pub cron: String,
    pub timezone: String,
    pub path: String,
}

impl Schedule {
    /// Returns the id of this schedule in the database. A change to any field makes it a different schedule.
    pub fn key(&self) -> String {
        let fields = format!("{}\n{}\n{}", self.cron, self.timezone, self.path);
        blake3::hash(fields.as_bytes()).to_hex()[..32].into()
    }

    /// Parses the cron expression and looks up the time zone.
    pub fn timetable(&self) -> Result<Timetable, String> {
        let parser = CronParser::builder().year(Year::Disallowed).fixed_time_rule(FixedTimeRule::NoWildcard).build();
        let cron = parser.parse(&self.cron).map_err(|error| explain_cron_error(&self.cron, &error.to_string()))?;
        Ok(Timetable { cron, zone: find_time_zone(&self.timezone)? })
    }
}

/// The times at which a schedule is due. All times are milliseconds since the Unix epoch.
pub struct Timetable {
    cron: Cron,
    zone: TimeZone,
}

impl Timetable {
    /// Returns the first due time that is later than `time`, or `None` if there will never be one.
    pub fn next_after(&self, time: i64) -> Option<i64> {
        let inclusive = false;
        let next = self.cron.find_next_occurrence(&self.local_time(time)?, inclusive).ok()?;
        Some(next.timestamp().as_millisecond())
    }

    /// Returns the last due time that is no later than `time`.
    pub fn last_until(&self, time: i64) -> Option<i64> {
        let inclusive = true;
        let last = self.cron.find_previous_occurrence(&self.local_time(time)?, inclusive).ok()?;
        Some(last.timestamp().as_millisecond())
    }

    fn local_time(&self, time: i64) -> Option<jiff::ZonedDateTime> {
        let whole_seconds = Timestamp::from_second(time / 1000).ok()?;
        Some(whole_seconds.to_zoned_datetime(self.zone.clone()))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[schedule]] table")]
pub(super) struct ScheduleTable {
    cron: Spanned<String>,
    timezone: Option<Spanned<String>>,
    path: Option<RequestPath>,
}

impl ScheduleTable {
    pub fn resolve(&self, text: &Text) -> Result<Schedule, ConfigError> {
        text.check(&self.timezone, |name| find_time_zone(name).map(drop))?;
        let schedule = Schedule {
            cron: self.cron.get_ref().split_whitespace().collect::<Vec<_>>().join(" "),
            timezone: self.timezone.clone().map_or("UTC".into(), Spanned::into_inner),
            path: self.path.clone().unwrap_or_default().0,
        };

        if has_oversized_step(&schedule.cron) {
            let advice = "a step counts within its field, and this one is longer; for every 90 minutes, write \"0 0-21/3 * * *\" and \"30 1-22/3 * * *\" as two schedules";
            return Err(text.error_in(&self.cron, advice));
        }
        let timetable = schedule.timetable().map_err(|cause| text.error_in(&self.cron, cause))?;
        if timetable.next_after(crate::clock::now()).is_none() {
            return Err(text.error_in(&self.cron, "that time never comes; check the day and the month"));
        }
        Ok(schedule)
    }
}

/// Returns whether a step is larger than its field, as in `*/90` for minutes. That does not mean every 90 minutes.
fn has_oversized_step(cron: &str) -> bool {
    for (field, size) in cron.split(' ').rev().zip(FIELD_SIZES_FROM_LAST) {
        let mut steps = field.split(',').filter_map(|part| part.split_once('/')?.1.parse::<u32>().ok());
        if steps.any(|step| step > size) {
            return true;
        }
    }
    false
}

/// Rewrites croner's `message` about the expression `cron`. Only its wording tells its errors apart, so tests pin that.
fn explain_cron_error(cron: &str, message: &str) -> String {
    let field_count = cron.split(' ').count();
    let cause = if !(5..=6).contains(&field_count) {
        "this is not 5 fields, or a word such as @daily"
    } else if message.contains("Range out") {
        "a range is out of bounds or wraps; write 22-2 as 22-23,0-2"
    } else {
        message.trim_start_matches("Component error: ").trim_end_matches('.')
    };
    format!("{cause}; `cron` is minute (0-59), hour (0-23), day, month and weekday, such as \"*/5 * * * *\"")
}

fn find_time_zone(name: &str) -> Result<TimeZone, String> {
    match TimeZone::get(name) {
        Ok(zone) if !zone.is_unknown() => Ok(zone),
        _ => {
            let example = similar_time_zone(name).unwrap_or("America/New_York".into());
            Err(format!("{name:?} is not an IANA time zone, such as {example:?}"))
        }
    }
}

/// Returns the zone whose whole name, or whose city, is closest to `name`, if any is close enough.
fn similar_time_zone(name: &str) -> Option<String> {
    let name = name.to_lowercase();
    let score = |zone: &String| {
        let zone = zone.to_lowercase();
        let city = zone.rsplit('/').next().unwrap_or_default();
        similarity(&name, &zone).max(similarity(&name, city))
    };
    let zones = jiff::tz::db().available().map(|zone| zone.to_string()).filter(|zone| zone.contains('/'));
    zones.max_by_key(score).filter(|nearest| score(nearest) >= SUGGESTION_SIMILARITY)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: i64 = 3_600_000;

    fn timetable(cron: &str) -> Result<Timetable, String> {
        Schedule { cron: cron.into(), timezone: "UTC".into(), path: "/".into() }.timetable()
    }

    /// This pins croner's wording "Range out".
    #[test]
    fn a_range_that_wraps_is_explained() {
        let message = timetable("0 22-2 * * *").err().unwrap();
        assert!(message.starts_with("a range is out of bounds or wraps;"), "{message}");
    }

    /// This pins croner's prefix "Component error: ".
    #[test]
    fn another_cron_error_is_passed_on_without_its_prefix() {
        let message = timetable("61 * * * *").err().unwrap();
        assert!(message.starts_with("Number out of bounds; `cron` is"), "{message}");
    }

    #[test]
    fn a_due_time_counts_as_the_last_and_not_as_the_next() {
        let hourly = timetable("0 * * * *").unwrap();
        assert_eq!(hourly.last_until(5 * HOUR), Some(5 * HOUR));
        assert_eq!(hourly.next_after(5 * HOUR), Some(6 * HOUR));
    }
}
