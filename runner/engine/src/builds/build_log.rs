//! Carries a build's output to the client that follows it.

use tokio::sync::mpsc;

/// Where a build's lines go. The default value discards them.
#[derive(Clone, Default)]
pub struct BuildLog {
    listener: Option<mpsc::Sender<String>>,
    /// Whether lines are dropped when the listener is too slow to take them.
    is_lossy: bool,
}

impl BuildLog {
    pub fn new(listener: Option<mpsc::Sender<String>>) -> Self {
        Self { listener, is_lossy: false }
    }

    /// Returns a log that never waits. Other orgs may be waiting for the same build, so one slow client must not hold
    /// it up.
    pub fn lossy(&self) -> Self {
        Self { is_lossy: true, ..self.clone() }
    }

    /// Sends a line. Unless the log is lossy, this waits for a slow listener. A listener that has left is ignored.
    pub async fn say(&self, line: impl Into<String>) {
        match &self.listener {
            Some(listener) if !self.is_lossy => drop(listener.send(line.into()).await),
            _ => self.try_say(&line.into()),
        }
    }

    /// Returns the start of `line` if it announces a step of a built-in template's build, and is not a step's output.
    pub fn announcement_in(line: &str) -> Option<String> {
        const STARTS: [&str; 5] =
            ["building the template", "copying the template", "==> ", "saving the", "starting its"];
        const MAX_CHARACTERS: usize = 100;
        let first_line = line.lines().next().filter(|_| STARTS.iter().any(|start| line.starts_with(start)))?;
        Some(first_line.chars().take(MAX_CHARACTERS).collect())
    }

    /// Sends a line unless the listener's channel is full. This is for code that cannot wait.
    pub fn try_say(&self, line: &str) {
        if let Some(listener) = &self.listener {
            let _ = listener.try_send(line.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn only_a_lossy_log_goes_on_when_its_listener_has_stalled() {
        let (listener, _unread) = mpsc::channel(1);
        let build_log = BuildLog::new(Some(listener));
        build_log.try_say("fills the channel");
        assert!(build_log.say("waits").now_or_never().is_none());
        assert!(build_log.lossy().say("is dropped").now_or_never().is_some());
    }
}
