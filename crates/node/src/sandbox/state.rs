//! Which request is allowed in which state.

use super::Request;
use crate::model::SandboxState;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Transition {
    Do,
    /// The sandbox is as the request would leave it.
    AlreadyDone,
    WakeFirst,
    /// Only a failed sandbox refuses anything.
    Refuse,
}

pub fn transition(state: &SandboxState, request: &Request) -> Transition {
    use Request::*;
    use SandboxState::*;
    match (state, request) {
        (_, Rollback { .. } | Undo { .. } | Update(_) | Release(_) | Freeze(_) | Delete)
        | (Running(_), Snapshot(_) | ForkPoint | Pause | PauseForMemory)
        | (Paused, Resume | Wake | WakeAfterShortage)
        | (Failed(_), Resume) => Transition::Do,
        (Running(_), Resume | Wake | WakeAfterShortage) | (Paused, Pause | PauseForMemory | ForkPoint) => {
            Transition::AlreadyDone
        }
        (Paused, Snapshot(_)) => Transition::WakeFirst,
        (Failed(_), Snapshot(_) | ForkPoint | Pause | PauseForMemory | Wake | WakeAfterShortage) => Transition::Refuse,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        caller::{Caller, Role},
        model::SnapshotKind,
        sandbox::SnapshotOptions,
        visibility::Visibility,
    };

    fn requests() -> [(&'static str, Request); 8] {
        let visibility = Visibility::of(&Caller::new(Default::default(), Role::User, ""));
        [
            ("snapshot", Request::Snapshot(SnapshotOptions::new(SnapshotKind::Requested))),
            ("fork", Request::ForkPoint),
            ("undo", Request::Undo { visibility, key: None }),
            ("update", Request::Update(Default::default())),
            ("pause", Request::Pause),
            ("resume", Request::Resume),
            ("wake", Request::Wake),
            ("delete", Request::Delete),
        ]
    }

    fn requests_where(state: &SandboxState, wanted: Transition) -> Vec<&'static str> {
        requests().iter().filter(|(_, request)| transition(state, request) == wanted).map(|(name, _)| *name).collect()
    }

    #[test]
    fn a_failed_sandbox_loses_its_unsaved_work_only_when_told_to() {
        let failed = SandboxState::Failed(String::new());
        assert_eq!(requests_where(&failed, Transition::Do), ["undo", "update", "resume", "delete"]);
        assert_eq!(requests_where(&failed, Transition::Refuse), ["snapshot", "fork", "pause", "wake"]);
    }

    #[test]
    fn a_sandbox_that_has_not_failed_takes_every_request() {
        let running = SandboxState::Running(serde_json::from_str(r#"{"id": 1, "uid": 1, "vmm": {}}"#).unwrap());
        assert!(
            [&running, &SandboxState::Paused].iter().all(|state| requests_where(state, Transition::Refuse).is_empty())
        );
        for name in requests_where(&SandboxState::Paused, Transition::WakeFirst) {
            assert!(requests_where(&running, Transition::Do).contains(&name));
        }
    }
}
