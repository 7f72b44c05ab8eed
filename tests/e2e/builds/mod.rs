//! Templates from OCI images and Dockerfiles.

pub mod registry;

use std::{fs, time::Duration};

use futures::{StreamExt, stream};
use registry::{Registry, sandbox_of, sh};
use sandtree_client::{
    BuildOptions, CommandOptions, ErrorReason, Role, SnapshotOptions, TokenOptions,
    proto::{self, STEP_PREFIX, build_spec::Source, build_template_request::Part},
};
use sandtree_tests::{TIME_LIMIT, TestBox, assert_fails, client, home, token_client};
use tokio::time::timeout;

#[tokio::test]
async fn an_image_is_fetched_once_from_any_source_and_behaves_as_under_docker() {
    let registry = Registry::start(&[]).await;
    let image = registry.push("app");
    let refusal = client().build_template(BuildOptions::image(&image), |_| ()).await.unwrap_err().to_string();
    assert!(refusal.contains("login") && refusal.contains(&image), "{refusal}");

    let build = async |reference: &str| registry.build(BuildOptions::image(reference)).await.unwrap();
    let (template, twin) = tokio::join!(build(&image), build(&image));
    assert_eq!(template, twin);
    // The manifest, the configuration and four layers.
    let downloads = registry.downloads();
    assert!(downloads.len() == 6 && downloads.windows(2).all(|pair| pair[0] != pair[1]), "{downloads:#?}");
    registry.copy("app", "docker-archive:app.tar:app:one");
    for local in ["oci:layout:app", "docker-archive:app.tar"] {
        let local = local.replacen(':', &format!(":{}", registry.path("").display()), 1);
        assert_eq!(build(&local).await.name, template.name, "{local}");
    }
    let (id, said, created) = registry.cli(&["create", "--image", &image]);
    assert!(created, "{said}");
    let sandbox = TestBox(client().sandbox(&id));
    assert_eq!((sandbox.info().await.unwrap().template, registry.downloads()), (template.name, downloads));

    for (script, expected) in [
        ("echo $GREETING $PWD $HOME; id -u; id -G", "two words /data /home/app\n1234\n4321 77"),
        ("echo $(find * | sort)", "kept kept/old one replaced replaced/new two"),
        ("stat -c '%u:%g %a %h' one; [ one -ef two ]; cat two", "1234:77 640 2\nlinked"),
        ("/suid/id -u", "0"),
        ("/caps/grep CapEff /proc/self/status", "CapEff:\t0000000000002000"),
        ("echo more >> one; cat one; ls /tmp", "linked\nmore"),
    ] {
        assert_eq!(sh(&sandbox, script).await, expected);
    }
    let forged = SnapshotOptions::named(format!("{STEP_PREFIX}-0"));
    let limited = token_client(TokenOptions::default().sandbox(&id)).await.sandbox(&id);
    assert_fails(limited.snapshot(forged).await, ErrorReason::PermissionDenied, STEP_PREFIX);
}

#[tokio::test]
async fn a_dockerfile_repeats_only_what_changed_and_its_template_starts_ready() {
    let registry = Registry::start(&[]).await;
    let image = registry.push("busybox");
    fs::create_dir(registry.path("context")).unwrap();
    for (name, text) in [("page", "served\n"), ("private", ""), (".dockerignore", "private\nDockerfile")] {
        fs::write(registry.path("context").join(name), text).unwrap();
    }
    let build = |last_line: &str| {
        let dockerfile = format!(
            "\u{feff}from {image} as first\nARG WORD\nrun <<END\necho $WORD > /made\nEND\n\
            FROM {image}\nWORKDIR /site\nCOPY --chown=app . .\nCOPY --from=first \\\n# why\n  /made ./\nUSER app\n{last_line}\n"
        );
        fs::write(registry.path("context/Dockerfile"), dockerfile.replace('\n', "\r\n")).unwrap();
        let options =
            "templates build site --dockerfile context/Dockerfile --build-arg WORD=built --memory 256 --disk 64";
        let start = ["--start", "sleep 1; httpd -f -p 8000", "--ready", "wget -q -O - 127.0.0.1:8000/page"];
        registry.cli(&options.split(' ').chain(start).collect::<Vec<_>>())
    };
    let (name, said, _) = build("RUN id -un > /tmp/last; cat /proc/sys/kernel/random/boot_id > /tmp/boot");
    assert_eq!(name, "site", "{said}");
    let look = "wget -q -O - 127.0.0.1:8000/page; echo $(ls) $(stat -c %U page made) $(cat made /tmp/last)";
    let old = sandbox_of("site").await;
    assert_eq!(sh(&old, look).await, "served\nmade page app root built app");
    // So it gets an upgrade's kernel, though its steps ran on an earlier one.
    let kernels = if sandtree_tests::has_containers() { "1" } else { "2" };
assert_eq!(sh(&old, "sort -u /tmp/boot /proc/sys/kernel/random/boot_id | wc -l").await, kernels, "booted anew");
    let snapshot = old.snap().await;

    let (_, said, _) = build("RUN echo changed > /tmp/last");
    let run: Vec<_> = said.lines().filter(|line| line.contains("Line ") && !line.contains("(cached)")).collect();
    assert!(said.contains("(cached)") && run.iter().all(|line| line.contains("Line 13")) && !run.is_empty(), "{said}");
    let (_, said, succeeded) = build("RUN echo the cause >&2; exit 3");
    assert!(!succeeded && said.contains("line 13 of the Dockerfile, RUN: exit code 3, after \"the cause\""), "{said}");
    assert_eq!(sh(&sandbox_of("site").await, look).await, "served\nmade page app root built changed");
    old.rollback(&snapshot).await.unwrap();
    assert_eq!(sh(&old, look).await, "served\nmade page app root built app");
}

