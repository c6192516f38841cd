//! Runs tests that mostly wait all at the same time, however few threads the test runner has.

use std::any::Any;
use std::collections::HashMap;
use std::thread;

/// A named check, which panics if it fails.
pub type Check<'a> = (&'static str, &'a (dyn Fn() + Sync));

/// How each of several checks ended. Keep it in a [`Shared`](crate::Shared), and write a test for each check.
pub struct Outcomes {
    /// The message of each check's panic, or `None` if it passed.
    failures: HashMap<&'static str, Option<String>>,
}

impl Outcomes {
    /// Runs each check on a thread of its own, and waits for all of them.
    pub fn of(checks: &[Check<'_>]) -> Self {
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for &(name, check) in checks {
                threads.push((name, thread::Builder::new().name(name.into()).spawn_scoped(scope, check).unwrap()));
            }
            let failures = threads.into_iter().map(|(name, thread)| (name, thread.join().err().map(panic_message)));
            Self { failures: failures.collect() }
        })
    }

    /// Panics as the check with this name did, if it failed.
    #[track_caller]
    pub fn assert_passed(&self, name: &str) {
        if let Some(message) = &self.failures[name] {
            panic!("{message}");
        }
    }
}

fn panic_message(payload: Box<dyn Any + Send>) -> String {
    match payload.downcast::<String>() {
        Ok(message) => *message,
        Err(payload) => payload.downcast_ref::<&str>().unwrap_or(&"the check panicked").to_string(),
    }
}
