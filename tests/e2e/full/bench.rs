//! The benchmark runs, and leaves nothing. No figure is judged.

use sandtree_tests::{cli, client, on_host};
use serde_json::{Value, json};

async fn things() -> (usize, usize, String) {
    let (templates, sandboxes) = (client().templates().await, client().sandboxes(Default::default()).await);
    let rest = on_host("ls /run $STORE | grep bench; grep -l 'no-seccom[p]' /proc/[0-9]*/cmdline; true");
    (templates.unwrap().len(), sandboxes.unwrap().len(), rest)
}

#[tokio::test]
async fn a_row_has_its_target_and_the_timings_of_both_sides() {
    let before = things().await;
    let rows: Value = serde_json::from_str(&cli(&["bench", "--only", "true", "--runs", "1", "--json"])).unwrap();
    let [row] = &rows.as_array().unwrap()[..] else { panic!("{rows}") };
    let [product, bare] = [0, 1].map(|side| row["sides"][side]["median_ms"].as_f64().unwrap());
    let value = row["value"].as_f64().unwrap();
    assert!((value - product / bare).abs() < 1e-9, "{row}");
    assert_eq!([&row["measure"], &row["target"], &row["met"]], [&json!("true"), &json!(1.3), &json!(value <= 1.3)]);
    assert_eq!(things().await, before);
}
