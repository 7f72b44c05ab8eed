//! A jailed Firecracker that holds no VM yet.

use std::{os::fd::AsFd, sync::Arc};

use sandtree_net::Namespace;
use sandtree_vm::{Launch, Vm, VmId};

use super::{Engine, laps::Laps, uids::Lease};
use crate::{
    error::{Error, Result, blocking},
    guest::Dialer,
    model::Vmm,
};

#[derive(Debug)]
pub struct Jail {
    pub vm: Vm,
    pub vmm: Vmm,
    pub lease: Lease,
    pub namespace: Namespace,
    pub dialer: Arc<Dialer>,
}

impl Jail {
    pub fn new(vm: Vm, vmm: Vmm, lease: Lease, namespace: Namespace) -> Result<Self> {
        Ok(Self { dialer: Dialer::new(vm.vsock())?, vm, vmm, lease, namespace })
    }
}

impl Engine {
    pub(super) async fn start_jail(&self, vmm: Vmm) -> Result<Jail> {
        let (mut laps, lease) = (Laps::start(), self.uids.lease()?);
        let (store, uid, programs) = (self.store.clone(), lease.uid, [vmm.firecracker, vmm.jailer]);
        let namespace = blocking(move || {
            // Only the first use of each since it changed reads it.
            programs.iter().try_for_each(|program| store.verify_blob(program))?;
            Ok::<_, Error>(Namespace::new(uid)?)
        })
        .await?;
        laps.lap("make a namespace");
        let launch = Launch {
            id: VmId(rand::random()),
            uid,
            firecracker: self.store.blob_path(&vmm.firecracker),
            jailer: self.store.blob_path(&vmm.jailer),
            release: vmm.release,
            network_namespace: namespace.as_fd().try_clone_to_owned()?,
        };
        let vm = self.host.start(launch).await?;
        laps.lap("start the jailer");
        laps.finish("jail");
        Jail::new(vm, vmm, lease, namespace)
    }
}
