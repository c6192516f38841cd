//! A recipe's `[start]` table.

use hearth_pool::SnapshotSetting;
use hearth_templates::image::Start;
use hearth_templates::project::{CommandLine, ConfigError, Text};
use serde::Deserialize;
use toml::Spanned;

use crate::config::name::check_user;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StartTable {
    command: CommandLine,
    ready: Option<CommandLine>,
    user: Option<Spanned<String>>,
    #[serde(default)]
    snapshot: SnapshotSetting,
}

impl StartTable {
    pub fn check(self, text: &Text) -> Result<Start, ConfigError> {
        text.check(&self.user, |user| check_user(user))?;
        Ok(Start {
            command: self.command.0,
            ready: self.ready.map(|line| line.0).unwrap_or_default(),
            user: self.user.map(Spanned::into_inner),
            is_in_snapshot: match self.snapshot {
                SnapshotSetting::Auto => None,
                SnapshotSetting::AfterStart => Some(true),
                SnapshotSetting::BeforeStart => Some(false),
            },
        })
    }
}
