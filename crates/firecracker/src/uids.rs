//! A user id for each VM, so that one Firecracker can't signal or trace another.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use parking_lot::Mutex;
use sandtree_common::{Error, Reason, Result, bail};

const COUNT: u32 = 1 << 16;

#[derive(Debug)]
pub struct Uids {
    range: Range<u32>,
    leased: Mutex<BTreeSet<u32>>,
}

#[derive(Debug)]
pub struct Lease {
    pub uid: u32,
    uids: Arc<Uids>,
}

impl Uids {
    pub fn new(first: u32) -> Result<Arc<Self>> {
        let allowed = COUNT..=i32::MAX.cast_unsigned() - COUNT;
        if !allowed.contains(&first) {
            bail!(InvalidArgument, "first_uid is {first}: choose {} to {}", allowed.start(), allowed.end());
        }
        Ok(Arc::new(Self { range: first..first + COUNT, leased: Mutex::default() }))
    }

    pub fn lease(self: &Arc<Self>) -> Result<Lease> {
        let mut leased = self.leased.lock();
        let uid = self.range.clone().find(|&uid| leased.insert(uid));
        uid.map(|uid| Lease { uid, uids: self.clone() })
            .ok_or_else(|| Error::new(Reason::HostFull, "every user id for VMs is in use"))
    }

    /// For an adopted VM.
    pub fn reclaim(self: &Arc<Self>, uid: u32) -> Lease {
        self.leased.lock().insert(uid);
        Lease { uid, uids: self.clone() }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.uids.leased.lock().remove(&self.uid);
    }
}
