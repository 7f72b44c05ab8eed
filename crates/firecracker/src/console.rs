//! Reads from a VM's console why the VM ended.

use sandtree_backend::CrashCause;

use crate::process::Ending;

/// Who ended a VM, and how. It quotes the kernel's panic, after the guest agent's last message if there is one.
pub fn diagnose(ending: &Ending, console: &str) -> (CrashCause, String) {
    // Each change of the sandbox's state starts a line so, and what is before the last belongs to another VM.
    let lines = || console.lines().rev().take_while(|line| !line.starts_with("sandtree: "));
    let says = |phrases: &[&str]| lines().any(|line| phrases.iter().any(|phrase| line.contains(phrase)));
    let was_reset = match ending {
        Ending::GuestReset => true,
        Ending::Unknown => says(&["Kernel panic", "reboot: ", "sysrq: Resetting"]),
        Ending::Host(_) => false,
    };
    // The guest agent is the guest's init, and it is ours.
    let agent_failed = says(&["Attempted to kill init", "sandtree-guest: the agent panicked"]);
    let mut quoted: Vec<_> =
        lines().filter(|line| line.contains("Kernel panic") || line.contains("sandtree-guest")).take(2).collect();
    quoted.reverse();
    let quotes: String = quoted.iter().map(|line| format!("; its console says {:?}", line.trim())).collect();
    let (cause, ending) = match was_reset {
        true => (if agent_failed { CrashCause::Host } else { CrashCause::Guest }, &Ending::GuestReset),
        false => (CrashCause::Host, ending),
    };
    (cause, format!("{ending}{quotes}"))
}

#[cfg(test)]
mod tests {
    use super::{CrashCause::*, *};

    #[test]
    fn a_guest_is_blamed_only_for_a_reset_that_its_agent_did_not_cause() {
        let (panic, killed) = ("Kernel panic - not syncing: sysrq triggered crash\n", Ending::Host("killed".into()));
        let earlier_panic = format!("{panic}sandtree: rolled back\n");
        for (ending, console, cause) in [
            (Ending::GuestReset, "", Guest),
            (Ending::GuestReset, panic, Guest),
            (Ending::GuestReset, "Kernel panic - not syncing: Attempted to kill init!\n", Host),
            (Ending::GuestReset, "sandtree-guest: the agent panicked\n", Host),
            (Ending::Unknown, panic, Guest),
            (Ending::Unknown, &earlier_panic, Host),
            (killed, panic, Host),
        ] {
            assert_eq!(diagnose(&ending, console).0, cause, "{ending}: {console}");
        }
    }
}
