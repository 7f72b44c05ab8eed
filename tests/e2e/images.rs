//! The base image is an ordinary Linux, and other root file systems can stand in for it.

use std::{fs, process::Command};

use sandtree_client::{CommandOptions, CreateOptions, ErrorReason, proto};
use sandtree_tests::{TestBox, assert_fails, cli, client, host_inventory, random_bytes, settle, sha256};

#[tokio::test]
async fn an_image_that_does_not_boot_says_why_and_replaces_no_template() {
    let (client, file, content) = (client(), tempfile::NamedTempFile::new().unwrap(), random_bytes(4, 1 << 20));
    fs::write(&file, &content).unwrap();
    let wrong = format!("sha256:{}", sha256(b""));
    assert_fails(client.import_image(file.path(), &wrong, |_| ()).await, ErrorReason::InvalidArgument, &wrong);
    let image = client.import_image(file.path(), &format!("sha256:{}", sha256(&content)), |_| ()).await.unwrap();

    let (base, before) = (client.template("base").await.unwrap(), settle().await);
    let put = client.put_template(proto::Template { image_digests: vec![image.digest], ..base.clone() }).await;
    assert_fails(put, ErrorReason::SandboxFailed, "squashfs");
    assert_eq!((client.template("base").await.unwrap(), host_inventory()), (base, before));
}

mod full {
    use super::*;

    #[tokio::test]
    async fn a_tarball_and_an_ext4_file_can_be_imported_though_they_have_no_user_and_few_tools() {
        let temp = tempfile::tempdir().unwrap();
        let script = r#"
        mkdir -p root/bin root/etc && cp /bin/sh /bin/mkdir /bin/chown /usr/bin/tail root/bin && echo imported > root/etc/note
        echo root:x:0:0:root:/root:/bin/sh > root/etc/passwd && echo root:x:0: > root/etc/group
        ldd root/bin/* | grep -o ' /[^ ]*\|\s/lib64[^ ]*' | sort -u | xargs cp -L --parents -t root
        tar -C root -czf root.tar.gz . && PATH=$PATH:/usr/sbin mkfs.ext4 -q -d root root.ext4 16M > /dev/null"#;
        assert!(Command::new("sh").args(["-ec", script]).current_dir(&temp).status().unwrap().success());
        for file in ["root.tar.gz", "root.ext4"] {
            cli(&["up", "--template", "imported", "--rootfs", temp.path().join(file).to_str().unwrap()]);
            let sandbox = TestBox::with(CreateOptions::template("imported")).await;
            let result = sandbox
                .run(CommandOptions::shell("read -r word < /etc/note && echo $word > copy && echo $word"))
                .await
                .unwrap();
            assert_eq!(result.stdout.text(), "imported\n", "{file}: {result:?}");
            assert_eq!(sandbox.files().read("copy").await.unwrap(), b"imported\n");
        }
        client().delete_template("imported").await.unwrap();
    }

    #[tokio::test]
    async fn everyday_programs_run_in_base() {
        let sandbox = TestBox::new().await;
        let script = "
        exec 2>&1
        sudo adduser --quiet --disabled-password --gecos '' other > /dev/null && sudo -u other whoami
        git init -q -b main repo && git -C repo -c user.name=n -c user.email=n@example.com commit -q --allow-empty -m one
        git -C repo log --format=%s
        python -c 'import os, ssl; os.openpty(); print(ssl.create_default_context().cert_store_stats()[\"x509_ca\"] > 50)'
        curl -s file:///etc/hostname
        getent hosts localhost $(hostname) | wc -l
        ps -o pid= -p 1 | awk '{ print $1 }'
        cat <(echo through /dev/fd) > /dev/stdout";
        assert_eq!(sandbox.sh(script).await, format!("other\none\nTrue\n{}\n2\n1\nthrough /dev/fd", sandbox.id()));
    }
}
