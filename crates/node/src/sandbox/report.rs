//! What a rollback reports, and its record for a repeat of the request. The record is part of the store's format.

use prost::Message;
use sandtree_common::{Error, Reason, Result};
use sandtree_guest_client::history;
use sandtree_proto::v1::{self, SideEffects};
use sandtree_store::SnapshotId;
use serde::{Deserialize, Serialize};

use crate::model;

/// In hex and with the undone commands, they must fit a request's result.
const RECORDED_EFFECT_BYTES: usize = 16 << 10;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct RollbackReport {
    pub kept: Option<SnapshotId>,
    pub undone: Vec<String>,
    pub side_effects: SideEffects,
}

#[derive(Serialize, Deserialize)]
struct Record {
    kept: Option<SnapshotId>,
    undone: Vec<String>,
    /// The protocol's message, in hex.
    side_effects: String,
}

impl RollbackReport {
    pub(super) fn set_side_effects(&mut self, found: sandtree_net::SideEffects) {
        let connections = found.connections.into_iter().map(|effect| v1::SideEffect {
            host: effect.host,
            port: effect.port.into(),
            count: effect.count,
            last_time: Some(effect.last_time.into()),
        });
        self.side_effects = SideEffects { connections: connections.collect(), truncated: found.truncated };
    }

    pub fn record(&self) -> Result<String> {
        let (all, mut bytes) = (&self.side_effects.connections, 0);
        let fits = all.iter().take_while(|effect| {
            bytes += effect.encoded_len() + 4;
            bytes <= RECORDED_EFFECT_BYTES
        });
        let connections: Vec<_> = fits.cloned().collect();
        let truncated = self.side_effects.truncated || connections.len() < all.len();
        let side_effects = hex::encode(SideEffects { connections, truncated }.encode_to_vec());
        model::encode(&Record { kept: self.kept.clone(), undone: self.undone.clone(), side_effects })
    }

    pub fn from_record(text: &str) -> Result<Self> {
        let Record { kept, undone, side_effects } = model::decode(text)?;
        let side_effects = hex::decode(side_effects).ok().and_then(|bytes| SideEffects::decode(&bytes[..]).ok());
        let side_effects = side_effects.ok_or_else(|| Error::new(Reason::Damaged, "unreadable side effects"))?;
        Ok(Self { kept, undone: history::redacted(&undone), side_effects })
    }
}

#[cfg(test)]
mod tests {
    use sandtree_proto::v1::SideEffect;

    use super::*;

    #[test]
    fn a_record_fits_the_store_and_says_when_it_is_incomplete() {
        let report = |hosts| {
            let effect = SideEffect { host: "h".repeat(253), port: 443, count: 2, last_time: None };
            let side_effects = SideEffects { connections: vec![effect; hosts], truncated: false };
            let undone = vec!["\"".repeat(history::LINE_BYTES); history::KEPT];
            RollbackReport { kept: Some(SnapshotId::random()), undone, side_effects }
        };
        let few = report(3);
        assert_eq!(RollbackReport::from_record(&few.record().unwrap()).unwrap(), few);
        let many = report(1000).record().unwrap();
        assert!(many.len() <= sandtree_store::limits::REQUEST_RESULT_BYTES);
        let read = RollbackReport::from_record(&many).unwrap().side_effects;
        assert!(read.truncated && read.connections.len() > 50);
    }
}
