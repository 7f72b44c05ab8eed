//! Users and groups, from `passwd` and `group` alone: NSS would load libraries from the image.

use std::{io, path::Path};

use rustix::fs::OFlags;

use crate::{
    failure::{Reason, Result, failure, os_failure},
    sys,
};

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_GROUPS: usize = 65536;

#[derive(Debug, PartialEq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
    pub shell: String,
}

/// The two files as they were at one moment.
pub struct UserDatabase {
    passwd: String,
    group: String,
}

impl UserDatabase {
    pub fn load(etc: &Path) -> Result<Self> {
        Ok(Self { passwd: read(&etc.join("passwd"))?, group: read(&etc.join("group"))? })
    }

    /// Looks up `NAME`, `UID`, `NAME:GROUP` or `UID:GID`. Numbers and `root` need no entry.
    pub fn user(&self, spec: &str) -> Result<User> {
        let (name, group) = spec.split_once(':').unwrap_or((spec, ""));
        let name = if name.is_empty() { "root" } else { name };
        let number = id(name).or((name == "root").then_some(0));
        let mut user = (self.users().find(|user| user.name == name))
            .or_else(|| self.users().find(|user| Some(user.uid) == number))
            .or_else(|| number.map(unlisted))
            .ok_or_else(|| failure(Reason::UserNotFound, format!("the sandbox has no user {name:?}")))?;
        if !group.is_empty() {
            user.gid = self.gid(group)?;
        }
        let listed = self.groups().filter(|(_, _, members)| members.split(',').any(|member| member == user.name));
        user.groups = std::iter::once(user.gid).chain(listed.map(|(_, gid, _)| gid)).take(MAX_GROUPS).collect();
        user.groups.sort_unstable();
        user.groups.dedup();
        Ok(user)
    }

    pub fn gid(&self, name: &str) -> Result<u32> {
        (self.groups().find(|group| group.0 == name).map(|group| group.1))
            .or(id(name))
            .or((name == "root").then_some(0))
            .ok_or_else(|| failure(Reason::UserNotFound, format!("the sandbox has no group {name:?}")))
    }

    pub fn user_name(&self, uid: u32) -> Option<&str> {
        records(&self.passwd).find(|[_, _, number, ..]| id(number) == Some(uid)).map(|[name, ..]| name)
    }

    pub fn group_name(&self, gid: u32) -> Option<&str> {
        self.groups().find(|group| group.1 == gid).map(|group| group.0)
    }

    fn users(&self) -> impl Iterator<Item = User> {
        records(&self.passwd).filter_map(|[name, _, uid, gid, _, home, shell]| {
            Some(User {
                name: name.into(),
                uid: id(uid)?,
                gid: id(gid)?,
                groups: Vec::new(),
                home: if home.is_empty() { "/" } else { home }.into(),
                shell: if shell.is_empty() { "/bin/sh" } else { shell }.into(),
            })
        })
    }

    fn groups(&self) -> impl Iterator<Item = (&str, u32, &str)> {
        records(&self.group).filter_map(|[name, _, gid, members, ..]| Some((name, id(gid)?, members)))
    }
}

fn unlisted(uid: u32) -> User {
    let (name, home) = if uid == 0 { ("root".into(), "/root") } else { (uid.to_string(), "/") };
    User { name, uid, gid: uid, groups: Vec::new(), home: home.into(), shell: "/bin/sh".into() }
}

/// To the kernel, an id of -1 means "leave it", which would leave root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

fn records(text: &str) -> impl Iterator<Item = [&str; 7]> {
    text.lines().filter(|line| !line.starts_with('#') && !line.contains('\0')).map(|line| {
        let mut fields = line.split(':');
        std::array::from_fn(|_| fields.next().unwrap_or(""))
    })
}

/// A missing or ruined file lists nobody, so that root can still come and repair it.
fn read(path: &Path) -> Result<String> {
    match sys::open_regular(path, OFlags::RDONLY).and_then(|file| sys::read_start(&file, MAX_FILE_BYTES)) {
        Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        Err(error) if exhausted(&error) => Err(os_failure(Reason::GuestExhausted, path.display(), error)),
        Err(_) => Ok(String::new()),
    }
}

fn exhausted(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EMFILE | libc::ENFILE))
}
