//! Commands and file transfer, against the same over a plain vsock.

use anyhow::Result;
use rand::RngCore;
use sandtree_client::Bytes;

use super::{Bench, GuestPair, PRODUCT};
use crate::{Report, Row, stats::Series, workload::Guest};

/// A restored guest is slow wherever it touches a page for the first time, which other rows measure.
const WARM_UPS: usize = 3;

pub fn run_true<'a>(bench: &Bench<'a>, pair: &mut GuestPair<'a>, report: &mut Report) -> Result<()> {
    let mut sandbox = bench.product.create(&pair.template)?;
    let mut vm = bench.bare.vm_files(&pair.saved)?.restore(&pair.saved, false)?;
    for _ in 0..WARM_UPS {
        sandbox.run_true()?;
        vm.run_true()?;
    }
    let [mut product, mut bare] = <[Series; 2]>::default();
    for _ in 0..bench.options.runs() {
        bench.meter.time(&mut product, || sandbox.run_true())?;
        bench.meter.time(&mut bare, || vm.run_true())?;
    }
    report.add(Row::ratio("true", product.summary(PRODUCT), bare.summary("vsock")).at_most(1.3));
    Ok(())
}

pub fn transfer<'a>(bench: &Bench<'a>, pair: &mut GuestPair<'a>, report: &mut Report) -> Result<()> {
    let mib = if bench.host.emulated { 8 } else { 64 };
    let mut buffer = vec![0; mib << 20];
    rand::rng().fill_bytes(&mut buffer);
    let (data, sandbox, vm) = (Bytes::from(buffer.clone()), bench.product.create(&pair.template)?, &pair.vm);
    for _ in 0..WARM_UPS {
        sandbox.upload(data.clone())?;
    }
    let [mut up, mut plain_up, mut down, mut plain_down] = <[Series; 4]>::default();
    for _ in 0..bench.options.runs() {
        bench.meter.time(&mut up, || sandbox.upload(data.clone()))?;
        bench.meter.time(&mut plain_up, || vm.send(&data))?;
        bench.meter.time(&mut down, || sandbox.download(data.len()))?;
        bench.meter.time(&mut plain_down, || vm.receive(&mut buffer))?;
    }
    for (name, product, plain) in [("upload", up, plain_up), ("download", down, plain_down)] {
        let measure = format!("{name} {mib} MiB");
        report.add(Row::speed(measure, product.summary(PRODUCT), plain.summary("vsock")).at_least(0.7));
    }
    Ok(())
}
