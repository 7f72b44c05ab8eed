//! One program for all targets, since each would link the whole daemon. `FUZZ_TARGET` picks one, and without it
//! their names are printed. The target's samples are written to `FUZZ_CORPUS`, and its store is in `FUZZ_SCRATCH`.
#![no_main]

use std::{env, fs, path::PathBuf, sync::OnceLock};

use sandtree_daemon::fuzzing::{Bench, TARGETS, Target};

static CHOSEN: OnceLock<(&Target, Bench)> = OnceLock::new();

fn choose() -> (&'static Target, Bench) {
    let Ok(name) = env::var("FUZZ_TARGET") else {
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        std::process::exit(0);
    };
    let Some(target) = TARGETS.iter().find(|target| target.name == name) else {
        eprintln!("there is no target {name:?}");
        std::process::exit(2);
    };
    let folder = |name| PathBuf::from(env::var_os(name).expect(name));
    for (number, sample) in (target.samples)().iter().enumerate() {
        fs::write(folder("FUZZ_CORPUS").join(format!("sample-{number}")), sample).expect("the corpus is writable");
    }
    (target, Bench::new(&folder("FUZZ_SCRATCH")).expect("the scratch folder is usable"))
}

libfuzzer_sys::fuzz_target!(init: CHOSEN.get_or_init(choose), |bytes: &[u8]| {
    let (target, bench) = CHOSEN.get_or_init(choose);
    (target.run)(bench, bytes);
});
