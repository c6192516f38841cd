//! Makes a run's requests when they are due. Latency counts from then, so a stall shows in all that it held up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::arrivals::Load;
use crate::record::{Failure, Recorder};
use crate::report::{Latency, PoolDepth, Run};
use crate::scenario::{Caller, Work};
use crate::{News, Plan, threshold};

const TELL_EVERY: Duration = Duration::from_secs(1);
/// How soon a sleeping generator sees that it is to stop.
const MAX_NAP: Duration = Duration::from_millis(100);

struct Driver {
    work: Arc<Work>,
    recorder: Mutex<Recorder>,
    began: Instant,
    duration: Duration,
    timeout: Duration,
    stop: CancellationToken,
    tasks: TaskTracker,
}

impl Driver {
    async fn request(&self, due: Instant, caller: &mut Caller) {
        let late =
            || Err(Failure::new("no_answer", format!("none within {}", humantime::format_duration(self.timeout))));
        let attempt = timeout_at((due + self.timeout).into(), self.work.once(caller));
        let Some(outcome) = self.stop.run_until_cancelled(attempt).await else { return };
        let outcome = outcome.unwrap_or_else(|_| late());
        let latency = due.elapsed();
        self.recorder.lock().note(due - self.began, latency, outcome);
        let _ = timeout(self.timeout, self.work.tidy(caller)).await;
    }

    /// Blocks. It has a thread of its own, as tokio's timers would add up to a millisecond to every latency.
    fn open_loop(self: Arc<Self>, load: Load, max_in_flight: usize, runtime: &Handle) {
        let room = Arc::new(Semaphore::new(max_in_flight));
        let mut held_until = self.began;
        for due in load.times(self.duration).map(|offset| self.began + offset) {
            while let Some(wait) = due.checked_duration_since(Instant::now()).filter(|_| !self.stop.is_cancelled()) {
                std::thread::sleep(wait.min(MAX_NAP));
            }
            let place = room.clone().try_acquire_owned().ok().or_else(|| {
                let place = runtime.block_on(room.clone().acquire_owned());
                held_until = Instant::now();
                place.ok()
            });
            if self.stop.is_cancelled() {
                return;
            }
            let driver = self.clone();
            let request = async move {
                match due < held_until {
                    true => driver.recorder.lock().held_back += 1,
                    false => driver.recorder.lock().note_lag(due.elapsed()),
                }
                driver.request(due, &mut Caller::default()).await;
                drop(place);
            };
            self.tasks.spawn_on(request, runtime);
        }
    }

    async fn closed_loop(self: Arc<Self>, mut caller: Caller, think: Option<Duration>) {
        // Callers who think do not all begin at once, but each calls at least once.
        let mut pause = think.map(|think| think.min(self.duration / 2).mul_f64(rand::random()));
        loop {
            if let Some(pause) = pause {
                self.stop.run_until_cancelled(sleep(pause)).await;
            }
            self.request(Instant::now(), &mut caller).await;
            pause = think.map(|think| think.mul_f64(rand::random_range(0.0..2.0)));
            if self.began.elapsed() + pause.unwrap_or_default() >= self.duration || self.stop.is_cancelled() {
                return;
            }
        }
    }

    async fn keep_sampling_the_pool(&self) {
        let step = self.recorder.lock().step;
        loop {
            sleep(step).await;
            let second = self.began.elapsed().as_secs_f64();
            if let Ok(Some(depth)) = timeout(self.timeout, self.work.pool_depth()).await {
                self.recorder.lock().pool.push(PoolDepth { second, ..depth });
            }
        }
    }

    async fn keep_telling(&self, tell: &dyn Fn(News)) {
        let mut before = 0;
        loop {
            sleep(TELL_EVERY).await;
            let recorder = self.recorder.lock();
            let requests = recorder.all.len();
            let errors = recorder.errors;
            let latency = Latency::of(&recorder.all);
            drop(recorder);
            tell(News::Progress(format!(
                "{:>4} s  {requests} requests ({}/s now), {errors} errors; so far p50 {}, p99 {}",
                self.began.elapsed().as_secs(),
                requests - std::mem::replace(&mut before, requests),
                crate::text::time(latency.p50),
                crate::text::time(latency.p99),
            )));
        }
    }
}

pub async fn drive(plan: &Plan, work: Arc<Work>, stop: &CancellationToken, tell: &dyn Fn(News)) -> Run {
    let Plan { duration, timeout, max_in_flight, .. } = *plan;
    let recorder = Mutex::new(Recorder::new(duration));
    let stop = stop.clone();
    let tasks = TaskTracker::new();
    let at_first = tokio::time::timeout(timeout, work.pool_depth()).await;
    recorder.lock().pool.extend(at_first.ok().flatten());
    let driver = Arc::new(Driver { work, recorder, began: Instant::now(), duration, timeout, stop, tasks });
    match plan.load.clone() {
        Load::Closed { callers, think } => (0..callers).for_each(|number| {
            driver.tasks.spawn(driver.clone().closed_loop(Caller::numbered(number), think));
        }),
        open => {
            let pacer = driver.clone();
            let runtime = Handle::current();
            driver.tasks.spawn_blocking(move || pacer.open_loop(open, max_in_flight, &runtime));
        }
    }
    driver.tasks.close();
    tokio::select! {
        () = driver.tasks.wait() => {}
        () = driver.keep_sampling_the_pool() => {}
        () = driver.keep_telling(tell) => {}
    }
    // After the last request, a run's time still goes on to its end.
    let is_whole = !driver.stop.is_cancelled() && !matches!(plan.load, Load::Burst { every: None, .. });
    let mut elapsed = driver.began.elapsed();
    if is_whole {
        // Even a server that keeps up answers its last request one latency after the end.
        let is_open = !matches!(plan.load, Load::Closed { .. });
        let quickest = Duration::from_micros(if is_open { driver.recorder.lock().all.min() } else { 0 });
        elapsed = elapsed.saturating_sub(quickest).max(duration);
    }
    let mut run = driver.recorder.lock().finish(&plan.name, plan.load.to_string(), elapsed);
    run.warnings.extend(
        driver.stop.is_cancelled().then(|| "it was interrupted, and requests in flight are not counted".into()),
    );
    run.thresholds = threshold::judge(&plan.thresholds, &run);
    run
}
