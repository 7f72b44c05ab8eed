//! Tokens: making them, what they allow, and how they end.

use std::time::Duration;

use futures::TryStreamExt;
use sandtree_client::{
    AuditFilter, CommandOptions, CreateOptions,
    ErrorReason::{PermissionDenied, SandboxNotFound, SnapshotNotFound, TokenNotFound, Unauthenticated, WrongState},
    Network, Role, TokenFilter, TokenOptions,
};
use sandtree_tests::{
    TIME_LIMIT, TestBox, assert_fails, cli, client, eventually, on_host, tenant_client, token_client,
};

#[tokio::test]
async fn a_user_makes_lists_and_revokes_tokens_in_its_own_tenant_alone() {
    let secret = cli(&["tokens", "create", "--tenant", "minting", "--lifetime", "1h"]);
    let user = client().with_token(&secret).unwrap();
    let me = user.caller().await.unwrap();
    assert_eq!((me.tenant.as_str(), me.role()), ("minting", Role::User));
    let stored = |text: &str| on_host(&format!("grep -q {text} $STORE/tokens.db && echo yes || echo no"));
    assert_eq!((stored(&me.subject), stored(&secret)), ("yes".into(), "no".into()));

    let options = TokenOptions::default;
    assert_fails(user.create_token(options().role(Role::Admin)).await, PermissionDenied, "only an admin");
    assert_fails(user.create_token(options().tenant("default")).await, PermissionDenied, "only an admin");
    let made = user.create_token(options().role(Role::Viewer)).await.unwrap();
    assert_eq!((made.token.expire_time, &made.token.creator), (me.expire_time, &me.subject));
    let viewer = client().with_token(&made.secret).unwrap();
    assert_fails(viewer.create_token(options().role(Role::Viewer)).await, PermissionDenied, "needs the role user");

    let stranger = tenant_client("elsewhere", Role::User).await;
    assert_fails(stranger.revoke_token(&me.subject).await, TokenNotFound, "no token");
    assert_eq!(stranger.tokens(TokenFilter::default().tenant("minting")).await.unwrap(), []);
    assert_eq!(user.tokens(TokenFilter::default()).await.unwrap().len(), 2);

    assert_eq!(user.revoke_token(&me.subject).await.unwrap().revoked_tokens, 2);
    assert_fails(viewer.caller().await, Unauthenticated, "has ended");
}

#[tokio::test]
async fn a_token_for_one_sandbox_reaches_nothing_else_and_goes_with_it() {
    let other = TestBox::new().await;
    other.snap().await;
    other.sh("true").await;
    let own = other.forks(1).await.remove(0);
    let limited = token_client(TokenOptions::default().sandbox(own.id())).await;
    let sandbox = limited.sandbox(own.id());
    // That would take it back to a snapshot of the other's.
    assert_fails(sandbox.undo().await, WrongState, "nothing can be undone");
    assert!(sandbox.run(CommandOptions::new(["true"])).await.unwrap().success());
    let taken = sandbox.snapshot(Default::default()).await.unwrap();
    assert_eq!(taken.parent_id, "");
    sandbox.rollback(&taken.id).await.unwrap();
    let foreign = other.snap().await;
    // The snapshot of the fork goes, and the other's command passes to this one.
    eventually(2, async || client().snapshot(&taken.id).await.unwrap().command_count).await;
    assert_eq!(limited.snapshot(&taken.id).await.unwrap().commands, ["true"]);

    assert_fails(limited.sandbox(other.id()).info().await, SandboxNotFound, other.id());
    assert_fails(sandbox.rollback(&foreign).await, SnapshotNotFound, &foreign);
    assert_fails(limited.snapshot_files(&foreign).list("/").await, SnapshotNotFound, &foreign);
    assert_eq!(limited.sandboxes(Default::default()).await.unwrap().len(), 1);
    assert_fails(limited.create(CreateOptions::template("base")).await, PermissionDenied, own.id());
    assert_fails(sandbox.fork(1).await, PermissionDenied, own.id());
    assert_fails(sandbox.set_network(Network::open()).await, PermissionDenied, own.id());
    assert_fails(limited.create_token(TokenOptions::default()).await, PermissionDenied, own.id());

    sandbox.delete().await.unwrap();
    assert_fails(limited.caller().await, Unauthenticated, "has ended");
}

