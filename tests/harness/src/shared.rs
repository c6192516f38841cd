//! Fixtures that several tests share, because starting a server and deploying to it takes seconds.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, Weak};

use parking_lot::Mutex;

/// How many fixtures stay alive while no test uses them. A module's tests run one after another, so a few are enough.
const MAX_KEPT: usize = 3;

/// The fixtures that were made most recently, oldest first.
static KEPT: Mutex<VecDeque<Arc<dyn Any + Send + Sync>>> = Mutex::new(VecDeque::new());

/// A fixture that is made by the first test that asks for it.
///
/// ```text
/// static SERVER: Shared<Server> = Shared::new(|| with_probe("pool.warm = 1"));
///
/// #[test]
/// fn a_function_answers() {
///     assert_eq!(SERVER.get().eval("1 + 1"), 2);
/// }
/// ```
///
/// Tests use it at the same time and in any order, so none may change what another one checks. A shared server is
/// checked for leaks and warnings like any other, but later: when newer fixtures push it out, or when the tests end.
pub struct Shared<T> {
    make: fn() -> T,
    current: Mutex<Weak<T>>,
    /// Whether `make` has panicked. It is then not tried again, because each try could take a whole timeout.
    has_failed: AtomicBool,
}

impl<T: Send + Sync + 'static> Shared<T> {
    pub const fn new(make: fn() -> T) -> Self {
        Self { make, current: Mutex::new(Weak::new()), has_failed: AtomicBool::new(false) }
    }

    /// Returns the fixture, after making it if it is not alive.
    pub fn get(&self) -> Arc<T> {
        let mut current = self.current.lock();
        if let Some(fixture) = current.upgrade() {
            return fixture;
        }
        // The flag stays set only if `make` panics.
        assert!(!self.has_failed.swap(true, Ordering::Relaxed), "another test has failed to make this fixture");
        let fixture = Arc::new((self.make)());
        self.has_failed.store(false, Ordering::Relaxed);

        *current = Arc::downgrade(&fixture);
        drop(current);
        keep(fixture.clone());
        fixture
    }
}

/// Keeps a new fixture alive, and drops the oldest if there are too many.
fn keep(fixture: Arc<dyn Any + Send + Sync>) {
    static REGISTERED: Once = Once::new();
    // SAFETY: `drop_all` takes no arguments, and a panic in it aborts the process instead of unwinding into C.
    REGISTERED.call_once(|| assert_eq!(unsafe { libc::atexit(drop_all) }, 0));

    let mut kept = KEPT.lock();
    kept.push_back(fixture);
    let oldest = if kept.len() > MAX_KEPT { kept.pop_front() } else { None };
    // Stopping a server takes a while, and other tests should not wait for that.
    drop(kept);
    drop(oldest);
}

/// Rust never drops a static, so this stops the last servers. If one of them leaked, the test run fails.
extern "C" fn drop_all() {
    let kept = std::mem::take(&mut *KEPT.lock());
    // This thread's local storage is already destroyed, so the work needs a new thread.
    let outcome = std::thread::spawn(move || drop(kept)).join();
    assert!(outcome.is_ok(), "a shared fixture failed its last check");
}
