//! A build's output, for whoever follows it.

use tokio::sync::mpsc;

#[derive(Clone, Default)]
pub struct BuildLog {
    listener: Option<mpsc::Sender<String>>,
    /// Lines that a slow listener has no room for are dropped.
    is_lossy: bool,
}

impl BuildLog {
    pub fn new(listener: Option<mpsc::Sender<String>>) -> Self {
        Self { listener, is_lossy: false }
    }

    /// For a build that other orgs may be waiting for, which one slow listener must not hold up.
    pub fn lossy(&self) -> Self {
        Self { is_lossy: true, ..self.clone() }
    }

    /// Waits for a slow listener, unless it is lossy. A listener that has left is no failure.
    pub async fn say(&self, line: impl Into<String>) {
        match &self.listener {
            Some(listener) if !self.is_lossy => drop(listener.send(line.into()).await),
            _ => self.mention(&line.into()),
        }
    }

    /// For code that cannot wait, and says little.
    pub fn mention(&self, line: &str) {
        let _ = self.listener.as_ref().map(|listener| listener.try_send(line.into()));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn only_a_lossy_narrator_goes_on_when_its_listener_has_stalled() {
        let (listener, _unread) = mpsc::channel(1);
        let build_log = BuildLog::new(Some(listener));
        build_log.mention("fills the channel");
        assert!(build_log.say("waits").now_or_never().is_none());
        assert!(build_log.lossy().say("is dropped").now_or_never().is_some());
    }
}
