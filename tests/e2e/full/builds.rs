//! Many images, their budget, a build's network, what a template keeps of its build, and templates that travel.

use std::{fs, process::Command};

use sandtree_client::{
    BuildOptions, CreateOptions, Network,
    proto::{self, STEP_PREFIX},
};
use sandtree_tests::{TestBox, cli, client, eventually, home, on_host, settle, sha256, with_settings};
use serde_json::{Value, json};

use crate::{
    builds::registry::{Registry, sandbox_of, sh},
    network::internet::Internet,
};

fn small() -> proto::Template {
    proto::Template { size: Some(proto::Size { cpus: 0.0, memory_mib: 256, disk_mib: 64 }), ..Default::default() }
}

/// What the store's file system holds, memory aside.
fn used_mib() -> u64 {
    let script = "cd $STORE; sync
        memory=$({ find data -name '*.layer'; find flat -type f; } | xargs du -k | awk '{ sum += $1 } END { print sum }')
        echo $((($(df -k . | awk 'END { print $3 }') - memory) / 1024))";
    on_host(script).parse().unwrap()
}

#[tokio::test]
async fn twenty_images_on_one_gibibyte_take_under_two_and_the_unused_are_evicted() {
    settle().await;
    let (registry, before) = (Registry::start(&["20", "1024"]).await, used_mib());
    let pull = async |number: u32| {
        let options = BuildOptions::image(&registry.push(&format!("task-{number}"))).template(small());
        let name = registry.build(options).await.unwrap().name;
        let sandbox = sandbox_of(&name).await;
        assert_eq!(sh(&sandbox, "head -n 1 /task/new; stat -c %s /base/new").await, format!("{number}\n{}", 1 << 30));
        (name, sandbox)
    };
    let (kept, sandbox) = pull(1).await;
    for number in 2..=20 {
        pull(number).await;
    }
    let taken = used_mib() - before;
    eprintln!("20 images take {taken} MiB");
    assert!((1024..2048).contains(&taken), "{taken} MiB");
    // Two layers in common, and a manifest, a configuration and a layer each.
    assert_eq!(registry.downloads().len(), 2 + 20 * 3);

    let _budget = with_settings(json!({"images": {"cache_mib": 1}})).await;
    let cached = async || {
        let templates = client().templates().await.unwrap().into_iter();
        templates.filter(|template| template.cached).map(|template| template.name).collect::<Vec<_>>()
    };
    eventually(vec![kept], cached).await;
    assert_eq!(sh(&sandbox, "tail -c 1000 /base/new | wc -c").await, "1000");
    assert_eq!(sh(&pull(2).await.1, "head -n 1 /task/new").await, "2");
    drop(sandbox);
    eventually(vec![], cached).await;
    eventually(true, async || used_mib() < before + 100).await;
}

#[tokio::test]
async fn a_step_reaches_only_what_the_builds_policy_names_and_hides_no_failed_download() {
    let (registry, internet) = (Registry::start(&[]).await, Internet::start().await);
    let image = registry.push("busybox");
    let build = async |line: &str, network: Option<Network>| {
        let options = BuildOptions::dockerfile(format!("FROM {image}\n{line}"), registry.path(""));
        let options = network.into_iter().fold(options.template(small()), BuildOptions::network);
        registry.build(options).await.map(drop).map_err(|error| error.to_string())
    };
    let (fetch, allowed) = ("wget -q -O /page http://www.test/", || Some(Network::allow(["www.test"])));
    let refusal = build(&format!("RUN {fetch}"), None).await.unwrap_err();
    assert!(refusal.contains("line 2") && refusal.contains("given no network"), "{refusal}");
    assert!(build(&format!("RUN --network=none {fetch}"), allowed()).await.is_err());
    assert!(build("RUN wget -q -O /page http://other.test/", allowed()).await.is_err());
    for network in [None, allowed()] {
        let refusal = build("RUN wget -q -O - http://other.test/ | sh", network).await.unwrap_err();
        assert!(refusal.contains("a download into a pipe failed"), "{refusal}");
    }
    let optional = format!("RUN {fetch} || true");
    let refusal = build(&optional, None).await.unwrap_err();
    assert!(refusal.contains("tried to reach www.test") && refusal.contains("--network=none"), "{refusal}");
    assert_eq!(build(&format!("RUN --network=none {fetch} || true\nRUN true"), None).await, Ok(()));
    assert_eq!(build(&optional, Some(Network::none())).await, Ok(()));
    let ceiling = with_settings(json!({"quota": {"network": "none"}})).await;
    assert!(build(&optional, Some(Network::open())).await.unwrap_err().contains("tried to reach www.test"));
    drop(ceiling);
    assert_eq!(internet.seen(), "");
    // The same step, which has just been cached with another network.
    assert_eq!(build(&optional, allowed()).await, Ok(()));
    assert!(internet.seen().contains("www.test"));
}

