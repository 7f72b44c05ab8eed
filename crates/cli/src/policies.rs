//! The flags that `create` and `update` share: when a sandbox goes by itself, and when it takes snapshots.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::value_parser;
use sandtree_client::{
    CheckpointMode, Client, CreateOptions, ExpiryAction, UpdateOptions,
    proto::{CheckpointPolicy, Lifecycle},
};

use crate::args;

#[derive(clap::Args)]
pub struct Policies {
    /// How long it lasts unless renewed, such as 90s, 10m, 2h or 7d; 0 is for ever
    #[arg(long, value_name = "D", value_parser = args::duration)]
    lifetime: Option<Duration>,
    /// What the end of its lifetime does [at first: delete]
    #[arg(long, value_name = "ACTION")]
    after_lifetime: Option<Action>,
    /// How long it lasts when no call uses it; 0 is for ever
    #[arg(long, value_name = "D", value_parser = args::duration)]
    idle_time: Option<Duration>,
    /// What the end of its idle time does [at first: pause]
    #[arg(long, value_name = "ACTION")]
    after_idle: Option<Action>,
    /// While it is paused, calls fail instead of waking it
    #[arg(long)]
    no_wake: bool,
    /// Take a snapshot before each command, or after each that exits with 0
    #[arg(long, value_name = "WHEN")]
    checkpoint: Option<CheckpointWhen>,
    /// How many of those snapshots stay [at first: 10]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    keep: Option<u32>,
}

#[derive(clap::Args)]
pub struct Update {
    id: String,
    #[command(flatten)]
    policies: Policies,
    /// Let calls wake it again
    #[arg(long, conflicts_with = "no_wake")]
    wake: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    Pause,
    Delete,
    PauseThenDelete,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum CheckpointWhen {
    Before,
    AfterSuccess,
    Off,
}

impl From<Action> for ExpiryAction {
    fn from(action: Action) -> Self {
        match action {
            Action::Pause => Self::Pause,
            Action::Delete => Self::Delete,
            Action::PauseThenDelete => Self::PauseThenDelete,
        }
    }
}

impl From<CheckpointWhen> for CheckpointMode {
    fn from(when: CheckpointWhen) -> Self {
        match when {
            CheckpointWhen::Before => Self::BeforeCommand,
            CheckpointWhen::AfterSuccess => Self::AfterSuccess,
            CheckpointWhen::Off => Self::Unspecified,
        }
    }
}

impl Policies {
    pub fn add_to(self, mut options: CreateOptions) -> CreateOptions {
        if let Some(lifetime) = self.lifetime {
            options = options.lifetime(lifetime, self.after_lifetime.map(Into::into).unwrap_or_default());
        }
        if let Some(idle_time) = self.idle_time {
            options = options.idle_time(idle_time, self.after_idle.map(Into::into).unwrap_or_default());
        }
        if let Some(when) = self.checkpoint {
            options = options.checkpoints(when.into(), self.keep.unwrap_or_default());
        }
        if self.no_wake { options.no_wake() } else { options }
    }
}

impl Update {
    /// The daemon replaces a policy whole, so what no flag names is carried over.
    pub async fn run(self, client: &Client) -> Result<()> {
        let sandbox = client.sandbox(&self.id);
        let now = sandbox.info().await?;
        let lifecycle = self.lifecycle(now.lifecycle.unwrap_or_default())?;
        let checkpoints = self.checkpoints(now.checkpoints.unwrap_or_default())?;
        ensure!(lifecycle.is_some() || checkpoints.is_some(), "name what to change; see `sandtree update --help`");
        let options = lifecycle.into_iter().fold(UpdateOptions::default(), UpdateOptions::lifecycle);
        Ok(sandbox.update(checkpoints.into_iter().fold(options, UpdateOptions::checkpoints)).await.map(drop)?)
    }

