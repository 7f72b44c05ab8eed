//! Calls to this home's own daemon, from code that is not async.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use sandtree_client::{Client, Code};
use sandtree_home::{Engine, Home, emulated};

use crate::native;

const READY_DEADLINE: Duration = Duration::from_secs(300);

/// A client of this home's own daemon, wherever `SANDTREE_URL` points.
pub fn client(home: &Home) -> Result<Client> {
    Ok(Client::new(sandtree_client::Config::from_home(home.root())?)?)
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// Runs calls to this home's daemon. An emulated host that freezes under them is reported as such, and not waited for.
pub async fn with_deadline<T>(home: &Home, deadline: Duration, calls: impl Future<Output = Result<T>>) -> Result<T> {
    let watch = async {
        while home.running() == Some(Engine::Emulated) {
            tokio::time::sleep(Duration::from_secs(5)).await;
            let home = home.clone();
            tokio::task::spawn_blocking(move || emulated::ping(&home)).await??;
        }
        std::future::pending().await
    };
    tokio::select! {
        result = calls => result,
        result = watch => result,
        () = tokio::time::sleep(deadline) => bail!("the daemon did not answer in {} s", deadline.as_secs()),
    }
}

pub fn wait_until_ready(home: &Home, engine: Engine) -> Result<()> {
    let start = Instant::now();
    loop {
        let restarts = match engine {
            Engine::Emulated => emulated::ping(home)?,
            Engine::Native | Engine::Container => native::restarts(home),
        };
        if block_on(is_ready(home))? {
            return Ok(());
        }
        if restarts.is_crash_looping() || home.running().is_none() {
            bail!("the daemon fails as it starts{}", home.log_tails());
        }
        if start.elapsed() > READY_DEADLINE {
            bail!("the daemon is not ready after {} s{}", READY_DEADLINE.as_secs(), home.log_tails());
        }
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// Asks once. The call with the token shows that the daemon on the port is this home's.
pub async fn is_ready(home: &Home) -> Result<bool> {
    let client = client(home)?;
    let ask = async { Ok::<_, sandtree_client::Error>(client.health().await? && client.daemon().await.map(|_| true)?) };
    match tokio::time::timeout(Duration::from_secs(10), ask).await {
        Ok(Err(error)) if error.code() == Code::Unauthenticated => Err(error.into()),
        answer => Ok(matches!(answer, Ok(Ok(true)))),
    }
}
