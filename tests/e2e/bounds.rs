//! The limits on what a request holds: each value at its limit is let through, and one more is refused.

use std::{collections::BTreeMap, time::Duration};

use futures::{StreamExt, stream};
use sandtree_client::{
    Code, CodeOptions, CommandOptions, CreateOptions,
    ErrorReason::{self, InvalidArgument, LimitReached},
    Result, SnapshotOptions,
    proto::{self, CheckpointMode, import_snapshot_request::Part},
};
use sandtree_tests::{TestBox, assert_fails, client, eventually};

/// `call` fails as invalid with `most + 1`, in these words. With `most` it succeeds, or gets on to another error.
async fn assert_limit<T>(most: usize, words: &str, call: impl AsyncFn(usize) -> Result<T>) {
    if let Err(error) = call(most).await {
        assert!(![InvalidArgument, ErrorReason::Internal].contains(&error.reason()), "{words}, at the limit: {error}");
    }
    assert_fails(call(most + 1).await, InvalidArgument, words);
}

fn text(bytes: usize) -> String {
    "x".repeat(bytes)
}

fn number(value: usize) -> u32 {
    value.try_into().unwrap()
}

#[tokio::test]
async fn a_new_sandboxs_settings_are_refused_just_past_their_limits() {
    let create = async |options| client().create(options).await.map(TestBox);
    let base = || CreateOptions::template("base");
    let labelled = |count| (0..count).fold(base(), |options, key| options.label(format!("k{key}"), ""));
    // One sandbox stands at all the limits at once.
    let fullest = labelled(63).label(text(128), text(1024)).env("A", text(65_533)).request_id(text(128));
    let sandbox = create(fullest.checkpoints(CheckpointMode::AfterSuccess, 1000)).await.unwrap();
    for (options, words) in [
        (labelled(65), "the most is 64"),
        (base().label(text(129), ""), "the most is 128"),
        (base().label("k", text(1025)), "the most is 1024"),
        (base().env("A", text(65_534)), "the most is 65536"),
        (base().request_id(text(129)), "the most is 128"),
        (base().checkpoints(CheckpointMode::AfterSuccess, 1001), "the most is 1000"),
        (base().cpus(0.099), "0.1 to 32"),
        (base().cpus(32.001), "0.1 to 32"),
        (base().memory_mib((64 << 10) + 1), "the most on this host"),
        (base().cpus(0.1).disk_mib(63), "64 to 1048576"),
        (base().cpus(32.0).disk_mib((1 << 20) + 1), "64 to 1048576"),
    ] {
        assert_fails(create(options).await, InvalidArgument, words);
    }
    assert_fails(sandbox.fork(65).await, InvalidArgument, "64");
}

#[tokio::test]
async fn a_commands_and_a_files_values_are_refused_just_past_their_limits() {
    let sandbox = TestBox::new().await;
    let (run, nothing) = (async |options| sandbox.run(options).await, || CommandOptions::new(["true"]));
    let seconds = |count| Duration::from_secs(count as u64);
    assert_limit(131_071, "an argument has", async |n| run(CommandOptions::new(["true".into(), text(n)])).await).await;
    assert_limit(131_071, "variable", async |n| run(nothing().env("A", text(n - 2))).await).await;
    assert_limit(366 * 86_400, "the time-out", async |n| run(nothing().timeout(seconds(n))).await).await;
    assert_limit(65_535, "rows and columns", async |n| run(nothing().terminal(number(n), 80)).await).await;
    assert_limit(256, "the user has", async |n| run(nothing().user(text(n))).await).await;
    assert_limit(4095, "the path has", async |n| sandbox.files().stat(&"/".repeat(n)).await).await;
    assert_limit(128, "is not a name", async |n| sandbox.snapshot(SnapshotOptions::named(text(n))).await).await;
    assert_limit(63, "is not a tenant", async |n| client().create_tenant(&text(n), Default::default()).await).await;
    assert_limit(63, "is not a tenant", async |n| client().with_tenant(&text(n))?.caller().await).await;
    // Each argument counts with its NUL.
    let arguments = |bytes: usize| ["true".into()].into_iter().chain(vec![text(131_071); 11]).chain([text(bytes)]);
    assert_limit(131_066, "the most is 1572864", async |n| run(CommandOptions::new(arguments(n))).await).await;

    // The client would split these.
    for (bytes, code) in [(1 << 20, Code::Ok), ((1 << 20) + 1, Code::InvalidArgument), (4 << 20, Code::OutOfRange)] {
        let spec = Some(proto::CommandSpec { argv: vec!["true".into()], ..Default::default() });
        let (sandbox_id, stdin) = (sandbox.id().into(), vec![0; bytes].into());
        let request = proto::RunCommandRequest { sandbox_id, spec, stdin, ..Default::default() };
        let answer = client().raw().commands().run_command(request).await;
        assert_eq!(answer.map_or_else(|status| status.code(), |_| Code::Ok), code);
    }
}

