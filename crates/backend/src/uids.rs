//! Host user ids for each instance, so that one can't signal or trace another.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use parking_lot::Mutex;
use sandtree_common::{Error, Reason, Result, bail};

const COUNT: u32 = 1 << 16;

#[derive(Debug)]
pub struct Uids {
    range: Range<u32>,
    each: usize,
    leased: Mutex<BTreeSet<u32>>,
}

#[derive(Debug)]
pub struct Lease {
    /// The first of its ids.
    pub uid: u32,
    uids: Arc<Uids>,
}

impl Uids {
    /// Each lease is of `each` ids in a row, and there are up to 65,536 leases.
    pub fn new(first: u32, each: u32) -> Result<Arc<Self>> {
        let allowed = COUNT..=i32::MAX.cast_unsigned() - COUNT;
        if !allowed.contains(&first) {
            bail!(InvalidArgument, "first_uid is {first}: choose {} to {}", allowed.start(), allowed.end());
        }
        // Many programs take an id for a signed number.
        let end = first.saturating_add(COUNT.saturating_mul(each)).min(i32::MAX.cast_unsigned() - each + 1);
        Ok(Arc::new(Self { range: first..end, each: each as usize, leased: Mutex::default() }))
    }

    pub fn lease(self: &Arc<Self>) -> Result<Lease> {
        let mut leased = self.leased.lock();
        let uid = self.range.clone().step_by(self.each).find(|&uid| leased.insert(uid));
        uid.map(|uid| Lease { uid, uids: self.clone() })
            .ok_or_else(|| Error::new(Reason::HostFull, "every user id for sandboxes is in use"))
    }

    /// For an adopted instance.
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
