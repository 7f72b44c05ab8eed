//! Code generated from `proto/`, and the numbers that those files state. Nothing here has behaviour.

/// The public protocol.
#[allow(clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("sandtree.v1");

    /// The encoded `FileDescriptorSet`, for reflection.
    pub const DESCRIPTOR: &[u8] = tonic::include_file_descriptor_set!("public");
    /// The domain of the `ErrorInfo` detail on every error.
    pub const ERROR_DOMAIN: &str = "sandtree";
    /// What an [`ErrorReason`]'s name has in front of the `ErrorInfo` reason.
    pub const ERROR_REASON_PREFIX: &str = "ERROR_REASON_";
    /// The most bytes in one `data` or `stdin` field.
    pub const MAX_CHUNK_BYTES: usize = 1 << 20;
    /// The most `image_digests` of a template.
    pub const MAX_IMAGE_PARTS: usize = 128;
    /// The socket of the machine's own daemon, on which members of [`SYSTEM_GROUP`] need no token.
    pub const SYSTEM_SOCKET: &str = "/run/sandtree/daemon.sock";
    pub const SYSTEM_GROUP: &str = "sandtree";
    /// The templates that are built on first use.
    pub const RECIPES: [&str; 8] = ["cpp", "desktop", "go", "java", "node", "postgres", "python", "rust"];
    /// The languages of cells.
    pub const LANGUAGES: [&str; 9] = ["python", "javascript", "typescript", "bash", "sql", "go", "rust", "java", "cpp"];
    /// Starts the name of each snapshot that holds a step of a Dockerfile.
    pub const STEP_PREFIX: &str = "sandtree-step";
    /// On a build's sandboxes, and so on those snapshots. Of a snapshot that has this key, a template takes only a
    /// copy of the files.
    pub const STEP_LABEL: (&str, &str) = ("sandtree.build", "step");
    /// Starts the PAX records that give an uploaded file its extended attributes.
    pub const ATTRIBUTE_RECORD: &str = "SANDTREE.xattr.";

    /// Whether a copy of a file keeps this extended attribute. The others belong to the file system or the machine.
    pub fn is_copied_attribute(name: &str) -> bool {
        name == "security.capability" || name.starts_with("user.") && !name.contains(['=', '\n'])
    }
}

/// Between the daemon and the guest agent.
pub mod guest {
    #[allow(clippy::large_enum_variant)]
    pub mod v1 {
        tonic::include_proto!("sandtree.guest.v1");

        /// What this build says in `Hello` and `Welcome`.
        pub const VERSION: u32 = 1;
        /// Where the agent listens. Only root can bind a port this low.
        pub const AGENT_PORT: u32 = 52;
        /// Where the agent rings the host.
        pub const BELL_PORT: u32 = 53;
        pub const MAX_FRAME_BYTES: usize = 4 << 20;
        /// The most output in one `Progress` of a connection.
        pub const MAX_TUNNEL_CHUNK_BYTES: usize = 256 << 10;
        pub const MAX_LISTED_PORTS: usize = 4096;

        /// How the host starts the agent in a container. Snapshots hold these, so they never change.
        pub mod container {
            /// The folder of the agent and its libraries.
            pub const PROGRAMS: &str = "/sys/sandtree";
            /// The agent's argument on a disk that has just been mounted.
            pub const BOOT: &str = "--boot";
            /// Its argument where it takes the place of an agent that was idle at a snapshot.
            pub const RESUME: &str = "--resume";
            /// It inherits the overlay's upper folder, read-only, and a folder whose parent is the overlay with
            /// nothing mounted on it.
            pub const UPPER_FD: i32 = 3;
            pub const MERGED_FD: i32 = 4;
            
            /// The abstract Unix socket on which it listens.
            pub const SOCKET: &[u8] = b"sandtree-agent";
        }
    }
}

/// Between the daemon and its builder.
pub mod builder {
    #[allow(clippy::large_enum_variant)]
    pub mod v1 {
        tonic::include_proto!("sandtree.builder.v1");
    }
}

/// Between the daemon and the processes that erase what they keep for a tenant.
pub mod deletions {
    pub mod v1 {
        tonic::include_proto!("sandtree.deletions.v1");
    }
}
