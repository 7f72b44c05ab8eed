//! Who makes a request.

use std::{fmt, str::FromStr, time::SystemTime};

use sandtree_common::{Error, Result};
use sandtree_store::{SandboxId, Tenant};
use serde::{Deserialize, Serialize};

/// Each role may do all that the ones before it may.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Viewer,
    User,
    Admin,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        ["viewer", "user", "admin"][self as usize]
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
}

impl Caller {
    /// A caller with no limit on sandbox or time.
    pub fn new(tenant: Tenant, role: Role, subject: impl Into<String>) -> Self {
        Self { tenant, role, subject: subject.into(), sandbox: None, expires: None }
    }

    pub fn is_admin(&self) -> bool {
        self.role == Role::Admin
    }
}
