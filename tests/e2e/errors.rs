//! Bad requests and dying guests get clear errors, and the daemon keeps serving.

use futures::StreamExt;
use sandtree_client::{
    Code, CommandOptions, CreateOptions, ErrorReason, SnapshotOptions,
    proto::{self, sandbox_service_client::SandboxServiceClient},
};
use sandtree_tests::{TestBox, assert_fails, client, on_host};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest,
};

#[tokio::test]
async fn an_unknown_id_is_named_in_its_error() {
    let client = client();
    for id in ["sb-nothere", "../../etc", ""] {
        assert_fails(client.sandbox(id).info().await, ErrorReason::SandboxNotFound, id);
        assert_fails(client.sandbox(id).run(CommandOptions::new(["true"])).await, ErrorReason::SandboxNotFound, id);
    }
    assert_fails(client.create(CreateOptions::template("nothere")).await, ErrorReason::TemplateNotFound, "nothere");
    assert_fails(
        client.create(CreateOptions::snapshot("sn-nothere")).await,
        ErrorReason::SnapshotNotFound,
        "sn-nothere",
    );
    let sandbox = TestBox::new().await;
    assert_fails(sandbox.rollback("no such").await, ErrorReason::SnapshotNotFound, "no such");
    assert_fails(sandbox.command("cm-1").await, ErrorReason::CommandNotFound, "cm-1");
    assert_eq!(sandbox.info().await.unwrap().epoch, 1);
}

#[tokio::test]
async fn only_the_health_service_answers_without_the_right_token() {
    let channel = tonic::transport::Endpoint::new(client().url().to_owned()).unwrap().connect().await.unwrap();
    let status = SandboxServiceClient::new(channel.clone())
        .list_sandboxes(proto::ListSandboxesRequest::default())
        .await
        .unwrap_err();
    assert_eq!(status.code(), Code::Unauthenticated);
    assert!(status.message().contains("no token"), "{status}");
    assert_fails(client().with_token("guess").unwrap().daemon().await, ErrorReason::Unauthenticated, "wrong");

    let health =
        HealthClient::new(channel).check(HealthCheckRequest { service: "sandtree.v1.SandboxService".into() }).await;
    assert_eq!(health.unwrap().into_inner().status(), tonic_health::pb::health_check_response::ServingStatus::Serving);
}

#[tokio::test]
async fn reflection_lists_the_public_services_and_the_unix_socket_listens() {
    let request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let replies = ServerReflectionClient::new(client().raw().transport())
        .server_reflection_info(futures::stream::iter([request]))
        .await;
    let listed = format!("{:?}", replies.unwrap().into_inner().next().await.unwrap().unwrap());
    assert!(listed.contains("sandtree.v1.SnapshotService") && listed.contains("grpc.health.v1.Health"), "{listed}");

    let token = sandtree_tests::home().token().unwrap();
    let program = "/proc/$(daemon_pid)/exe";
    let socket = if sandtree_tests::is_emulated() { "/run/sandtree" } else { "$SCRATCH/run" };
    let listed =
        on_host(&format!("SANDTREE_URL=unix://{socket}/daemon.sock SANDTREE_TOKEN={token} {program} templates ls"));
    assert!(listed.contains("base"), "{listed}");
}

#[tokio::test]
async fn an_impossible_size_is_refused_with_the_limit() {
    let (client, base) = (client(), || CreateOptions::template("base"));
    for (options, words) in [
        (base().memory_mib(10_000_000), "the most on this host"),
        (base().cpus(33.0), "0.1 to 32"),
        (base().cpus(-1.0), "0.1 to 32"),
        (base().cpus(f64::NAN), "0.1 to 32"),
        (base().disk_mib(1), "64 to"),
    ] {
        assert_fails(client.create(options).await, ErrorReason::InvalidArgument, words);
    }
    let sandbox = TestBox::with(base().cpus(0.5).memory_mib(500)).await;
    assert_eq!(sandbox.info().await.unwrap().size, Some(proto::Size { cpus: 0.5, memory_mib: 512, disk_mib: 2048 }));
    assert_fails(sandbox.fork(65).await, ErrorReason::InvalidArgument, "64");
    let resized = client.create(CreateOptions::snapshot(sandbox.snap().await).memory_mib(1024)).await;
    assert_fails(resized, ErrorReason::InvalidArgument, "size is fixed");
}

