//! `sandtree doctor`.

use std::{
    io::{self, Write},
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use sandtree_client::{Client, CommandOptions, CreateOptions, Sandbox, SnapshotOptions};
use sandtree_home::{Engine, Home, emulated};
use sandtree_image::Sources;

use crate::{
    checks::{self, Check, Preflight, Severity},
    config::Configuration,
    daemon::{block_on, client, is_ready, with_deadline},
    fingerprint::Fingerprint,
    system, template,
};

const TRIAL_DEADLINE: Duration = Duration::from_secs(600);
/// On a tmpfs, and on the overlay disk.
const MARKS: [(&str, &str); 2] = [("memory", "/dev/shm/doctor"), ("disk", "/doctor")];
/// As `VerifySnapshotResponse` explains.
const PAGES_THAT_MAY_DIFFER: u64 = 3;

#[derive(Default)]
struct Findings {
    faults: u32,
}

impl Findings {
    fn add(&mut self, check: Check) {
        let word = match check.severity {
            Severity::Good => "ok",
            Severity::Warning => "warning",
            Severity::Fault => "FAULT",
        };
        self.faults += u32::from(check.severity == Severity::Fault);
        let text = check.text.replace(|c: char| c.is_control() && c != '\n', " ").replace('\n', "\n         ");
        // With nobody reading, the exit code and the clean-up still matter.
        let _ = writeln!(io::stdout(), "{word:<8} {:<15} {text}", check.subject);
    }

    /// Runs one step of the trial, and reports its time if it works.
    async fn timed<T>(&mut self, subject: &'static str, step: impl Future<Output = Result<T>>) -> Result<T> {
        let start = Instant::now();
        let value = step.await.with_context(|| format!("{subject} failed"))?;
        self.add(Check::good(subject, format!("{:.2} s", start.elapsed().as_secs_f64())));
        Ok(value)
    }
}

pub fn run(home: &Home, vm: bool) -> Result<ExitCode> {
    let mut findings = Findings::default();
    match system::daemon_for(home) {
        Some(daemon) => {
            findings.add(Check::of("daemon", system::describe(daemon)));
            let text = "only root can check the host, or run the trial; use sudo";
            findings.add(if vm { Check::fault("host", text) } else { Check::warning("host", text) });
        }
        None => examine(home, vm, &mut findings)?,
    }
    Ok(if findings.faults == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn examine(home: &Home, vm: bool, findings: &mut Findings) -> Result<()> {
    let file = home.config_file();
    let (config, text) = match Configuration::of(home) {
        Ok(config) if file.exists() => (config, Ok(file.display().to_string())),
        Ok(config) => (config, Ok(format!("the defaults, as there is no {}", file.display()))),
        Err(error) => (Configuration::default(), Err(error)),
    };
    let is_comparable = text.is_ok() && home.running().is_some();
    findings.add(match Fingerprint::of(home, &config)?.warning(home).filter(|_| is_comparable) {
        Some(warning) => Check::warning("configuration", warning),
        None => Check::of("configuration", text),
    });
    let cache = system::cache(home)?;
    let sources = Sources::from_env()?;

    let preflight = Preflight::new(home, &config.host, &cache, sources);
    checks::all(home, &config, &preflight).into_iter().for_each(|check| findings.add(check));
    // They would only repeat a missing program or folder.
    if findings.faults == 0 {
        preflight.trials().into_iter().for_each(|check| findings.add(check));
    }

    match home.running() {
        None if vm => findings.add(Check::fault("daemon", "not running, and --vm needs it; run `sandtree up`")),
        None => findings.add(Check::good("daemon", "not running; `sandtree up` starts it")),
        Some(engine) => {
            let state = daemon(home, engine);
            let answers = state.is_ok();
            findings.add(Check::of("daemon", state));
            if answers {
                let daemon = block_on(async { Ok(client(home)?.daemon().await?) });
                findings.add(Check::of("free space", daemon.and_then(|it| space(it.free_bytes, it.reserve_bytes))));
            }
            if vm && answers {
                block_on(trial(home, findings))?;
            }
        }
    }
    Ok(())
}

fn daemon(home: &Home, engine: Engine) -> Result<String> {
    if engine == Engine::Emulated {
        emulated::ping(home)?;
    }
    block_on(async {
        ensure!(is_ready(home).await?, "started, but not serving; see {}", home.log_file("daemon").display());
        let client = client(home)?;
        let daemon = client.daemon().await?;
        client.template(template::BASE).await.context("`sandtree up` makes the template that is missing")?;
        let capabilities = daemon.capabilities.unwrap_or_default();
        let runtime = if capabilities.shares_kernel {
            capabilities.version
        } else {
            format!("Firecracker {}", daemon.firecracker_version)
        };
        Ok(format!("{} at {}, {engine}, with {runtime}", daemon.version, client.url()))
    })
}

/// The store's own file system, which may be a pool that is full while the disk around it is not.
fn space(free_bytes: u64, reserve_bytes: u64) -> Result<String> {
    let (free, reserve) = (HumanBytes(free_bytes), HumanBytes(reserve_bytes));
    ensure!(
        free_bytes >= reserve_bytes,
        "the store is full: it has {free} free. Below {reserve}, snapshots and new sandboxes are refused, and below \
         half of that, sandboxes stall. Remove snapshots, sandboxes or templates"
    );
    Ok(format!("{free} in the store"))
}

/// What the trial has made, and must remove however it ends.
#[derive(Default)]
struct Created {
    sandboxes: Vec<Sandbox>,
    snapshots: Vec<String>,
}

async fn trial(home: &Home, findings: &mut Findings) -> Result<()> {
    let (client, mut created) = (client(home)?, Created::default());
    let outcome = tokio::select! {
        outcome = with_deadline(home, TRIAL_DEADLINE, exercise(&client, &mut created, findings)) => outcome,
        _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
    };
    if let Err(error) = outcome {
        findings.add(Check::fault("trial", format!("{error:#}; see {}", home.log_file("daemon").display())));
    }
    let clean_up = async {
        for sandbox in &created.sandboxes {
            sandbox.delete().await.with_context(|| format!("can't remove {}", sandbox.id()))?;
        }
        for snapshot in created.snapshots.iter().rev() {
            client.delete_snapshot(snapshot).await.with_context(|| format!("can't remove {snapshot}"))?;
        }
        Ok("the trial's sandboxes and snapshots are removed".to_owned())
    };
    findings.add(Check::of("clean-up", with_deadline(home, TRIAL_DEADLINE, clean_up).await));
    Ok(())
}

async fn exercise(client: &Client, created: &mut Created, findings: &mut Findings) -> Result<()> {
    let options = CreateOptions::template(template::BASE).label("sandtree", "doctor");
    let sandbox = findings.timed("create", async { Ok(client.create(options).await?) }).await?;
    created.sandboxes.push(sandbox.clone());
    let command = async {
        let result = sandbox.run(CommandOptions::shell("echo $((6 * 7))")).await?;
        ensure!(result.stdout.text() == "42\n", "it printed {:?} and {:?}", result.stdout.text(), result.stderr.text());
        Ok(())
    };
    findings.timed("command", command).await?;

    mark(&sandbox, "before").await?;
    let snapshot =
        findings.timed("snapshot", async { Ok(sandbox.snapshot(SnapshotOptions::default()).await?) }).await?;
    created.snapshots.push(snapshot.id.clone());
    mark(&sandbox, "after").await?;
    let rollback = async {
        sandbox.rollback(&snapshot.id).await?;
        expect(&sandbox, "before").await
    };
    findings.timed("rollback", rollback).await?;

    let fork = async {
        let children = sandbox.fork(1).await?;
        created.sandboxes.extend(children.iter().cloned());
        for child in &children {
            expect(child, "before").await?;
            mark(child, "child").await?;
        }
        expect(&sandbox, "before").await
    };
    findings.timed("fork", fork).await?;

    let verification = async {
        let verification = sandbox.verify_snapshot().await?;
        created.snapshots.extend(verification.snapshot.map(|snapshot| snapshot.id));
        let (differing, compared) = (verification.differing_pages, verification.compared_pages);
        ensure!(
            compared > 0 && differing <= PAGES_THAT_MAY_DIFFER,
            "{differing} of {compared} pages were stored wrongly"
        );
        Ok(())
    };
    findings.timed("memory verification", verification).await
}

async fn mark(sandbox: &Sandbox, text: &'static str) -> Result<()> {
    for (_, path) in MARKS {
        sandbox.files().user("root").write(path, text).await?;
    }
    Ok(())
}

async fn expect(sandbox: &Sandbox, text: &str) -> Result<()> {
    for (place, path) in MARKS {
        let found = sandbox.files().user("root").read(path).await?;
        ensure!(found == text.as_bytes(), "its {place} holds {:?}, not {text:?}", String::from_utf8_lossy(&found));
    }
    Ok(())
}
