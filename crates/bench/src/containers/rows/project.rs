//! A project's install and tests: in a sandbox, and on the host.

use std::thread;

use anyhow::{Context, Result};
use sandtree_client::CreateOptions;

use super::PRODUCT;
use crate::{
    Report, Row,
    containers::{Bench, program::PATH, sides::chroot::Chroot},
    stats::Series,
    workload::{DISK_MIB, Guest},
};

const FOLDER: &str = "/var/tmp/project";
const MEMORY_MIB: u32 = 2048;

pub fn run(bench: &Bench<'_>, report: &mut Report) -> Result<()> {
    let project = &bench.inputs.project;
    let script = format!("cd && {{\n{}\n}} >&2", bench.inputs.project_command);
    let (path, home) = (format!("PATH={PATH}"), format!("HOME={FOLDER}"));
    let argv = ["env", "-i", &path, &home, "LANG=C.UTF-8", "sh", "-c", &script];
    let cpus = u32::try_from(thread::available_parallelism()?.get())?;
    let options = CreateOptions::template("base").cpus(cpus.into()).memory_mib(MEMORY_MIB).disk_mib(DISK_MIB);
    let mut chroot = Chroot::new(bench.stage, bench.host)?;
    let [mut product, mut host] = <[Series; 2]>::default();
    for round in 0..=bench.options.slow_runs() {
        // The first round brings the programs into both sides' caches.
        let run = |series: &mut Series, work: &mut dyn FnMut() -> Result<String>| match round {
            0 => work(),
            _ => bench.meter.time(series, work),
        };
        let mut sandbox = bench.product.create_and_run(options.clone(), &["true"])?;
        sandbox.unpack(&project.archive, FOLDER)?;
        sandbox.run(&["sync", "--file-system", FOLDER])?;
        run(&mut product, &mut || sandbox.run(&argv)).context("in a sandbox")?;
        sandbox.delete()?;

        chroot.unpack(project, FOLDER)?;
        chroot.sync()?;
        run(&mut host, &mut || chroot.run(&argv)).context("on the host")?;
        chroot.run(&["sh", "-c", r#"chmod -R u+w "$0" && find /tmp /var/tmp -mindepth 1 -delete"#, FOLDER])?;
    }
    let measure = format!("install and tests of the {}", project.name);
    report.add(Row::ratio(measure, product.summary(PRODUCT), host.summary("host")).at_most(1.1));
    Ok(())
}