#[tokio::test]
async fn a_templates_texts_are_refused_just_past_their_limits() {
    // With no such image, one that passes is not booted.
    let image_digest = format!("sha256:{}", "0".repeat(64));
    let empty =
        || proto::Template { name: "bounds".into(), image_digests: vec![image_digest.clone()], ..Default::default() };
    let put = async |template| client().put_template(template).await;
    assert_limit(4096, "description", async |n| put(proto::Template { description: text(n), ..empty() }).await).await;
    assert_limit(65_536, "script", async |n| put(proto::Template { warm_script: text(n), ..empty() }).await).await;
    let parts = |count| proto::Template { image_digests: vec![image_digest.clone(); count], ..empty() };
    assert_limit(128, "parts", async |n| put(parts(n)).await).await;
    let with_env = |bytes: usize| {
        let env = BTreeMap::from([("A".into(), text(bytes - 3))]);
        proto::Template { defaults: Some(proto::Defaults { env, ..Default::default() }), ..empty() }
    };
    assert_limit(65_536, "environment", async |n| put(with_env(n)).await).await;
}

#[tokio::test]
async fn a_page_ends_at_a_thousand_entries() {
    // Every call leaves an entry in the audit log, which is paged as the other lists are.
    let client = client();
    futures::future::try_join_all((0..1001).map(|_| client.caller())).await.unwrap();
    for (page_size, expected) in [(0, 100), (1001, 1000)] {
        let request = proto::ListAuditEntriesRequest { page_size, ..Default::default() };
        let page = client.raw().operations().list_audit_entries(request).await.unwrap().into_inner();
        assert_eq!((page.entries.len(), page.next_page_token.is_empty()), (expected, false));
    }
}

#[tokio::test]
async fn a_health_check_past_its_limit_is_refused() {
    // A name takes three bytes more on the wire.
    for (bytes, code) in [(253, Code::NotFound), (254, Code::OutOfRange)] {
        let request = tonic_health::pb::HealthCheckRequest { service: text(bytes) };
        assert_eq!(client().raw().health().check(request).await.unwrap_err().code(), code);
    }
}

#[tokio::test]
async fn a_ninth_transfer_of_a_snapshot_is_refused() {
    let client = client();
    client.daemon().await.unwrap();
    let header = || stream::iter([proto::ImportSnapshotRequest { part: Some(Part::Header(Default::default())) }]);
    let import = || {
        let stalled = header().chain(stream::pending());
        let mut snapshots = client.raw().snapshots();
        tokio::spawn(async move { snapshots.import_snapshot(stalled).await })
    };
    let (refused, _, waiting) = futures::future::select_all((0..9).map(|_| import())).await;
    let refused = refused.unwrap().unwrap_err();
    assert!(refused.message().starts_with("8 exports, imports"), "{refused:?}");
    assert_fails(client.check_store().await, LimitReached, "under way");
    for import in waiting {
        assert!(!import.is_finished());
        import.abort();
    }
    // With a slot again, an import gets as far as missing its data.
    let empty_import = async || client.raw().snapshots().import_snapshot(header()).await.unwrap_err().code();
    eventually(Code::InvalidArgument, empty_import).await;
}

#[tokio::test]
async fn a_cell_is_refused_past_its_limit_or_with_no_interpreter() {
    let plain = TestBox::new().await;
    let sized = |bytes: usize| CodeOptions::new("#".repeat(bytes - 1)).stdin("x");
    assert_fails(plain.run_code(sized(1_000_000)).await, ErrorReason::LanguageMissing, "template python");
    assert_fails(plain.run_code(sized(1_000_001)).await, InvalidArgument, "1000000");
    assert_fails(plain.contexts().await, ErrorReason::LanguageMissing, "template python");
}

mod full {
    use super::*;

    /// Runs `script` so many times that the sandbox keeps them all, and then once more.
    async fn assert_keeps(sandbox: &TestBox, script: &str, most: usize) {
        let run = async || {
            let command = sandbox.start(CommandOptions::new(["sh", "-c", script])).await.unwrap();
            command.wait().await.unwrap();
            command
        };
        let first = run().await;
        for _ in 1..most {
            run().await;
        }
        assert_eq!(sandbox.commands().await.unwrap().len(), most);
        run().await;
        eventually(true, async || sandbox.command(first.id()).await.is_err()).await;
        assert_eq!(sandbox.commands().await.unwrap().len(), most);
        // The history counts the dropped one too.
        assert_eq!(sandbox.snapshot(Default::default()).await.unwrap().command_count, most as u64 + 1);
    }

    #[tokio::test]
    async fn the_oldest_ended_command_goes_past_their_count_or_their_bytes() {
        assert_keeps(&TestBox::new().await, ":", 1000).await;
        assert_keeps(&TestBox::new().await, "head -c 14M /dev/zero", 256 / 14).await;
    }
}
