//! Decides whether a base snapshot is taken with the program running, or before it starts.

use hearth_link::hooks::{Finding, MAX_TEXT_CHARACTERS};
use serde::{Deserialize, Serialize};

/// The setting `snapshot`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotSetting {
    #[default]
    Auto,
    AfterStart,
    BeforeStart,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Taken {
    /// Each sandbox is a copy of the running program.
    AfterStart,
    /// Each sandbox starts the program itself.
    BeforeStart,
}

/// When a base snapshot was taken, and why then. It is stored in the snapshot's manifest.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotPoint {
    pub taken: Taken,
    pub reason: String,
}

impl SnapshotPoint {
    /// `None` where the program must be monitored to tell.
    pub(crate) fn from_settings(setting: SnapshotSetting, has_after_restore: bool) -> Option<Self> {
        let (taken, reason) = match setting {
            SnapshotSetting::AfterStart => (Taken::AfterStart, "`snapshot` in hearth.toml says so"),
            SnapshotSetting::BeforeStart => (Taken::BeforeStart, "`snapshot` in hearth.toml says so"),
            SnapshotSetting::Auto if has_after_restore => (Taken::AfterStart, "the function has `after_restore`"),
            SnapshotSetting::Auto => return None,
        };
        Some(Self { taken, reason: reason.into() })
    }

    pub(crate) fn from_findings(findings: &[Finding]) -> Self {
        const SHARED: &str = "as it started, and all copies would share that";
        let deciding = findings.iter().find(|finding| **finding == Finding::RestoreHook).or(findings.first());
        let (taken, reason) = match deciding {
            None => (Taken::AfterStart, "the program drew nothing random that copies would share".into()),
            Some(Finding::RestoreHook) => (Taken::AfterStart, "the handler has an after-restore hook".into()),
            Some(Finding::Draw(site)) => {
                (Taken::BeforeStart, format!("the program drew a random value ({}) {SHARED}", printable(site)))
            }
            Some(Finding::DrawByProgram(name)) => {
                (Taken::BeforeStart, format!("`{}` drew a random value for the program {SHARED}", printable(name)))
            }
            Some(Finding::ReadRandomDevice) => {
                (Taken::BeforeStart, format!("the program, or a library such as SQLite, read /dev/urandom {SHARED}"))
            }
            Some(Finding::CannotReseed(name)) => {
                (Taken::BeforeStart, format!("Hearth cannot reseed the random generators of `{}`", printable(name)))
            }
        };
        Self { taken, reason }
    }
}

/// The text comes from a guest.
fn printable(text: &str) -> String {
    text.chars().filter(|character| !character.is_control()).take(MAX_TEXT_CHARACTERS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_beats_after_restore() {
        let point = SnapshotPoint::from_settings(SnapshotSetting::BeforeStart, true).unwrap();
        assert_eq!(point.taken, Taken::BeforeStart);
    }

    #[test]
    fn a_function_with_after_restore_is_not_monitored() {
        assert_eq!(SnapshotPoint::from_settings(SnapshotSetting::Auto, true).unwrap().taken, Taken::AfterStart);
    }

    #[test]
    fn a_restore_hook_beats_a_draw() {
        let findings = [Finding::Draw("app.py:3".into()), Finding::RestoreHook];
        assert_eq!(SnapshotPoint::from_findings(&findings).taken, Taken::AfterStart);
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
