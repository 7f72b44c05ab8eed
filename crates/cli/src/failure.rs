//! How an error ends the program: its causes, what to do about it, and the exit code.

use std::process::ExitCode;

use anyhow::{Error, Result};
use sandtree_client::ErrorReason;

use crate::print::{self, OutputClosed};

/// The exit code for our own failures, where the others belong to a command in a sandbox.
pub const OWN_FAILURE: u8 = 125;
/// As if SIGPIPE had ended us.
const OUTPUT_CLOSED: u8 = 141;

pub fn exit(error: &Error, relays_exit_code: bool) -> ExitCode {
    if error.is::<OutputClosed>() {
        return OUTPUT_CLOSED.into();
    }
    report(error);
    ExitCode::from(match reason(error) {
        _ if !relays_exit_code => 1,
        ErrorReason::ProgramNotFound => 127,
        ErrorReason::ProgramNotExecutable => 126,
        _ => OWN_FAILURE,
    })
}

pub fn report(error: &Error) {
    match advice(reason(error)) {
        Some(advice) => print::note(format_args!("{}\n{advice}", causes(error))),
        None => print::note(causes(error)),
    }
}

/// Does `action` for every item even if some fail, as `rm` does.
pub async fn for_each<T>(items: &[T], action: impl AsyncFn(&T) -> Result<()>) -> ExitCode {
    let mut code = ExitCode::SUCCESS;
    for item in items {
        if let Err(error) = action(item).await {
            report(&error);
            code = ExitCode::FAILURE;
        }
    }
    code
}

/// For what was found by a listing, and may have gone by itself since.
pub fn ignore_not_found(result: sandtree_client::Result<()>) -> sandtree_client::Result<()> {
    match result {
        Err(error) if matches!(error.reason(), ErrorReason::SandboxNotFound | ErrorReason::SnapshotNotFound) => Ok(()),
        result => result,
    }
}

pub fn reason(error: &Error) -> ErrorReason {
    let from_client = error.chain().find_map(|cause| cause.downcast_ref::<sandtree_client::Error>());
    from_client.map(sandtree_client::Error::reason).unwrap_or_default()
}

/// Some libraries' errors repeat their source's text.
pub fn causes(error: &Error) -> String {
    error
        .chain()
        .skip(1)
        .map(ToString::to_string)
        .fold(error.to_string(), |text, cause| if text.ends_with(&cause) { text } else { format!("{text}: {cause}") })
}

fn advice(reason: ErrorReason) -> Option<&'static str> {
    Some(match reason {
        ErrorReason::Unauthenticated if std::env::var_os("SANDTREE_TOKEN").is_some() => {
            "Check SANDTREE_TOKEN, or unset it to use the token from `sandtree up`."
        }
        ErrorReason::PermissionDenied => "`sandtree tokens whoami` shows your role.",
        ErrorReason::QuotaExceeded => "`sandtree usage` shows the tenant's quotas, and what it holds.",
        ErrorReason::TenantNotFound if std::env::var_os("SANDTREE_TENANT").is_some() => {
            "Check SANDTREE_TENANT. With that unset, `sandtree tenants ls` lists the tenants."
        }
        ErrorReason::TenantNotFound => "`sandtree tenants ls` lists the tenants.",
        ErrorReason::TokenNotFound => "`sandtree tokens ls` lists the tokens.",
        ErrorReason::SecretNotFound => "`sandtree secrets ls` lists the secrets.",
        ErrorReason::ContextNotFound => "`sandtree contexts ls ID` lists the contexts.",
        ErrorReason::SandboxNotFound => "`sandtree ls` lists the sandboxes.",
        ErrorReason::SnapshotNotFound => "`sandtree snapshots ls` lists the snapshots.",
        ErrorReason::TemplateNotFound => "`sandtree templates ls` lists the templates.",
        ErrorReason::CommandNotFound => "`sandtree commands ls ID` lists the commands since the last rollback.",
        ErrorReason::FilePermission => "To act as another user, add `--user root`.",
        ErrorReason::FolderNotEmpty => "`sandtree files rm -r` removes a folder with all that is in it.",
        ErrorReason::NoSpace => "Remove files in the sandbox, or create one with a larger `--disk`.",
        ErrorReason::GuestExhausted => "End some commands with `sandtree commands kill`, or roll the sandbox back.",
        ErrorReason::SandboxFailed | ErrorReason::GuestUnresponsive => {
            "`sandtree logs ID` shows its console, `sandtree resume ID` boots it on its files, and \
             `sandtree rollback ID SNAPSHOT` goes back to a snapshot."
        }
        ErrorReason::HostFull => {
            "Pause or remove sandboxes to free memory. Remove snapshots or run `sandtree prune` to free disk space.\n\
             `--max-wait` sets how long `create` and `fork` wait for memory."
        }
        ErrorReason::Incompatible => "`sandtree create --from SNAPSHOT --cold` boots its files.",
        ErrorReason::ProcessNotSaved => {
            "The sandbox runs on. End that process, or run `sandtree snapshot ID --files-only`."
        }
        ErrorReason::ShuttingDown => "Run `sandtree up` once it has stopped.",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_is_said_once() {
        let error = anyhow::anyhow!("no space").context("can't write: no space").context("can't copy");
        assert_eq!(causes(&error), "can't copy: can't write: no space");
    }
}
