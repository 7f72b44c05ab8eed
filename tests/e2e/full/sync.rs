//! `sandtree sync --watch` while both sides write.

use sandtree_tests::eventually;

use crate::sync::Pair;

#[tokio::test]
async fn a_watch_loses_no_line_that_either_side_appends_to_one_file() {
    let pair = Pair::new().await;
    pair.here("touch log");
    pair.sync();
    let _watch = pair.watch();
    // The pauses let rounds fall between the writes.
    let append = |side: &str| format!("for n in $(seq 30); do echo {side}$n >> log; sleep 0.3; done");
    let (ours, theirs) = (append("here"), append("there"));
    pair.there(&format!("({theirs}) >/dev/null 2>&1 &")).await;
    pair.here(&ours);
    let count = "cat log* | sort -u | wc -l";
    eventually(["60", "60"].map(String::from), async || [pair.here(count), pair.there(count).await]).await;
}
