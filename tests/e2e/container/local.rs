//! Whole journeys, which need programs and files of this machine on the daemon's host.

use std::{path::Path, process::Command};

use sandtree_client::{CreateOptions, Network};
use sandtree_tests::{TestBox, cli, client, eventually, on_host};

use crate::network::internet::Internet;

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts");

/// Fills the test servers' `/index` with Flask's source, the wheels that its tests need, and a Debian package.
fn fill_index(python_version: &str) {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("flask-index-{python_version}"));
    let script = r#"[ ! -e "$1" ] || exit 0
        rm -rf "$1.new"; mkdir -p "$1.new/greeting/DEBIAN"; cd "$1.new"
        download='python3 -m pip download --quiet --disable-pip-version-check'
        $download --no-deps --no-binary flask flask==3.1.2
        $download --only-binary :all: --python-version "$2" blinker==1.9.0 click==8.2.1 itsdangerous==2.2.0 jinja2==3.1.6 \
            werkzeug==3.1.3 asgiref==3.9.1 flit_core==3.12.0 pytest==8.4.2
        for file in *.whl; do echo "<a href='$file'>$file</a>"; done > wheels.html
        printf 'Package: greeting\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n' > Packages
        cp Packages greeting/DEBIAN/control; echo hello from apt > greeting/greeting; chmod -R 755 greeting
        dpkg-deb --root-owner-group --build greeting > /dev/null
        printf 'Filename: greeting.deb\nSize: %s\nSHA256: %.64s\n' $(stat -c %s greeting.deb) "$(sha256sum greeting.deb)" >> Packages
        mv "$1.new" "$1""#;
    let mut download = Command::new(format!("{SCRIPTS}/online.sh"));
    assert!(download.args(["sh", "-ec", script, "-"]).arg(&folder).arg(python_version).status().unwrap().success());
    on_host(&format!("cp -rT '{}' $SCRATCH/internet/index", folder.display()));
}

#[tokio::test]
async fn a_real_project_is_installed_tested_wrecked_rolled_back_and_forked_with_its_server_running() {
    let _internet = Internet::start().await;
    let sandbox = TestBox::with(CreateOptions::template("base").network(Network::allow(["www.test"]))).await;
    fill_index(&sandbox.sh("python3 -c 'import sys; print(*sys.version_info[:2], sep=\".\")'").await);
    let install = "curl -sSf http://www.test/index/flask-3.1.2.tar.gz | tar xz; cd flask-3.1.2; python3 -m venv ../venv
        ../venv/bin/pip install -q --no-index --trusted-host www.test --find-links http://www.test/index/wheels.html -e .[async] pytest";
    sandbox.sh(install).await;
    let tests = "cd flask-3.1.2; ../venv/bin/pytest -q | tail -n 1 | sed 's/ in .*//'";
    let passed = sandbox.sh(tests).await;
    assert!(passed.split(' ').next().unwrap().parse::<u32>().unwrap() > 400 && !passed.contains("fail"), "{passed}");

    let app = "import flask, itertools\napp, visits = flask.Flask('app'), itertools.count(1)\napp.get('/')(lambda: str(next(visits)))";
    sandbox.files().write("app.py", app).await.unwrap();
    sandbox.background("venv/bin/flask run").await;
    let visit = "curl -s 127.0.0.1:5000 || true";
    eventually("1".into(), async || sandbox.sh(visit).await).await;
    let good = sandbox.snap().await;

    // The name proves that this is the sandbox.
    let wreck = format!("[ $HOSTNAME = {} ]; pkill -x flask; sudo rm -r flask-3.1.2 venv /usr/lib/python3*", sandbox.id());
    sandbox.sh(&wreck).await;
    eventually(String::new(), async || sandbox.sh(visit).await).await;
    sandbox.rollback(&good).await.unwrap();
    assert_eq!((&*sandbox.sh(visit).await, sandbox.sh(tests).await), ("2", passed));

    let apt = "sudo sh -ec 'rm -f /etc/apt/sources.list.d/*; echo deb [trusted=yes] http://www.test/index ./ > /etc/apt/sources.list
        apt-get -qq update; apt-get -qq install greeting' >&2; cat /greeting; curl -s http://other.test/ || echo $?";
    for fork in sandbox.forks(2).await {
        assert_eq!([fork.sh(visit).await, fork.sh(apt).await], ["3", "hello from apt\n6"]);
    }
}

/// The emulated host's route leads only to this test's namespace.
#[tokio::test]
async fn an_emulated_home_has_a_route_out_and_its_files_move_to_containers_and_back() {
    let (_internet, folder) = (Internet::start().await, tempfile::tempdir().unwrap());
    let path = |name: &str| folder.path().join(name).display().to_string();
    let ours = TestBox::small().await;
    ours.sh("echo from a container > note").await;
    cli(&["snapshots", "export", &ours.snap().await, &path("container")]);

    let mut journey = Command::new("bash");
    journey.args(["-c", include_str!("moving.sh"), "moving", SCRIPTS]).current_dir(&folder);
    let output = journey.env_remove("SANDTREE_EMULATED_OFFLINE").env("SANDTREE_HOME", path("home")).output().unwrap();
    let expected = "www.test\nrefused\nrefused\nfrom a container\nfrom a VM\nfrom a VM\n";
    assert_eq!(String::from_utf8_lossy(&output.stdout), expected, "{}", String::from_utf8_lossy(&output.stderr));

    let imported = cli(&["snapshots", "import", &path("vm")]);
    assert_eq!(TestBox::with(CreateOptions::snapshot(&imported).cold()).await.sh("cat note").await, "from a VM");
    client().delete_snapshot(&imported).await.unwrap();
}