#[tokio::test]
async fn a_template_from_an_entrypoint_or_a_snapshot_runs_and_can_be_carried_in_a_file() {
    let registry = Registry::start(&[]).await;
    let run = |line: &str, more: &[&str]| {
        let (_, said, succeeded) = registry.cli(&line.split(' ').chain(more.iter().copied()).collect::<Vec<_>>());
        if succeeded { Ok(()) } else { Err(said) }
    };
    let build = "templates build app --image oci:layout:app --memory 256 --disk 64 --timeout 600";
    let refusal = run(build, &["--ready", "echo not yet; false", "--ready-timeout", "5s"]).unwrap_err();
    assert!(refusal.contains("not ready within 5 s") && refusal.contains("not yet"), "{refusal}");
    let refusal = run(build, &["--ready", "false", "--start", "echo broken; exit 7"]).unwrap_err();
    assert!(refusal.contains("exit code 7") && refusal.contains("broken"), "{refusal}");
    run(build, &["--entrypoint", "--ready", "test -s /tmp/entered"]).unwrap();

    let first = sandbox_of("app").await;
    sh(&first, "echo changed > /tmp/entered; echo memory > /dev/shm/note; echo disk > /tmp/note").await;
    run("templates build saved --from", &[&first.snap().await]).unwrap();
    drop(first);
    run("templates export saved saved.sandtree", &[]).unwrap();
    cli(&["templates", "rm", "app", "saved"]);
    settle().await;

    let look = async |sandbox: TestBox| {
        sh(&sandbox, "echo $(id -un) $(cat /tmp/entered /tmp/note /dev/shm/note) $(ps | grep -c '[s]leep 9999')").await
    };
    run("templates import whole saved.sandtree", &[]).unwrap();
    assert_eq!(look(sandbox_of("whole").await).await, "app changed disk memory 1");
    run("templates import booted saved.sandtree --files-only", &[]).unwrap();
    let booted = sandbox_of("booted").await;
    eventually("entered".into(), async || sh(&booted, "cat /tmp/entered").await).await;
    assert_eq!(look(booted).await, "app entered disk 1");
}

#[tokio::test]
async fn copy_and_add_place_files_as_docker_does() {
    let registry = Registry::start(&[]).await;
    let context = registry.path("context");
    fs::create_dir(&context).unwrap();
    let prepare = "mkdir -p src/deep && echo a > a.txt && echo b > b.txt && echo c > src/deep/c && chmod 750 src/deep/c
        ln -s deep/c src/link && tar -czf pack.tgz src";
    assert!(Command::new("sh").args(["-ec", prepare]).current_dir(&context).status().unwrap().success());
    let dockerfile = format!(
        r#"ARG IMAGE={image}
FROM $IMAGE AS tools
ENV ROOT=/out
WORKDIR $ROOT
VOLUME /volume
COPY *.txt texts/
COPY a.txt renamed
COPY src folder
COPY ["b.txt", "with space/"]
COPY --chmod=604 --chown=5:extra b.txt owned
ADD pack.tgz unpacked
COPY <<END note
in $ROOT
END
RUN <<END
#!/bin/awk -f
BEGIN {{ print "awk" > "script" }}
END
FROM scratch
COPY --from={image} / /
COPY --from=tools /out /out
COPY --from=tools /volume /volume
RUN ["sh", "-c", "sleep 9999 & echo last > /out/last"]
WORKDIR /out
"#,
        image = registry.push("busybox")
    );
    let template = registry.build(BuildOptions::dockerfile(dockerfile, context).template(small())).await.unwrap();
    let sandbox = sandbox_of(&template.name).await;
    for (script, expected) in [
        ("cat texts/* renamed folder/link 'with space'/b.txt unpacked/src/link", "a b a c b c"),
        ("stat -c '%a %u:%g' owned folder/deep/c; readlink folder/link", "604 5:77 750 0:0 deep/c"),
        ("cat note script last; ls -d /volume", "in /out awk last /volume"),
        ("ps | grep -c '[s]leep' || true", "0"),
    ] {
        assert_eq!(sh(&sandbox, script).await.replace('\n', " "), expected);
    }
}

