//! What the gate finds out about a call.

use std::{fmt, str::FromStr, time::SystemTime};

use sandtree_store::{SandboxId, Tenant};
use serde::{Deserialize, Serialize};

use crate::{
    admission::Patience,
    error::{Error, Result},
};

/// Each role may do all that the ones before it may.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Viewer,
    User,
    Admin,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Viewer => "viewer",
            Self::User => "user",
            Self::Admin => "admin",
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Role {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = [Self::Viewer, Self::User, Self::Admin].into_iter().find(|role| role.as_str() == text);
        found.ok_or_else(|| Error::invalid("a role is `admin`, `user` or `viewer`"))
    }
}

/// In the extensions of every request that the gate lets in.
#[derive(Debug, Clone)]
pub struct Caller {
    /// The tenant that the call acts in: the token's, or the one that an admin named.
    pub tenant: Tenant,
    pub role: Role,
    /// A token's id, `jwt:` and a JWT's subject, `unix:` and an account's name, or `operator` for the token in the home.
    pub subject: String,
    /// The only sandbox that it may use.
    pub sandbox: Option<SandboxId>,
    /// When its token ends.
    pub expires: Option<SystemTime>,
    /// How long this call can wait for room on the host.
    pub patience: Patience,
}

/// What requests and connections are counted against.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Account {
    pub tenant: Tenant,
    pub class: Class,
}

/// Each is counted apart, so that what a tenant hands to others can't lock the tenant out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Class {
    User,
    /// Viewers, and tokens for one sandbox.
    Limited,
    Preview,
}

impl Caller {
    /// A caller with no limit on sandbox or time.
    pub fn new(tenant: Tenant, role: Role, subject: impl Into<String>) -> Self {
        Self { tenant, role, subject: subject.into(), sandbox: None, expires: None, patience: Patience::default() }
    }

    pub fn is_admin(&self) -> bool {
        self.role == Role::Admin
    }

    /// An admin has none, since the operator must get through to a tenant that is flooding the daemon.
    pub(super) fn account(&self) -> Option<Account> {
        let class = if self.role == Role::Viewer || self.sandbox.is_some() { Class::Limited } else { Class::User };
        (!self.is_admin()).then(|| Account { tenant: self.tenant.clone(), class })
    }
}