    /// Nothing if no flag concerns it, since sending a lifecycle starts the lifetime again.
    fn lifecycle(&self, now: Lifecycle) -> Result<Option<Lifecycle>> {
        let Policies { lifetime, after_lifetime, idle_time, after_idle, no_wake, .. } = self.policies;
        if lifetime.or(idle_time).is_none() && after_lifetime.or(after_idle).is_none() && !no_wake && !self.wake {
            return Ok(None);
        }
        let action = |action: Action| ExpiryAction::from(action).into();
        let next = Lifecycle {
            lifetime: lifetime.map(TryInto::try_into).transpose()?.or(now.lifetime),
            after_lifetime: after_lifetime.map_or(now.after_lifetime, action),
            idle_time: idle_time.map(TryInto::try_into).transpose()?.or(now.idle_time),
            after_idle_time: after_idle.map_or(now.after_idle_time, action),
            no_wake: no_wake || (now.no_wake && !self.wake),
        };
        // The daemon forgets an action that has no time.
        let is_set = |time: Option<prost_types::Duration>| time.unwrap_or_default() != Default::default();
        ensure!(after_lifetime.is_none() || is_set(next.lifetime), "--after-lifetime needs a --lifetime");
        ensure!(after_idle.is_none() || is_set(next.idle_time), "--after-idle needs an --idle-time");
        Ok(Some(next))
    }

    fn checkpoints(&self, now: CheckpointPolicy) -> Result<Option<CheckpointPolicy>> {
        let Policies { checkpoint, keep, .. } = self.policies;
        let mode = checkpoint.map_or(now.mode, |when| CheckpointMode::from(when).into());
        let policy = CheckpointPolicy { mode, keep: keep.unwrap_or(now.keep) };
        ensure!(
            keep.is_none() || policy.mode() != CheckpointMode::Unspecified,
            "--keep needs `--checkpoint before` or `--checkpoint after-success`"
        );
        Ok((checkpoint.is_some() || keep.is_some()).then_some(policy))
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::{Cli, Command, sandboxes};

    fn parse(line: &str) -> Result<Cli, clap::Error> {
        Cli::try_parse_from(["sandtree"].into_iter().chain(line.split(' ')))
    }

    fn update(flags: &str) -> Update {
        match parse(&format!("update sb-1 {flags}")).unwrap() {
            Cli::Use(Command::Sandbox(sandboxes::Command::Update(update))) => update,
            _ => panic!("not an update"),
        }
    }

    #[test]
    fn an_update_keeps_what_no_flag_names() {
        let seconds = |seconds| Some(prost_types::Duration { seconds, nanos: 0 });
        let pause = ExpiryAction::Pause.into();
        let now = Lifecycle { lifetime: seconds(60), after_lifetime: pause, no_wake: true, ..Default::default() };
        let after = |flags| update(flags).lifecycle(now).unwrap();
        assert_eq!(after("--idle-time 2m"), Some(Lifecycle { idle_time: seconds(120), ..now }));
        assert_eq!(after("--lifetime 0 --wake"), Some(Lifecycle { lifetime: seconds(0), no_wake: false, ..now }));
        assert_eq!(after("--checkpoint before"), None);

        let now = CheckpointPolicy { mode: CheckpointMode::AfterSuccess.into(), keep: 3 };
        let after = |flags| update(flags).checkpoints(now).unwrap();
        assert_eq!(after("--keep 5"), Some(CheckpointPolicy { keep: 5, ..now }));
        assert_eq!(after("--checkpoint off"), Some(CheckpointPolicy { mode: 0, ..now }));
        assert_eq!(after("--no-wake"), None);
    }

    #[test]
    fn a_flag_that_would_do_nothing_is_refused() {
        for flags in ["--keep 3", "--after-idle delete", "--after-lifetime pause", "--cold", "base --cold"] {
            assert!(parse(&format!("create {flags}")).is_err(), "{flags}");
        }
        assert!(
            parse("create --from a --cold --checkpoint before --keep 3 --lifetime 1h --after-lifetime pause").is_ok()
        );
        assert!(update("--keep 3").checkpoints(CheckpointPolicy::default()).is_err());
        assert!(update("--after-idle delete").lifecycle(Lifecycle::default()).is_err());
    }
}