#[tokio::test]
async fn a_cache_covers_its_target_lasts_from_step_to_step_and_is_in_no_template() {
    let registry = Registry::start(&[]).await;
    let mounts = "--mount=type=cache,target=kept --mount=type=cache,target=/new/$NAME,id=own,uid=1234";
    let dockerfile = format!(
        "FROM {} AS first\nARG NAME=cache\nUSER root\n\
        RUN {mounts} test ! -e kept/old && echo one > kept/cached && echo two > /new/cache/cached\n\
        FROM first\nRUN {mounts} echo $(cat kept/cached /new/cache/cached; stat -c %u /new/cache) > /seen\n\
        COPY --from=first /.s* /data/kept /copied/\n",
        registry.push("app")
    );
    let options = BuildOptions::dockerfile(dockerfile, registry.path("")).template(small());
    let sandbox = sandbox_of(&registry.build(options).await.unwrap().name).await;
    let look = "cat /seen; ls kept; ls /copied; find / -xdev -name cached -o -path /new -o -path '/.sandtree*'";
    assert_eq!(sh(&sandbox, look).await, "one two 1234\nold\nold");
}

#[tokio::test]
async fn copy_from_and_add_keep_file_capabilities() {
    let registry = Registry::start(&[]).await;
    let dockerfile = format!(
        "FROM {} AS first\nADD caps.tar /added/\nRUN ln -s /added/grep /bin/egrep -f\n\
        FROM first\nCOPY --from=first /added /folder\nCOPY --from=first --chown=5 /bin/egrep /linked/\n\
        COPY --from={} /caps/grep /file/grep\nUSER app\n",
        registry.push("busybox"),
        registry.push("app")
    );
    let options = BuildOptions::dockerfile(dockerfile, registry.path("")).template(small());
    let sandbox = sandbox_of(&registry.build(options).await.unwrap().name).await;
    let look = "for grep in /added/grep /folder/grep /linked/egrep /file/grep /bin/grep; do
        $grep CapEff /proc/self/status | tail -c 5; done";
    assert_eq!(sh(&sandbox, look).await, "000a\n000a\n000a\n2000\n0000");
}

#[tokio::test]
async fn a_long_link_is_whole_even_if_the_first_release_has_converted_its_layer() {
    let registry = Registry::start(&[]).await;
    let mut skopeo = Command::new("skopeo");
    let config = skopeo.args(["inspect", "--config", "oci:layout:links"]).current_dir(registry.path("")).output();
    let config: Value = serde_json::from_slice(&config.unwrap().stdout).unwrap();
    let diff_id = config["rootfs"]["diff_ids"].as_array().unwrap().last().unwrap().as_str().unwrap();
    // Under the name that that release gave it, a record which says that the layer is empty.
    let name = format!("layer-{}", &sha256(format!("{:?}", (diff_id, 1)).as_bytes())[..32]);
    let record = home().root().join("builder/records").join(name);
    fs::write(record, json!({"part": null, "hides_lower": false}).to_string()).unwrap();

    let template = registry.build(BuildOptions::image(&registry.push("links")).template(small())).await.unwrap();
    assert_eq!(sh(&sandbox_of(&template.name).await, "readlink /links/long").await, format!("../{:0200}", 0));
}

