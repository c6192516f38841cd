//! This module decides whether a base snapshot is taken with the program running, or before the program starts.
//!
//! Copies of a running program are ready sooner, but they all share any random value that the program drew as it
//! started. Unless the function's settings decide, the guest monitors the program for such draws.

use hearth_link::hooks::{Finding, MAX_TEXT_CHARACTERS};
use serde::{Deserialize, Serialize};

/// The value of the `snapshot` setting in hearth.toml.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotSetting {
    /// Hearth chooses, by what the program does as it starts.
    #[default]
    Auto,
    AfterStart,
    BeforeStart,
}

/// Whether a base snapshot was taken after or before the start of its program.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotTiming {
    /// Each sandbox is a copy of the running program.
    AfterStart,
    /// Each sandbox starts the program itself.
    BeforeStart,
}

/// When a base snapshot was taken, and why. This is stored in the snapshot's manifest.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotPoint {
    pub taken: SnapshotTiming,
    /// The explanation that is shown to the user.
    pub reason: String,
}

impl SnapshotPoint {
    fn after_start(reason: impl Into<String>) -> Self {
        Self { taken: SnapshotTiming::AfterStart, reason: reason.into() }
    }

    fn before_start(reason: impl Into<String>) -> Self {
        Self { taken: SnapshotTiming::BeforeStart, reason: reason.into() }
    }

    /// Returns the point that the function's settings choose, or `None` if the program must be monitored to decide.
    pub(crate) fn from_settings(setting: SnapshotSetting, has_after_restore: bool) -> Option<Self> {
        match setting {
            SnapshotSetting::AfterStart => Some(Self::after_start("`snapshot` in hearth.toml says so")),
            SnapshotSetting::BeforeStart => Some(Self::before_start("`snapshot` in hearth.toml says so")),
            SnapshotSetting::Auto if has_after_restore => Some(Self::after_start("the function has `after_restore`")),
            SnapshotSetting::Auto => None,
        }
    }

    /// Chooses the point from what the guest found while it monitored the program. A restore hook overrides all other
    /// findings, as the program can then renew its own random values. Otherwise the first finding decides.
    pub(crate) fn from_findings(findings: &[Finding]) -> Self {
        const SHARED: &str = "as it started, and all copies would share that";
        let restore_hook = findings.iter().find(|finding| **finding == Finding::RestoreHook);
        match restore_hook.or(findings.first()) {
            None => Self::after_start("the program drew nothing random that copies would share"),
            Some(Finding::RestoreHook) => Self::after_start("the handler has an after-restore hook"),
            Some(Finding::Draw(site)) => {
                Self::before_start(format!("the program drew a random value ({}) {SHARED}", printable(site)))
            }
            Some(Finding::DrawByProgram(name)) => {
                Self::before_start(format!("`{}` drew a random value for the program {SHARED}", printable(name)))
            }
            Some(Finding::ReadRandomDevice) => {
                Self::before_start(format!("the program, or a library such as SQLite, read /dev/urandom {SHARED}"))
            }
            Some(Finding::CannotReseed(name)) => {
                Self::before_start(format!("Hearth cannot reseed the random generators of `{}`", printable(name)))
            }
        }
    }
}

/// Makes text from a guest, which is not trusted, safe to show: it loses its control characters, and is cut short.
fn printable(text: &str) -> String {
    text.chars().filter(|character| !character.is_control()).take(MAX_TEXT_CHARACTERS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_beats_after_restore() {
        let point = SnapshotPoint::from_settings(SnapshotSetting::BeforeStart, true).unwrap();
        assert_eq!(point.taken, SnapshotTiming::BeforeStart);
    }

    #[test]
    fn a_function_with_after_restore_is_not_monitored() {
        assert_eq!(
            SnapshotPoint::from_settings(SnapshotSetting::Auto, true).unwrap().taken,
            SnapshotTiming::AfterStart
        );
    }

    #[test]
    fn a_restore_hook_beats_a_draw() {
        let findings = [Finding::Draw("app.py:3".into()), Finding::RestoreHook];
        assert_eq!(SnapshotPoint::from_findings(&findings).taken, SnapshotTiming::AfterStart);
    }

    #[test]
    fn a_guests_text_is_bounded() {
        let reason = SnapshotPoint::from_findings(&[Finding::Draw("x".repeat(10_000))]).reason;
        assert!(reason.len() < 2 * MAX_TEXT_CHARACTERS, "{reason}");
    }

    #[test]
    fn a_guests_text_loses_its_control_characters() {
        let reason = SnapshotPoint::from_findings(&[Finding::Draw("a\x1b\nb".into())]).reason;
        assert!(reason.contains("(ab)"), "{reason}");
    }
}
