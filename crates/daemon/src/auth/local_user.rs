//! Callers on a Unix socket who send no token. The kernel says which account they run as.

use std::sync::Arc;

use nix::unistd::{Gid, Group, Uid, User};
use sandtree_common::{Error, Result, blocking};
use sandtree_node::{Caller, Role};
use sandtree_proto::v1::SYSTEM_GROUP;
use sandtree_store::Tenant;
use tokio::sync::OnceCell;

use super::unauthenticated;

/// The other end of one connection.
#[derive(Debug, Clone)]
pub struct LocalUser {
    uid: Uid,
    gid: Gid,
    /// Kept for the connection's life, since the account database may be on another machine.
    admitted: Arc<OnceCell<Caller>>,
}

impl LocalUser {
    pub fn new(uid: u32, gid: u32) -> Self {
        Self { uid: uid.into(), gid: gid.into(), admitted: Arc::default() }
    }

    /// Root and the members of the group are users of the default tenant.
    pub async fn caller(&self) -> Result<Caller> {
        let Self { uid, gid, .. } = *self;
        let look_up = move || {
            let failed = |error| Error::internal(format!("could not read the account database: {error}"));
            let user = User::from_uid(uid).map_err(failed)?;
            admit(uid, gid, user.as_ref(), Group::from_name(SYSTEM_GROUP).map_err(failed)?.as_ref())
        };
        self.admitted.get_or_try_init(|| blocking(look_up)).await.cloned()
    }
}

fn admit(uid: Uid, gid: Gid, user: Option<&User>, group: Option<&Group>) -> Result<Caller> {
    let name = user.map_or_else(|| uid.to_string(), |user| user.name.clone());
    let is_member =
        |group: &Group| group.gid == gid || user.is_some_and(|it| it.gid == group.gid || group.mem.contains(&it.name));
    if uid.is_root() || group.is_some_and(is_member) {
        return Ok(Caller::new(Tenant::default(), Role::User, format!("unix:{name}")));
    }
    let make_group = if group.is_none() { format!("sudo groupadd --system {SYSTEM_GROUP} && ") } else { String::new() };
    Err(unauthenticated(format!(
        "{name} is not in the group {SYSTEM_GROUP}, and sent no token; run `{make_group}sudo usermod -aG {SYSTEM_GROUP} {name}`"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_root_and_members_are_admitted_and_never_as_admins() {
        let root = User::from_uid(0.into()).unwrap().unwrap();
        let user = |name: &str, gid: u32| User { name: name.into(), gid: gid.into(), ..root.clone() };
        let group = Group { mem: vec!["listed".into()], ..Group::from_gid(0.into()).unwrap().unwrap() };
        let group = Group { gid: 900.into(), ..group };
        for (uid, gid, user, subject) in [
            (0, 0, Some(user("root", 0)), Some("unix:root")),
            (1000, 1000, Some(user("listed", 1000)), Some("unix:listed")),
            (1000, 1000, Some(user("primary", 900)), Some("unix:primary")),
            (1000, 900, None, Some("unix:1000")),
            (1000, 0, Some(user("other", 0)), None),
            (1000, 1000, None, None),
        ] {
            let caller = admit(uid.into(), gid.into(), user.as_ref(), Some(&group)).ok();
            let found = caller.as_ref().map(|caller| (&*caller.subject, caller.role, caller.tenant.as_str()));
            assert_eq!(found, subject.map(|subject| (subject, Role::User, "default")));
        }
        let refusal = admit(1000.into(), 900.into(), Some(&user("listed", 900)), None).unwrap_err();
        assert!(refusal.message.contains("groupadd --system sandtree && sudo usermod -aG sandtree listed"));
    }
}
