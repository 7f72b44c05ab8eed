//! Which order is allowed in which state.

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum State {
    Running,
    Paused,
    Failed,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Action {
    Snapshot,
    ForkPoint,
    Rollback,
    /// Leaves the sandbox in its state.
    Update,
    Pause,
    Resume,
    Wake,
    Delete,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Verdict {
    Do,
    /// The sandbox is as the order would leave it.
    AlreadyDone,
    WakeFirst,
    /// Only a failed sandbox refuses anything.
    Refuse,
}

pub fn admit(state: State, action: Action) -> Verdict {
    use {Action::*, State::*};
    match (state, action) {
        (_, Rollback | Update | Delete)
        | (Running, Snapshot | ForkPoint | Pause)
        | (Paused, Resume | Wake)
        | (Failed, Resume) => Verdict::Do,
        (Running, Resume | Wake) | (Paused, Pause | ForkPoint) => Verdict::AlreadyDone,
        (Paused, Snapshot) => Verdict::WakeFirst,
        (Failed, Snapshot | ForkPoint | Pause | Wake) => Verdict::Refuse,
    }
}

#[cfg(test)]
mod tests {
    use super::{Action::*, State::*, *};

    const ACTIONS: [Action; 8] = [Snapshot, ForkPoint, Rollback, Update, Pause, Resume, Wake, Delete];

    fn actions_where(state: State, verdict: Verdict) -> Vec<Action> {
        ACTIONS.into_iter().filter(|&action| admit(state, action) == verdict).collect()
    }

    #[test]
    fn a_failed_sandbox_loses_its_unsaved_work_only_when_told_to() {
        assert_eq!(actions_where(Failed, Verdict::Do), [Rollback, Update, Resume, Delete]);
        assert_eq!(actions_where(Failed, Verdict::Refuse), [Snapshot, ForkPoint, Pause, Wake]);
    }

    #[test]
    fn a_sandbox_that_has_not_failed_takes_every_order() {
        assert_eq!([Running, Paused].map(|state| actions_where(state, Verdict::Refuse)), [[], []]);
        for action in actions_where(Paused, Verdict::WakeFirst) {
            assert_eq!(admit(Running, action), Verdict::Do);
        }
    }
}
