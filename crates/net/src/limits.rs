//! The limits on policies, secrets, and what one sandbox may ask of the proxy.

use std::time::Duration;

pub const RULES: usize = 256;
pub const POLICY_SECRETS: usize = 32;
pub const SECRET_HOSTS: usize = 32;
pub const SECRET_BYTES: usize = 8192;
pub const HEADER_NAME_BYTES: usize = 128;

pub const CONNECTIONS: usize = 512;
/// Well under the host's source ports towards one address, which all tenants share.
pub const TENANT_CONNECTIONS: usize = 8192;
/// Each new connection and DNS query takes this much of a sandbox's time, and each refusal more. It may run
/// [`BURST`] ahead of the clock, and then waits. So the audit log can hold every one of them.
pub const ATTEMPT_COST: Duration = Duration::from_millis(5);
pub const REFUSAL_COST: Duration = Duration::from_millis(45);
pub const BURST: Duration = Duration::from_secs(10);
/// DNS queries that wait for an answer.
pub const QUERIES: usize = 128;
/// A lookup holds sockets for as long as a name server stalls.
pub const LOOKUPS: usize = 8;
pub const TENANT_LOOKUPS: usize = 32;
pub const DAEMON_LOOKUPS: usize = 128;
/// Names whose addresses are remembered.
pub const NAMES: usize = 1024;
/// Connections that are remembered as side effects.
pub const LOGGED_CONNECTIONS: usize = 4096;
/// A TLS hello, or the head of an HTTP request.
pub const HEAD_BYTES: usize = 64 << 10;
/// The reads in which a connection's first one must arrive. Each parses everything again.
pub const HEAD_PIECES: usize = 128;

/// For a lookup, a dial or a handshake.
pub const SETUP_TIMEOUT: Duration = Duration::from_secs(60);