#[tokio::test]
async fn a_template_and_its_export_hold_nothing_that_the_build_deleted() {
    let registry = Registry::start(&[]).await;
    let dockerfile = format!(
        "FROM {}\nARG KEY\n\
        RUN echo $KEY-file >/k && echo $KEY-overwritten >/o && touch /tmp/$KEY-name && ln -s $KEY-link /l && sync\n\
        RUN --mount=type=cache,target=/cache echo $KEY-cached >/cache/k && echo $KEY-memory >/dev/shm/k\n\
        RUN echo $KEY-kept >/kept && sync && rm /k /l /tmp/$KEY-name && : >/o && sync && fallocate -l 8M /room\n",
        registry.push("busybox")
    );
    let build = async |name: &str| {
        let options = BuildOptions::dockerfile(dockerfile.clone(), registry.path("")).arg("KEY", "key-7c1e");
        registry.build(options.template(proto::Template { name: name.into(), ..small() })).await.unwrap()
    };
    let template = build("clean").await;
    let sandbox = sandbox_of("clean").await;
    let find = "| grep -o 'key-7c1e-[a-z]*' | sort -u";
    let on_disk = match sandtree_tests::has_containers() {
        true => on_host(&format!("strings $(ls -t $STORE/containers/* | head -n 1) {find}")),
        false => sh(&sandbox, &format!("strings /dev/vdb {find}")).await,
    };
    assert_eq!(on_disk, "key-7c1e-kept");

    client().export_template("clean", &registry.path("export")).await.unwrap();
    let export = fs::read(registry.path("export")).unwrap();
    let frame = export.windows(4).position(|bytes| bytes == b"\x28\xb5\x2f\xfd").unwrap();
    let mut decoder = zstd::Decoder::new(&export[frame..]).unwrap().single_frame();
    std::io::copy(&mut decoder, &mut fs::File::create(registry.path("plain")).unwrap()).unwrap();
    let mut grep = Command::new("sh");
    let found = grep.args(["-c", "grep -ao 'key-7c1e[-a-z]*' plain | sort -u"]).current_dir(registry.path("")).output();
    assert_eq!(String::from_utf8(found.unwrap().stdout).unwrap(), "key-7c1e-kept\n");

    let root = client().snapshot(&sandbox.info().await.unwrap().snapshot_id).await.unwrap();
    let files = client().snapshot(&root.parent_id).await.unwrap();
    assert_eq!((&files.id, &files.tree_id, &*files.parent_id), (&template.snapshot, &template.snapshot, ""));
    // The files are copied once, and the template needs no step.
    assert_eq!(build("twin").await.snapshot, template.snapshot);
    let snapshots: Vec<Value> = serde_json::from_str(&cli(&["snapshots", "ls", "--json"])).unwrap();
    for step in snapshots.iter().rev().filter_map(|it| it["name"].as_str().filter(|it| it.starts_with(STEP_PREFIX))) {
        client().delete_snapshot(step).await.unwrap();
    }
    let larger = TestBox::with(CreateOptions::template("clean").disk_mib(128)).await;
    assert_eq!(sh(&larger, "cat /kept").await, "key-7c1e-kept");
}

#[tokio::test]
async fn a_template_has_its_builds_files_exactly() {
    let registry = Registry::start(&[]).await;
    let describe = "find /data /own ! -type d -exec stat -c '%N %F %a %u:%g %h %s %b %t:%T %y' {} + | sort
        find /data /own -type d -exec stat -c '%N %a %u:%g %y' {} + | sort; cat /own/sparse /own/two | md5sum; stat -c %a /";
    let dockerfile = format!(
        "FROM {}\nUSER root\nRUN <<'END'\nset -e
        rm /data/two; mv /data/kept /data/moved; rm -r /data/replaced; mkdir /data/replaced; chmod 751 /
        mkdir -m 2750 /own; cd /own; seq 99999 >one; chown 5:6 one; chmod 4711 one; ln one two; mkfifo pipe
        [ ! -e /dev/vda ] || mknod device c 1 3; ln -s ./a//b link; chown -h 7:8 link; touch empty \"$(printf 'odd\\377')\"
        echo middle | dd of=sparse bs=1M seek=2; echo end | dd of=sparse bs=1M seek=4; truncate -s 6M sparse; sync
        ({describe}) >/before\nEND\n",
        registry.push("app")
    );
    let options = BuildOptions::dockerfile(dockerfile, registry.path("")).template(small());
    let sandbox = sandbox_of(&registry.build(options).await.unwrap().name).await;
    let before = sh(&sandbox, "cat /before").await;
    assert!(before.contains("/data/moved/old") && before.contains("4711 5:6 2"), "{before}");
    assert_eq!(sh(&sandbox, describe).await, before);
}
