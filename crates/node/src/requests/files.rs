//! File calls, in a sandbox or in a snapshot.

use std::sync::Arc;

use sandtree_common::{Error, Result, bail};
use sandtree_guest_client::{FileCall, wire::file_work};
use sandtree_proto::v1::FileRef;

use super::{RequestContext, SandboxHandle};
use crate::{model::Defaults, snapshots::Inspector};

/// A file call, with what keeps its sandbox awake or its snapshot's guest running.
pub struct FileTransfer {
    pub call: FileCall,
    sandbox: Option<SandboxHandle>,
    _inspector: Option<Arc<Inspector>>,
}

impl FileTransfer {
    /// Runs `work` on the call, and wakes the sandbox if it is paused meanwhile.
    pub async fn run<T>(&mut self, work: impl AsyncFnOnce(&mut FileCall) -> Result<T>) -> Result<T> {
        match &self.sandbox {
            Some(sandbox) => sandbox.awake(work(&mut self.call)).await,
            None => work(&mut self.call).await,
        }
    }
}

fn absolute(defaults: &Defaults, path: &str) -> Result<String> {
    if path.is_empty() {
        return Err(Error::invalid("the path is empty; \".\" is the default folder"));
    }
    defaults.resolve(path)
}

impl RequestContext {
    pub async fn file_call(&self, file: FileRef, mut kind: file_work::Kind) -> Result<FileTransfer> {
        use file_work::Kind::*;
        self.audit.detail(&file.path);
        let only_reads = matches!(kind, Read(_) | Stat(_) | List(_) | Pack(_));
        let mut resolve = |defaults: &Defaults| {
            let path = absolute(defaults, &file.path)?;
            self.audit.detail(&path);
            if let Move(to) = &mut kind {
                to.destination = absolute(defaults, &to.destination)?;
                self.audit.detail(format!("{path} to {}", to.destination));
            }
            Ok::<_, Error>((defaults.user_or(file.user.clone())?, path))
        };
        if file.snapshot.is_empty() {
            let sandbox = self.using(&file.sandbox_id)?;
            let (user, path) = resolve(&sandbox.defaults())?;
            let call = FileCall::start(sandbox.link().await?, user, path, kind);
            return Ok(FileTransfer { call, sandbox: Some(sandbox), _inspector: None });
        }
        if !file.sandbox_id.is_empty() || !only_reads {
            bail!(InvalidArgument, "a snapshot's files can only be read, and by a call that names no sandbox");
        }
        let inspector = self.node.inspectors.open(&self.caller.tenant, self.snapshot(&file.snapshot).await?).await?;
        let (user, path) = resolve(&inspector.profile.defaults)?;
        let call = FileCall::start(inspector.link.clone(), user, path, kind);
        Ok(FileTransfer { call, sandbox: None, _inspector: Some(inspector) })
    }
}
