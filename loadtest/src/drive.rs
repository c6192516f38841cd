//! Makes a run's requests when they are due. A request's latency counts from when it was due, and not from when it was
//! sent, so a stall shows in every request that it delayed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use humantime::format_duration;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::arrivals::Load;
use crate::failure::Failure;
use crate::plan::Plan;
use crate::record::Recorder;
use crate::report::{Latency, PoolDepth, Run};
use crate::text::format_millis;
use crate::threshold;
use crate::workload::{Caller, Workload};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
/// The longest that the open loop sleeps before it checks whether the run has been stopped.
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// A line of status for the user, during a run.
pub enum StatusLine {
    /// A line that stays on the screen.
    Step(String),
    /// A line that replaces the previous line of progress.
    Progress(String),
}

/// Applies a plan's load to a prepared workload, and returns the results with their thresholds checked.
pub async fn drive(plan: &Plan, workload: Arc<Workload>, stop: &CancellationToken, show: &dyn Fn(StatusLine)) -> Run {
    let mut recorder = Recorder::new(plan.duration);
    if let Ok(Some(depth)) = timeout(plan.timeout, workload.pool_depth()).await {
        recorder.pool_samples.push(depth);
    }

    let driver = Arc::new(Driver {
        workload,
        recorder: Mutex::new(recorder),
        start: Instant::now(),
        duration: plan.duration,
        request_timeout: plan.timeout,
        stop: stop.clone(),
        tasks: TaskTracker::new(),
    });
    driver.spawn_load(plan);
    tokio::select! {
        () = driver.tasks.wait() => {}
        () = driver.sample_pool_forever() => {}
        () = driver.show_progress_forever(show) => {}
    }

    let elapsed = driver.measured_duration(&plan.load);
    let mut run = driver.recorder.lock().finish(&plan.name, plan.load.to_string(), elapsed);
    if driver.stop.is_cancelled() {
        run.warnings.push("it was interrupted, and requests in flight are not counted".into());
    }
    run.target = plan.target.describe();
    run.thresholds = threshold::check_all(&plan.thresholds, &run);
    run
}

/// The state that all tasks of a run share.
struct Driver {
    workload: Arc<Workload>,
    recorder: Mutex<Recorder>,
    start: Instant,
    duration: Duration,
    request_timeout: Duration,
    stop: CancellationToken,
    tasks: TaskTracker,
}

impl Driver {
    /// Starts the tasks that make the requests. The run is over when `tasks` is empty.
    fn spawn_load(self: &Arc<Self>, plan: &Plan) {
        match plan.load.clone() {
            Load::Closed { callers, think } => {
                for number in 0..callers {
                    self.tasks.spawn(self.clone().closed_loop(Caller::numbered(number), think));
                }
            }
            open_load => {
                let driver = self.clone();
                let max_in_flight = plan.max_in_flight;
                let runtime = Handle::current();
                self.tasks.spawn_blocking(move || driver.open_loop(open_load, max_in_flight, &runtime));
            }
        }
        self.tasks.close();
    }

    /// Makes one request and records its outcome, unless the run is stopped first. Afterwards, this deletes any sandbox
    /// that the request has created.
    async fn request(&self, due: Instant, caller: &mut Caller) {
        let attempt = timeout_at((due + self.request_timeout).into(), self.workload.request(caller));
        let outcome = match self.stop.run_until_cancelled(attempt).await {
            None => return,
            Some(Ok(outcome)) => outcome,
            Some(Err(_)) => {
                Err(Failure::new("no_answer", format!("none within {}", format_duration(self.request_timeout))))
            }
        };
        let latency = due.elapsed();
        self.recorder.lock().record_request(due - self.start, latency, outcome);

        let _ = timeout(self.request_timeout, self.workload.clean_up_request(caller)).await;
    }

