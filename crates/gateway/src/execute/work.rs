//! Carries out one execution: waits its turn, gets a sandbox, runs the cell, and measures it.

use std::time::{Duration, Instant, SystemTime};

use sandtree_client::{
    AuditFilter, AuditKind, AuditOutcome, CellEvent, CellStatus, Client, CodeOptions, CreateOptions, ErrorReason,
    ExpiryAction, Sandbox, SandboxFilter, StatsFilter, proto,
};

use super::{
    model::{EventType, Execution, Metrics, Run, SecurityEvent, Status},
    registry::Entry,
};
use crate::{
    failure::{Failure, Result, unless},
    limits::{QUEUE_WAIT, SESSION_IDLE, STREAM_BYTES},
};

/// Its value is "run" or "session".
const LABEL: &str = "sandtree.execute";
const CUT: &str = "\n[the rest of this output was dropped, since there was too much]\n";
const REFUSALS: u32 = 100;
const QUOTA_TRIES: u32 = 60;

pub enum Target {
    Fresh,
    NewSession,
    Session(Sandbox),
}

/// A session's id is its sandbox's.
pub async fn session(client: &Client, id: &str) -> Result<Sandbox> {
    let sandbox = client.sandbox(id);
    match sandbox.info().await {
        Ok(info) if info.labels.get(LABEL).is_some_and(|kind| kind == "session") => Ok(sandbox),
        Err(error) if error.fault() != sandtree_client::Fault::Caller => Err(error.into()),
        _ => Err(Failure::not_found("there is no such session")),
    }
}

pub async fn execute(client: &Client, entry: &Entry, run: &Run, target: Target) {
    let (is_fresh, is_new) = (matches!(target, Target::Fresh), !matches!(target, Target::Session(_)));
    let admitted = async {
        let permit = entry.permits.acquire().await;
        Ok::<_, Failure>((
            permit,
            if let Target::Session(sandbox) = target { sandbox } else { create(client, run, is_fresh).await? },
        ))
    };
    let queued = async {
        tokio::select! {
            biased;
            () = entry.cancel.cancelled() => {}
            () = tokio::time::sleep(QUEUE_WAIT) => {}
        }
    };
    let outcome = tokio::select! {
        admitted = admitted => match admitted {
            Ok((_permit, sandbox)) => {
                entry.state.send_modify(|execution| execution.session_id = (!is_fresh).then(|| sandbox.id().into()));
                let ran = run_cell(client, entry, run, &sandbox, is_fresh).await;
                if is_fresh || is_new && ran.is_err() {
                    entry.state.send_modify(|execution| execution.session_id = None);
                    // Its idle time ends it otherwise.
                    let _ = sandbox.delete().await;
                }
                ran
            }
            Err(failure) => Err(failure),
        },
        () = queued => Err(Failure::too_many(format!("there was no room for it within {} s", QUEUE_WAIT.as_secs()))),
    };
    entry.state.send_modify(|execution| {
        execution.status = outcome.unwrap_or_else(|failure| {
            execution.error = Some(failure.message);
            Status::Failed
        });
        if entry.cancel.is_cancelled() && execution.status == Status::Failed {
            (execution.status, execution.error) = (Status::Cancelled, Some("it was cancelled".into()));
        }
    });
}

