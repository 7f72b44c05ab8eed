//! Diffs where the overlay, the image or the sizes make them hard.

use std::process::Command;

use sandtree_client::{CreateOptions, ErrorReason};
use sandtree_tests::{TestBox, assert_fails, cli, client};

use crate::diffs::{files, reversed};

#[tokio::test]
async fn an_images_folders_can_be_renamed_replaced_and_copied_up() {
    let (client, sandbox) = (client(), TestBox::new().await);
    let names = |sign: &str, folder: &str| {
        [".bash_logout", ".bashrc", ".profile"].map(|name| format!("{sign} {folder}/{name}"))
    };
    let mut last = sandbox.snap().await;
    let mut check = async |script: &str, expected: &[String]| {
        sandbox.sh(&format!("sudo sh -ec '{script}'")).await;
        let next = sandbox.snap().await;
        assert_eq!(files(&client.diff(&last, &next, Some("/etc")).await.unwrap()), expected, "{script}");
        assert_eq!(files(&client.diff(&next, &last, Some("/etc")).await.unwrap()), reversed(expected), "{script}");
        last = next;
    };
    let moved =
        [&["+ /etc/moved".into()][..], &names("+", "/etc/moved"), &["- /etc/skel".into()], &names("-", "/etc/skel")];
    check("mv /etc/skel /etc/moved; touch /etc/passwd", &moved.concat()).await;
    check("mv /etc/moved /etc/skel", &reversed(&moved.concat())).await;
    let replace = "cp -a /etc/skel/.bashrc /tmp; rm -r /etc/skel; mkdir /etc/skel; mv /tmp/.bashrc /etc/skel";
    check(replace, &["- /etc/skel/.bash_logout".into(), "- /etc/skel/.profile".into()]).await;
    let script = "rm -r /etc/skel; mkfifo /etc/skel; echo 10.0.0.1 db >> /etc/hosts; chown user /etc/shells";
    check(script, &["~ /etc/hosts", "~ /etc/shells", "~ /etc/skel", "- /etc/skel/.bashrc"].map(String::from)).await;
}

#[tokio::test]
async fn huge_files_and_many_files_are_compared() {
    let (client, sandbox) = (client(), TestBox::new().await);
    sandbox.sh("truncate -s 1T same differs grows; mkdir many; cd many; mkdir $(seq 600); touch {1..600}/{1..5}").await;
    let from = sandbox.snap().await;
    let script = "touch same; echo >> grows; echo x | dd of=differs bs=1K seek=500M conv=notrunc; echo x > many/300/3";
    sandbox.sh(script).await;
    let to = sandbox.snap().await;
    let expected = ["~ /home/user/differs", "~ /home/user/grows", "~ /home/user/many/300/3"];
    assert_eq!(files(&client.diff(&from, &to, None).await.unwrap()), expected);
    assert_fails(client.patch(&from, &to, None).await, ErrorReason::LimitReached, "\"differs\"");

    sandbox.sh("rm -r many").await;
    assert_eq!(client.diff(&from, &sandbox.snap().await, Some("many")).await.unwrap().files.len(), 3600);
}

#[tokio::test]
async fn snapshots_of_different_images_are_compared_in_full() {
    let temp = tempfile::tempdir().unwrap();
    let (mut sandboxes, mut snapshots) = (Vec::new(), Vec::new());
    for name in ["one", "two"] {
        let script = format!(
            "mkdir -p root/bin root/etc root/opt/deep && cp /bin/sh root/bin/sh && echo {name} > root/opt/deep/note
            echo root:x:0:0:root:/root:/bin/sh > root/etc/passwd && echo root:x:0: > root/etc/group
            ldd /bin/sh | grep -o '/[^ ]*' | xargs cp -L --parents -t root && tar -C root -cf {name}.tar ."
        );
        assert!(Command::new("sh").args(["-ec", &script]).current_dir(&temp).status().unwrap().success());
        let (template, file) = (format!("diffs-{name}"), temp.path().join(format!("{name}.tar")));
        cli(&["up", "--template", &template, "--rootfs", file.to_str().unwrap()]);
        let sandbox = TestBox::with(CreateOptions::template(&template)).await;
        client().delete_template(&template).await.unwrap();
        snapshots.push(sandbox.snap().await);
        sandboxes.push(sandbox);
    }
    assert_eq!(files(&client().diff(&snapshots[0], &snapshots[1], None).await.unwrap()), ["~ /opt/deep/note"]);
}

#[tokio::test]
async fn a_cold_boot_grows_a_full_disk_and_changes_no_file() {
    let small = TestBox::small().await;
    small.sh("echo kept > kept; cat /dev/zero > filler || true; sync").await;
    let full = small.snap().await;
    let grown = TestBox::with(CreateOptions::snapshot(&full).cold().disk_mib(4096)).await;
    let mib: u32 = grown.sh("df -m --output=avail . | tail -1").await.trim().parse().unwrap();
    assert!(mib > 3700, "{mib} MiB are free");
    assert_eq!(grown.sh("head -c 5M /dev/zero > more; sync; cat kept").await, "kept");
    let after = grown.snapshot(Default::default()).await.unwrap();
    assert!(after.disk_bytes < 32 << 20, "growing wrote {} bytes", after.disk_bytes);
    assert_eq!(files(&client().diff(&full, &after.id, None).await.unwrap()), ["+ /home/user/more"]);
}