#[test]
fn the_builder_has_no_privilege() {
    let folder = home().root().join("builder").canonicalize().unwrap();
    let mut processes = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().path());
    let builder = processes.find(|path| fs::read_link(path.join("cwd")).is_ok_and(|cwd| cwd == folder)).unwrap();
    let status = fs::read_to_string(builder.join("status")).unwrap();
    assert!(status.contains("CapPrm:\t0000000000000000") && status.contains("NoNewPrivs:\t1"), "{status}");
    assert!(!status.contains("Uid:\t0"), "{status}");
}

#[tokio::test]
async fn a_dockerfile_past_its_limits_is_refused() {
    for (text, words) in [
        ("#".repeat(1 << 20), "no FROM"),
        ("#".repeat((1 << 20) + 1), "the Dockerfile"),
        ("FROM scratch\n".repeat(101), "at most 100 stages"),
        (format!("ARG A={}\n{}FROM scratch", "x".repeat(1 << 17), "ARG B=$A\n".repeat(256)), "over 32 MiB"),
    ] {
        let built = client().build_template(BuildOptions::dockerfile(text, "."), |_| ()).await;
        assert_fails(built, ErrorReason::InvalidArgument, words);
    }
}

#[tokio::test]
async fn a_thirty_third_build_waits_for_its_turn() {
    let spec = proto::BuildSpec { source: Some(Source::LocalImage(String::new())), ..Default::default() };
    let (client, mut builds) = (client(), Vec::new());
    for number in 0..33 {
        // It never answers for its files.
        let requests = stream::iter([proto::BuildTemplateRequest { part: Some(Part::Spec(spec.clone())) }]);
        // A call is not over while its requests are open, so they end with the handle.
        let (handle, end) = tokio::sync::oneshot::channel::<()>();
        let requests = requests.chain(stream::pending()).take_until(end);
        let mut build = client.raw().builds().build_template(requests).await.unwrap();
        if number < 32 {
            build.get_mut().message().await.unwrap().unwrap();
        }
        builds.push((build.into_inner(), handle));
    }
    let (mut last, _handle) = builds.pop().unwrap();
    assert!(timeout(Duration::from_secs(1), last.message()).await.is_err());
    builds.pop();
    assert!(timeout(TIME_LIMIT, last.message()).await.unwrap().unwrap().is_some());
}

mod full {
    use super::*;

    #[tokio::test]
    async fn an_image_needs_no_shell_no_libc_and_no_user() {
        let registry = Registry::start(&[]).await;
        let (id, said, created) = registry.cli(&["create", "--image", "oci:layout:bare"]);
        assert!(created, "{said}");
        let sandbox = TestBox(client().sandbox(&id));
        assert_eq!(sandbox.run(CommandOptions::new(["/echo", "alone"])).await.unwrap().stdout.text(), "alone\n");
        assert_fails(sandbox.run(CommandOptions::shell("true")).await, ErrorReason::ProgramNotFound, "sh");
        sandbox.files().write("/note", "kept").await.unwrap();
        assert_eq!(sandbox.forks(1).await[0].files().read("note").await.unwrap(), b"kept");
    }
}

#[tokio::test]
async fn the_builder_forgets_the_images_of_a_tenant_that_is_erased() {
    let (registry, tenant) = (Registry::start(&[]).await, sandtree_tests::tenant_client("puller", Role::Admin).await);
    let options = BuildOptions::image(&registry.push("busybox")).login(&registry.host, "user", "secret");
    tenant.build_template(options, |_| ()).await.unwrap();
    let records = home().root().join("builder/records/puller#0");
    assert_eq!(fs::read_dir(&records).unwrap().count(), 1);
    client().delete_tenant("puller").await.unwrap();
    sandtree_tests::eventually(false, async || records.exists()).await;
}
