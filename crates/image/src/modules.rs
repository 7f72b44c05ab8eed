//! Picks kernel modules, and orders them so that they load without `modprobe`.

use std::{
    collections::{HashMap, HashSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::tool;

/// Writes `wanted` and all that they need from `tree` (a /lib/modules/VERSION) as `into/NN-name.ko`, in loading order.
pub(crate) fn collect(tree: &Path, wanted: &[&str], into: &Path) -> Result<()> {
    let mut resolver = ModuleResolver { files: HashMap::new(), seen: HashSet::new(), ordered: Vec::new() };
    resolver.index(tree)?;
    resolver.seen.extend(fs::read_to_string(tree.join("modules.builtin"))?.lines().filter_map(module_name));
    for name in wanted {
        resolver.add_with_dependencies(name)?;
    }
    fs::create_dir(into)?;
    let width = resolver.ordered.len().to_string().len().max(2);
    for (position, (name, module)) in resolver.ordered.iter().enumerate() {
        fs::write(into.join(format!("{position:0width$}-{name}.ko")), module)?;
    }
    Ok(())
}

struct ModuleResolver {
    files: HashMap<String, PathBuf>,
    seen: HashSet<String>,
    ordered: Vec<(String, Vec<u8>)>,
}

impl ModuleResolver {
    fn index(&mut self, folder: &Path) -> Result<()> {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                self.index(&entry.path())?;
            } else if let Some(name) = module_name(&entry.file_name().to_string_lossy()) {
                self.files.insert(name, entry.path());
            }
        }
        Ok(())
    }

    fn add_with_dependencies(&mut self, name: &str) -> Result<()> {
        let name = name.replace('-', "_");
        if !self.seen.insert(name.clone()) {
            return Ok(());
        }
        let file = self.files.get(&name).with_context(|| format!("the kernel has no module {name}"))?;
        let module = if file.extension().is_some_and(|extension| extension == "xz") {
            let mut xz = tool::XZ.command()?;
            xz.arg("-dc").arg(file);
            tool::output(xz)?
        } else {
            fs::read(file)?
        };
        for dependency in dependencies(&module) {
            self.add_with_dependencies(&dependency)?;
        }
        self.ordered.push((name, module));
        Ok(())
    }
}

/// The kernel treats `-` and `_` in a module's name alike.
fn module_name(path: &str) -> Option<String> {
    let file = path.rsplit('/').next()?;
    Some(file.strip_suffix(".ko.xz").or(file.strip_suffix(".ko"))?.replace('-', "_"))
}

/// A module's `.modinfo` section is a list of NUL-ended `key=value` strings.
fn dependencies(module: &[u8]) -> Vec<String> {
    let list = module.split(|&byte| byte == 0).find_map(|text| text.strip_prefix(b"depends=")).unwrap_or_default();
    String::from_utf8_lossy(list).split(',').filter(|name| !name.is_empty()).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn collect_from_sample(wanted: &[&str]) -> Result<Vec<String>> {
        let folder = tempfile::tempdir().unwrap();
        let (tree, into) = (folder.path().join("tree"), folder.path().join("out"));
        fs::create_dir_all(tree.join("kernel/fs")).unwrap();
        fs::write(tree.join("modules.builtin"), "kernel/fs/ext4.ko\n").unwrap();
        for (name, needs) in [("kvm-amd", "kvm,ccp"), ("kvm", "irq-bypass"), ("ccp", "irq_bypass"), ("irq_bypass", "")]
        {
            fs::write(tree.join(format!("kernel/fs/{name}.ko")), format!("code\0depends={needs}\0more")).unwrap();
        }
        collect(&tree, wanted, &into)?;
        let mut names: Vec<_> =
            fs::read_dir(into)?.map(|file| file.unwrap().file_name().display().to_string()).collect();
        names.sort();
        Ok(names)
    }

    #[test]
    fn each_module_comes_once_after_all_that_it_needs() {
        let names = collect_from_sample(&["kvm-amd", "ext4", "kvm"]).unwrap();
        assert_eq!(names, ["00-irq_bypass.ko", "01-kvm.ko", "02-ccp.ko", "03-kvm_amd.ko"]);
    }

    #[test]
    fn a_module_that_is_neither_there_nor_built_in_is_named() {
        assert!(collect_from_sample(&["zfs"]).unwrap_err().to_string().contains("no module zfs"));
    }
}
