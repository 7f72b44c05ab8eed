//! The benchmark runs, and leaves nothing. No figure is judged.

use sandtree_tests::{cli, cli_failure, client, on_host};
use serde_json::{Value, json};

async fn things() -> (usize, usize, String) {
    let (templates, sandboxes) = (client().templates().await, client().sandboxes(Default::default()).await);
    let rest = on_host(
        "ls /run $STORE $STORE/.. | grep bench; grep -l 'no-seccom[p]' /proc/[0-9]*/cmdline
        find /sys/fs/cgroup -name 'sandtree-bench-*'; grep -hs bench/disk- /sys/block/loop*/loop/backing_file; true",
    );
    (templates.unwrap().len(), sandboxes.unwrap().len(), rest)
}

async fn rows(only: &str) -> Vec<Value> {
    let before = things().await;
    let rows = serde_json::from_str(&cli(&["bench", "--quick", "--only", only, "--runs", "1", "--json"])).unwrap();
    assert_eq!(things().await, before);
    rows
}

fn assert_is_ratio(row: &Value, target: f64) {
    let [product, baseline] = [0, 1].map(|side| row["sides"][side]["median_ms"].as_f64().unwrap());
    let value = row["value"].as_f64().unwrap();
    assert!((value - product / baseline).abs() < 1e-9, "{row}");
    assert_eq!([&row["target"], &row["met"]], [&json!(target), &json!(value <= target)], "{row}");
}

mod vm {
    use super::*;

    #[tokio::test]
    async fn a_row_has_its_target_and_the_timings_of_both_sides() {
        let rows = rows("true").await;
        let [row] = &rows[..] else { panic!("{rows:?}") };
        assert_eq!(row["measure"], "true");
        assert_is_ratio(row, 1.3);
    }
}

/// The benchmark does not measure containers in the emulated host.
mod local {
    use super::*;

    #[tokio::test]
    async fn every_row_is_measured_or_names_the_program_that_it_lacks() {
        assert!(cli_failure(&["bench", "--only", "true"]).1.contains("`true` is not measured on the container engine"));
        let rows = rows("project,create,snapshot,rollback,runsc,podman,depth,growth,idle").await;
        let row =
            |measure: &str| rows.iter().find(|row| row["measure"] == measure).unwrap_or_else(|| panic!("{measure}"));
        // Where a baseline's program is missing, the row says so.
        let is_measured = |row: &Value, program: &str| {
            let is_installed = !on_host(&format!("command -v {program}; true")).is_empty();
            assert_eq!(row["unit"] == format!("not measured: {program} is not installed"), !is_installed, "{row}");
            assert_eq!(row["met"].is_boolean(), is_installed, "{row}");
            is_installed
        };
        assert_is_ratio(row("install and tests of the generated project"), 1.1);
        assert_eq!(row("memory per idle sandbox, of 10")["target"], 5.0);
        is_measured(row("first snapshot of a new server, until durable"), "runc");
        for (load, step_mib, growth_mib, peer) in [("no process", 1, 2.5, "podman"), ("a server", 5, 8.5, "runsc")] {
            for (operation, end) in [("create", ""), ("snapshot", ", until durable"), ("rollback", "")] {
                let row = row(&format!("{operation} with {load}{end}"));
                if is_measured(row, "runc") {
                    assert_is_ratio(row, 1.5);
                }
            }
            is_measured(row(&format!("snapshot and rollback with {load}")), peer);
            assert_is_ratio(row(&format!("rollback with {load} at depth 25")), 1.1);
            assert_eq!(
                row(&format!("growth of the store per step of {step_mib} MiB with {load}"))["target"],
                growth_mib
            );
        }
    }
}
