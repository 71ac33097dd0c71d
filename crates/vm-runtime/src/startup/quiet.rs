//! Decides when services that have no health check have started.
//!
//! A sandbox goes on from where its template was saved, but its connections to the outside are reset. A service that
//! was saved halfway through its start would do the rest in every sandbox, and a download would break in each.

use std::time::Duration;

use envd_proto::build::Work;
use tokio::time::{Instant, sleep};

use super::{DEFAULT_WAIT, READY_TIMEOUT, StartupLog};
use crate::agent::Agent;
use crate::error::{Error, Result};

/// The time between two readings of the services' work.
const PERIOD: Duration = Duration::from_secs(5);
/// How long callers wait first, so that with one quiet period a service gets as long as a start command does.
pub(super) const HEAD_START: Duration = DEFAULT_WAIT.saturating_sub(PERIOD);
/// 5% of a CPU for one period.
const QUIET_CPU_TIME: Duration = Duration::from_millis(250);
/// Less than this in a period is chatter, such as a heartbeat or a lookup that keeps failing.
const TRANSFER_BYTES: u64 = 64 << 10;
/// How long to wait for a service that never gets quiet. It may be one that always works, or always stays connected.
const MAX_BUSY_TIME: Duration = Duration::from_secs(180);

/// What the services did between two readings.
enum Period {
    Quiet,
    Busy,
    Transferring,
}

impl Period {
    fn between(before: Work, after: Work) -> Self {
        // The sum falls when a container exits, and then says nothing about the others.
        let used = after.cpu_time.checked_sub(before.cpu_time).unwrap_or(Duration::MAX);
        let was_connected = before.outside_connections > 0 || after.outside_connections > 0;
        let moved_data = after.network_bytes.saturating_sub(before.network_bytes) >= TRANSFER_BYTES;
        if was_connected && moved_data {
            Self::Transferring
        } else if was_connected || moved_data || used >= QUIET_CPU_TIME {
            Self::Busy
        } else {
            Self::Quiet
        }
    }
}

/// Waits until the containers of `pids` are quiet, or the whole guest if there are none. `since` is when the wait for
/// these services began. If it is not over ten minutes after that, the error is [`Error::CommandFailed`].
pub(super) async fn wait(
    agent: &Agent,
    pids: &[u32],
    since: Instant,
    log: &dyn StartupLog,
) -> Result<()> {
    let read =
        || async { agent.watch(agent.connect().await?.work(agent.control_key(), pids)).await };
    watch(read, since, log).await
}

async fn watch<F: Future<Output = Result<Work>>>(
    read: impl Fn() -> F,
    since: Instant,
    log: &dyn StartupLog,
) -> Result<()> {
    let mut before = read().await?;
    // A service that downloads usually unpacks or installs next, so each transfer renews its time.
    let mut busy_since = Instant::now();
    loop {
        sleep(PERIOD).await;
        let after = read().await?;
        let seconds = since.elapsed().as_secs();
        match Period::between(before, after) {
            Period::Quiet => return Ok(()),
            Period::Busy if busy_since.elapsed() >= MAX_BUSY_TIME => {
                let state = match after.outside_connections {
                    0 => "is still busy",
                    _ => {
                        "still has a connection to the outside, which each sandbox will find reset,"
                    }
                };
                log.warn(format!(
                    "A service without a health check {state} after {seconds} s, and is taken to have started"
                ));
                return Ok(());
            }
            _ if since.elapsed() >= READY_TIMEOUT => {
                return Err(Error::CommandFailed(format!(
                    "a service without a health check is still transferring data or restarting after {seconds} s"
                )));
            }
            Period::Busy => {}
            Period::Transferring => busy_since = Instant::now(),
        }
        before = after;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[derive(Default)]
    struct Warnings(Mutex<Vec<String>>);

    impl StartupLog for Warnings {
        fn warn(&self, message: String) {
            self.0.lock().unwrap().push(message);
        }
    }

    /// Watches a service that computes, downloads and stays connected, each until that many seconds after its start.
    /// Returns the seconds that the wait took on the paused clock, and its warning or error.
    async fn wait_for(computes: u64, downloads: u64, connected: u64) -> (u64, String) {
        let (start, log) = (Instant::now(), Warnings::default());
        let read = || async {
            let now = start.elapsed().as_secs();
            Ok(Work {
                cpu_time: Duration::from_secs(now.min(computes)) + Duration::from_millis(now),
                network_bytes: now.min(downloads) * 100_000 + now * 100,
                outside_connections: (now < connected.max(downloads)).into(),
            })
        };
        let error = watch(read, start, &log).await.err().map(|error| error.to_string());
        (start.elapsed().as_secs(), error.unwrap_or(log.0.into_inner().unwrap().concat()))
    }

    #[tokio::test(start_paused = true)]
    async fn the_wait_ends_one_period_after_the_work() {
        assert_eq!(wait_for(0, 0, 0).await, (5, String::new()));
        assert_eq!(wait_for(40, 0, 0).await, (45, String::new()));
        assert_eq!(wait_for(0, 0, 40).await, (45, String::new()));
        assert_eq!(wait_for(0, 400, 0).await, (405, String::new()));
        assert_eq!(wait_for(300, 200, 0).await, (305, String::new()));
    }

    #[tokio::test(start_paused = true)]
    async fn endless_work_is_saved_with_a_warning_and_an_endless_download_is_not() {
        let (seconds, said) = wait_for(u64::MAX, 0, 0).await;
        assert!(seconds == 180 && said.contains("still busy after 180 s"), "{seconds} {said}");
        let (seconds, said) = wait_for(0, 0, u64::MAX).await;
        assert!(seconds == 180 && said.contains("will find reset"), "{seconds} {said}");
        let (_, said) = wait_for(0, u64::MAX, 0).await;
        assert!(said.contains("still transferring data or restarting after 600 s"), "{said}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_service_that_has_restarted_gets_its_time_again_within_the_ten_minutes() {
        for (restarted_at, is_saved, ends_at) in [(200, true, 380), (500, false, 600)] {
            let start = Instant::now();
            sleep(Duration::from_secs(restarted_at)).await;
            let computes = || async { Ok(Work { cpu_time: start.elapsed(), ..Work::default() }) };
            let outcome = watch(computes, start, &()).await;
            assert_eq!((outcome.is_ok(), start.elapsed().as_secs()), (is_saved, ends_at));
        }
    }
}