/// The daemon makes no sandbox for a call that is dropped.
async fn create(client: &Client, run: &Run, is_fresh: bool) -> Result<Sandbox> {
    let options = (CreateOptions::template(run.language.template())
        .cpus(run.limits.cpu_cores)
        .memory_mib(run.limits.memory_mib()))
    .label(LABEL, if is_fresh { "run" } else { "session" })
    .idle_time(SESSION_IDLE, ExpiryAction::Delete)
    .max_wait(QUEUE_WAIT);
    // A quota is waited out for as long as other executions hold sandboxes. One that is still being made is in no list.
    let mut tries_left = QUOTA_TRIES;
    loop {
        match client.create(options.clone()).await {
            Err(error) if error.reason() == ErrorReason::QuotaExceeded && tries_left > 0 => {
                let is_alone = client.sandboxes(SandboxFilter::default().label(LABEL, "run")).await?.is_empty();
                tries_left = if is_alone { tries_left - 1 } else { QUOTA_TRIES };
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            created => return Ok(created?),
        }
    }
}

async fn run_cell(client: &Client, entry: &Entry, run: &Run, sandbox: &Sandbox, is_fresh: bool) -> Result<Status> {
    let options = CodeOptions::new(&run.code)
        .language(run.language.name())
        .stdin(run.stdin.clone())
        .timeout(run.limits.timeout());
    let (started, (before, since)) = (Instant::now(), stats(client, sandbox).await?);
    let mut cell = sandbox.stream_code(if is_fresh { options.env("SANDTREE_SCRIPT", "1") } else { options }).await?;
    let mut is_cancelled = false;
    let end = loop {
        let event = tokio::select! {
            event = cell.next() => event?,
            () = entry.cancel.cancelled(), if !is_cancelled => {
                if is_fresh {
                    return Ok(Status::Failed);
                }
                is_cancelled = true;
                // It may have ended meanwhile.
                let _ = cell.interrupt().await;
                continue;
            }
        };
        match event.ok_or_else(|| Failure::invalid("the cell stopped with no end"))? {
            CellEvent::Ended(end) => break end,
            event if run.capture_output => entry.state.send_modify(|execution| execution.take(event)),
            _ => {}
        }
    };
    let ((after, _), elapsed) = (stats(client, sandbox).await?, started.elapsed());
    let cpu =
        |stats: &proto::SandboxStats| stats.cpu_time.and_then(|time| Duration::try_from(time).ok()).unwrap_or_default();
    let metrics = Metrics {
        execution_time_ms: tenths(
            end.duration.and_then(|time| Duration::try_from(time).ok()).unwrap_or(elapsed).as_secs_f64() * 1e3,
        ),
        memory_used_mb: tenths(after.memory_bytes as f64 / f64::from(1 << 20)),
        cpu_usage_percent: tenths(cpu(&after).saturating_sub(cpu(&before)).div_duration_f64(elapsed) * 100.0),
    };
    let refused = AuditFilter::default()
        .sandbox(sandbox.id())
        .kind(AuditKind::Connection)
        .outcome(AuditOutcome::Refused)
        .limit(REFUSALS);
    let refused = client.audit(refused.since(since)).await?;
    entry.state.send_modify(|execution| {
        let attempts = refused.iter().filter(|it| it.kind() == AuditKind::Connection);
        attempts.for_each(|it| {
            execution.note(EventType::ConnectionRefused, format!("{} {}: {}", it.action, it.target, it.result))
        });
        execution.conclude(&end, run, metrics);
    });
    Ok(match end.status() {
        CellStatus::Ok => Status::Completed,
        CellStatus::TimedOut => Status::Timeout,
        _ => Status::Failed,
    })
}

fn tenths(number: f64) -> f64 {
    (number * 10.0).round() / 10.0
}

/// With the time by the daemon's clock, which dates the audit log. An emulated host's is not ours.
async fn stats(client: &Client, sandbox: &Sandbox) -> Result<(proto::SandboxStats, SystemTime)> {
    let found = unless(ErrorReason::SandboxNotFound, client.stats(StatsFilter::default().sandbox(sandbox.id())).await)?;
    let mut found = found.unwrap_or_default();
    let time = found.time.and_then(|time| time.try_into().ok()).unwrap_or(SystemTime::UNIX_EPOCH);
    Ok((found.stats.pop().unwrap_or_default(), time))
}

impl Execution {
    fn note(&mut self, r#type: EventType, detail: String) {
        if !self.security_events.iter().any(|event| event.r#type == r#type && event.detail == detail) {
            self.security_events.push(SecurityEvent { r#type, detail });
        }
    }

    fn take(&mut self, event: CellEvent) {
        let (kept, text) = match event {
            CellEvent::Stdout(text) => (&mut self.stdout, text),
            CellEvent::Stderr(text) => (&mut self.stderr, text),
            CellEvent::Result(result) if result.main => (self.result.insert(String::new()), result.text),
            _ => return,
        };
        // Past the limit, it already ends with `CUT`.
        let Some(room) = STREAM_BYTES.checked_sub(kept.len()) else { return };
        kept.push_str(&text[..text.floor_char_boundary(room)]);
        if text.len() > room {
            kept.push_str(CUT);
            self.truncated = true;
            self.note(EventType::OutputLimit, format!("a stream keeps its first {STREAM_BYTES} bytes"));
        }
    }

    fn conclude(&mut self, end: &proto::CellEnd, run: &Run, metrics: Metrics) {
        (self.exit_code, self.metrics) = (Some(end.exit_code), metrics);
        let Some(error) = &end.error else { return };
        let words = format!("{}: {}", error.name, error.message);
        self.error = Some(words[..words.floor_char_boundary(2000)].into());
        if run.capture_output {
            self.take(CellEvent::Stderr(error.traceback.clone()));
        }
        if end.status() == CellStatus::TimedOut {
            self.note(EventType::TimeLimit, format!("the limit is {} s", run.limits.timeout_seconds));
        } else if end.exit_code == 128 + 9 || error.name.ends_with("MemoryError") {
            self.note(EventType::MemoryLimit, "it ran out of memory, or was killed as it would be for that".into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_past_its_limit_ends_with_a_line_that_says_so_and_the_result_is_kept() {
        let (mut execution, start) = (Execution::default(), "a".repeat(STREAM_BYTES - 1));
        execution.take(CellEvent::Stderr("b".repeat(STREAM_BYTES)));
        execution.take(CellEvent::Stdout(start.clone()));
        assert!(!execution.truncated);
        // The last would fit in what the one before left free.
        ["é", "c"].into_iter().for_each(|text| execution.take(CellEvent::Stdout(text.into())));
        execution.take(CellEvent::Result(proto::CodeResult { main: true, text: "42".into(), ..Default::default() }));
        assert!(execution.truncated && execution.stdout == start + CUT);
        assert_eq!((execution.stderr.len(), execution.result.as_deref()), (STREAM_BYTES, Some("42")));
    }
}
