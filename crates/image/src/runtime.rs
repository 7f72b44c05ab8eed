//! The files that the daemon starts sandboxes from.

use std::{
    fs,
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::{ContainerTools, Debian, container, cpio::Archive, elf, kernel, words};

const ARGS: &str = include_str!("../../../kernels/guest-args");
const EMULATED_ARGS: &str = include_str!("../../../kernels/guest-args-emulated");

/// The contents of the daemon's runtime folder.
pub struct Runtime {
    files: Vec<(&'static str, u32, Vec<u8>)>,
}

impl Runtime {
    /// `own_kernel` replaces Debian's, and must have its drivers built in. `agent` is the `sandtree-guest` program.
    pub fn assemble(
        debian: &Debian,
        firecracker_dir: &Path,
        own_kernel: Option<&Path>,
        agent: &Path,
        emulated: bool,
    ) -> Result<Self> {
        let read = |path: PathBuf| fs::read(&path).with_context(|| format!("can't read {}", path.display()));
        let mut initramfs = Archive::default();
        initramfs.console();
        initramfs.folder("/modules");
        elf::add_program(&mut initramfs, "/init", agent)?;
        let vmlinux = match own_kernel {
            Some(path) => {
                kernel::extract(read(path.into())?).with_context(|| format!("can't use {}", path.display()))?
            }
            None => {
                initramfs.copy_folder("/modules", 0o644, &debian.guest_modules())?;
                read(debian.vmlinux())?
            }
        };
        let files = vec![
            ("firecracker", 0o755, read(firecracker_dir.join("firecracker"))?),
            ("jailer", 0o755, read(firecracker_dir.join("jailer"))?),
            ("vmlinux", 0o644, vmlinux),
            ("initramfs.cpio", 0o644, initramfs.to_bytes()?),
            ("boot-args", 0o644, boot_args(emulated).into()),
        ];
        Ok(Self { files })
    }

    pub fn for_containers(tools: &ContainerTools, agent: &Path) -> Result<Self> {
        let archive = fs::read(tools.archive()).with_context(|| format!("can't read {}", tools.archive().display()))?;
        let agent = container::agent_archive(agent)?;
        Ok(Self { files: vec![("container-tools.tar", 0o644, archive), ("container-agent.tar", 0o644, agent)] })
    }

    /// Replaces each file by renaming, so that a VM that still has the old one is not disturbed.
    pub fn write_to(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        for (name, permissions, data) in &self.files {
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(data).with_context(|| format!("can't write to {}", folder.display()))?;
            file.as_file().set_permissions(fs::Permissions::from_mode(*permissions))?;
            file.persist(folder.join(name))?;
        }
        Ok(())
    }

    pub fn add_to(self, archive: &mut Archive, folder: &str) {
        for (name, permissions, data) in self.files {
            archive.file(&format!("{folder}/{name}"), permissions, data);
        }
    }
}

fn boot_args(emulated: bool) -> String {
    [words(ARGS), if emulated { words(EMULATED_ARGS) } else { Vec::new() }].concat().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_emulated_host_turns_mitigations_off() {
        assert!(boot_args(true).contains("mitigations=off"));
        let native = boot_args(false);
        assert!(
            !native.contains("mitigations") && !native.contains(['#', '\n']) && native.contains("reboot=k panic=1")
        );
    }
}