    /// Spawns each request when it is due. This blocks a thread of its own, because tokio's timers would add up to a
    /// millisecond to every latency.
    fn open_loop(self: Arc<Self>, load: Load, max_in_flight: usize, runtime: &Handle) {
        let in_flight = Arc::new(Semaphore::new(max_in_flight));
        // A request that was due before this time is late because of `max_in_flight`, and not because the generator is
        // slow.
        let mut blocked_until = self.start;

        for offset in load.due_times(self.duration) {
            let due = self.start + offset;
            self.block_until(due);

            let mut permit = in_flight.clone().try_acquire_owned().ok();
            if permit.is_none() {
                permit = runtime.block_on(in_flight.clone().acquire_owned()).ok();
                blocked_until = Instant::now();
            }
            if self.stop.is_cancelled() {
                return;
            }

            let was_held_back = due < blocked_until;
            let driver = self.clone();
            let request = async move {
                if was_held_back {
                    driver.recorder.lock().held_back += 1;
                } else {
                    driver.recorder.lock().record_lag(due.elapsed());
                }
                driver.request(due, &mut Caller::default()).await;
                drop(permit);
            };
            self.tasks.spawn_on(request, runtime);
        }
    }

    /// Blocks the thread until `time`, or until the run is stopped.
    fn block_until(&self, time: Instant) {
        while let Some(wait) = time.checked_duration_since(Instant::now())
            && !self.stop.is_cancelled()
        {
            std::thread::sleep(wait.min(STOP_CHECK_INTERVAL));
        }
    }

    /// Makes one caller's requests in turn, with random pauses whose mean is `think`.
    async fn closed_loop(self: Arc<Self>, mut caller: Caller, think: Option<Duration>) {
        // The first pause spreads the callers out. It is at most half of the run, so that each calls at least once.
        let mut pause = think.map(|think| think.min(self.duration / 2).mul_f64(rand::random()));
        loop {
            if let Some(pause) = pause {
                self.stop.run_until_cancelled(sleep(pause)).await;
            }
            self.request(Instant::now(), &mut caller).await;

            pause = think.map(|think| think.mul_f64(rand::random_range(0.0..2.0)));
            let next_due = self.start.elapsed() + pause.unwrap_or_default();
            if next_due >= self.duration || self.stop.is_cancelled() {
                return;
            }
        }
    }

    async fn sample_pool_forever(&self) {
        let interval = self.recorder.lock().interval;
        loop {
            sleep(interval).await;
            let second = self.start.elapsed().as_secs_f64();
            if let Ok(Some(depth)) = timeout(self.request_timeout, self.workload.pool_depth()).await {
                self.recorder.lock().pool_samples.push(PoolDepth { second, ..depth });
            }
        }
    }

    async fn show_progress_forever(&self, show: &dyn Fn(StatusLine)) {
        let mut previous_requests = 0;
        loop {
            sleep(PROGRESS_INTERVAL).await;
            let recorder = self.recorder.lock();
            let requests = recorder.latencies.len();
            let errors = recorder.errors;
            let latency = Latency::of(&recorder.latencies);
            drop(recorder);

            show(StatusLine::Progress(format!(
                "{:>4} s  {requests} requests ({}/s now), {errors} errors; so far p50 {}, p99 {}",
                self.start.elapsed().as_secs(),
                requests - previous_requests,
                format_millis(latency.p50),
                format_millis(latency.p99),
            )));
            previous_requests = requests;
        }
    }

    /// Returns the time over which the rate of a finished run is calculated.
    fn measured_duration(&self, load: &Load) -> Duration {
        let mut elapsed = self.start.elapsed();
        let is_single_burst = matches!(load, Load::Burst { every: None, .. });
        if self.stop.is_cancelled() || is_single_burst {
            return elapsed;
        }
        // Even a server that keeps up answers an open loop's last request one latency after the end.
        if !load.is_closed_loop() {
            let lowest_latency = Duration::from_micros(self.recorder.lock().latencies.min());
            elapsed = elapsed.saturating_sub(lowest_latency);
        }
        // The run lasts its planned time even if its last request finished earlier.
        elapsed.max(self.duration)
    }
}
