//! Keeps work that nobody waits for off the CPUs while calls need all of them.

use std::time::Duration;

use tokio::sync::watch;

use super::Host;

/// After its start or its snapshot, a guest is taken to need a CPU for this long, for its next command.
const AFTERWARDS: Duration = Duration::from_millis(100);
/// So that a host that is always busy still gets that work done.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// Counts one CPU as busy, until shortly after it is dropped.
pub struct BusyCpu(watch::Sender<usize>, Duration);

impl Drop for BusyCpu {
    fn drop(&mut self) {
        let (busy, afterwards) = (self.0.clone(), tokio::time::sleep(self.1));
        tokio::spawn(futures::FutureExt::map(afterwards, move |()| busy.send_modify(|count| *count -= 1)));
    }
}

impl Host {
    pub fn occupy_cpu(&self) -> BusyCpu {
        self.gc.busy_cpus.send_modify(|count| *count += 1);
        BusyCpu(self.gc.busy_cpus.clone(), self.scale(AFTERWARDS))
    }

    pub fn has_free_cpu(&self) -> bool {
        let cpus = self.quotas.accounts().limits.cpus;
        *self.gc.busy_cpus.borrow() < cpus
    }

    pub async fn wait_for_free_cpu(&self) {
        let (cpus, mut busy) = (self.quotas.accounts().limits.cpus, self.gc.busy_cpus.subscribe());
        let _ = tokio::time::timeout(self.scale(LONGEST_WAIT), busy.wait_for(|&busy| busy < cpus)).await;
    }
}