#[tokio::test]
async fn a_snapshot_needs_a_free_name_and_a_rollback_needs_its_own_tree() {
    let (sandbox, other) = (TestBox::new().await, TestBox::small().await);
    let first = sandbox.snapshot(SnapshotOptions::named("twice").request_id("r")).await.unwrap();
    assert_eq!(sandbox.snapshot(SnapshotOptions::named("twice").request_id("r")).await.unwrap(), first);
    assert_fails(sandbox.snapshot(SnapshotOptions::named("twice")).await, ErrorReason::NameTaken, "twice");
    assert_fails(sandbox.snapshot(SnapshotOptions::named("sn-x")).await, ErrorReason::InvalidArgument, "sn-");
    assert_fails(other.rollback("twice").await, ErrorReason::InvalidArgument, "not in the tree");
    assert_eq!(sandbox.rollback("twice").await.unwrap().sandbox.snapshot_id, first.id);
}

#[tokio::test]
async fn a_missing_program_is_an_error_of_its_own() {
    let sandbox = TestBox::new().await;
    assert_fails(
        sandbox.run(CommandOptions::new(["no-such-program"])).await,
        ErrorReason::ProgramNotFound,
        "no-such-program",
    );
    assert_eq!(sandbox.sh("echo fine").await, "fine");
}

mod emulated {
    use super::*;

    #[test]
    fn on_the_machines_socket_only_members_of_the_group_need_no_token() {
        let run =
            |user: &str, command: &str| on_host(&format!("su {user} -c '/usr/bin/sandtree {command} 2>&1'; true"));
        on_host(
            "printf '%s\\n' member:x:1000:1000::/tmp:/bin/sh other:x:1001:1001::/tmp:/bin/sh >>/etc/passwd
        echo sandtree:x:900:member >>/etc/group",
        );
        let caller: serde_json::Value = serde_json::from_str(&run("member", "tokens whoami --json")).unwrap();
        assert_eq!([&caller["subject"], &caller["tenant"], &caller["role"]], ["unix:member", "default", "user"]);
        assert!(run("member", "fsck").contains("needs the role admin"));
        assert!(run("other", "ls").contains("usermod -aG sandtree other"));
        on_host("sed -i /^sandtree:/d /etc/group");
        assert!(run("member", "ls").contains("member is not in the group"));
    }
}

mod vm {
    use super::*;

    #[tokio::test]
    async fn a_guest_that_panics_is_reported_and_a_rollback_revives_it() {
        let (sandbox, bystander) = (TestBox::new().await, TestBox::new().await);
        sandbox.sh("echo kept > note").await;
        let snapshot = sandbox.snap().await;
        let crash = CommandOptions::shell("echo c > /proc/sysrq-trigger").user("root");
        assert_fails(sandbox.run(crash).await, ErrorReason::SandboxFailed, "Kernel panic");

        let info = sandbox.info().await.unwrap();
        assert_eq!(info.state(), proto::SandboxState::Failed);
        assert!(info.failure.contains("sysrq triggered crash"), "{info:?}");
        assert_eq!(info.crash.map(|crash| (crash.cause(), crash.files_kept)), Some((proto::CrashCause::Guest, true)));
        assert!(sandtree_tests::cli(&["logs", sandbox.id()]).contains("Kernel panic"));
        assert_fails(sandbox.files().read("note").await, ErrorReason::SandboxFailed, "roll it back");
        assert_fails(sandbox.fork(1).await, ErrorReason::SandboxFailed, "roll it back");
        assert_eq!(bystander.sh("echo fine").await, "fine");

        sandbox.rollback(&snapshot).await.unwrap();
        assert_eq!(sandbox.sh("cat note").await, "kept");
    }
}