#[tokio::test]
async fn an_open_stream_ends_when_its_token_is_revoked_or_expires() {
    let sandbox = TestBox::new().await;
    let made = client().create_token(TokenOptions::default()).await.unwrap();
    let log = client().with_token(&made.secret).unwrap().sandbox(sandbox.id()).follow_logs().await.unwrap();
    client().revoke_token(&made.token.id).await.unwrap();
    let end = tokio::time::timeout(TIME_LIMIT, log.try_collect::<Vec<_>>()).await.unwrap();
    assert_fails(end, Unauthenticated, "revoked");

    // On a slow host it expires before the call, in the same words.
    let brief = token_client(TokenOptions::default().lifetime(Duration::from_secs(1))).await;
    let follow = async { brief.sandbox(sandbox.id()).follow_logs().await?.try_collect::<Vec<_>>().await };
    assert_fails(tokio::time::timeout(TIME_LIMIT, follow).await.unwrap(), Unauthenticated, "expired");
}

#[tokio::test]
async fn the_token_from_env_lasts_a_week_unless_another_lifetime_is_given() {
    for (flags, hours) in [(&[][..], 7 * 24), (&["--lifetime", "2h"], 2)] {
        let exports = cli(&[&["env", "http"], flags].concat());
        let theirs = client().with_token(exports.rsplit('\'').nth(1).unwrap()).unwrap();
        let id = theirs.caller().await.unwrap().subject;
        let tokens = client().tokens(TokenFilter::default()).await.unwrap();
        let token = tokens.iter().find(|token| token.id == id).unwrap();
        let seconds = token.expire_time.unwrap().seconds - token.create_time.unwrap().seconds;
        assert_eq!((seconds + 1800) / 3600, hours);
        client().revoke_token(&id).await.unwrap();
    }
}

#[tokio::test]
async fn nothing_that_describes_a_command_gives_its_credentials_to_a_viewer() {
    let sandbox = TestBox::with(CreateOptions::template("base").env("OF_SANDBOX", "hunter2")).await;
    let before = sandbox.snap().await;
    let ended = sandbox.start(CommandOptions::new(["sh", "-c", "TOKEN=hunter2 true"]).env("OF_COMMAND", "hunter2"));
    let ended = ended.await.unwrap();
    ended.wait().await.unwrap();
    sandbox.background("while TOKEN=hunter2 sleep 1000; do :; done").await;
    let after = sandbox.snap().await;

    let viewer = token_client(TokenOptions::default().role(Role::Viewer)).await;
    let theirs = viewer.sandbox(sandbox.id());
    for (shown, expected) in [
        (format!("{:?}", theirs.info().await), r#""OF_SANDBOX": "***""#),
        (format!("{:?}", viewer.sandboxes(Default::default()).await), r#""OF_SANDBOX": "***""#),
        (format!("{:?}", theirs.commands().await), r#""OF_COMMAND": "***""#),
        (format!("{:?}", theirs.command(ended.id()).await.unwrap().info().await), "TOKEN=*** true"),
        (format!("{:?}", viewer.snapshot(&after).await), "TOKEN=*** true"),
        (format!("{:?}", viewer.diff(&before, &after, None).await), "TOKEN=*** sleep"),
        (format!("{:?}", viewer.audit(AuditFilter::default().sandbox(sandbox.id())).await), "TOKEN=*** true"),
    ] {
        assert!(shown.contains(expected) && !shown.contains("hunter2"), "{shown}");
    }
    assert_eq!(ended.info().await.unwrap().spec.unwrap().env["OF_COMMAND"], "hunter2");
}
