//! The bare steps: the product's image, disk and CRIU under runc, with no agent, catalog, seccomp filter or network.

use std::{
    env,
    fs::{self, File},
    os::{fd::AsRawFd, unix::fs::chown},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use nix::mount::MsFlags;
use sandtree_store::loop_device::LoopDevice;
use serde_json::json;
use tempfile::TempDir;

use super::{Side, container_name, oci_config};
use crate::{
    containers::{
        inputs::Input,
        load::{Load, REPOSITORY},
        mounts::{Mount, user_namespace},
        program::{PATH, Run, command},
        stage::{self, PROGRAMS, Stage},
    },
    disk::Disk,
    workload::Guest,
};

pub const RUNC: &str = "runc";
/// The host's id of the containers' root user.
const ROOT: u32 = 0x7ffe_0000;
const IDS: u32 = 1 << 16;
const CRIU_CONFIG: &str = "/run/criu.conf";

pub struct Bare<'a> {
    stage: &'a Stage,
    ids: File,
}

pub struct Snapshot {
    disk: Disk,
    /// CRIU's, if there were processes.
    images: Option<TempDir>,
}

/// An overlay of a disk on the image, in a folder that is also runc's bundle. The fields are in the order of removal.
pub struct Root {
    overlay: Mount,
    _mapped: [Mount; 2],
    mounted_disk: Mount,
    disk: Disk,
    folder: TempDir,
}

impl<'a> Bare<'a> {
    pub fn new(stage: &'a Stage) -> Result<Self> {
        fs::write(CRIU_CONFIG, "tcp-established\nfile-locks\nlink-remap\nnetwork-lock skip\n")?;
        // Without an id for the host's root, the overlay is read-only.
        Ok(Self { stage, ids: user_namespace(&format!("0 {ROOT} {IDS}\n{IDS} 0 1\n"))? })
    }

    /// A snapshot of a container that has the repository, and no process.
    pub fn first_snapshot(&self, repository: &Input) -> Result<Snapshot> {
        let mut container = self.start(&Snapshot { disk: Disk::format()?, images: None }, Load::NoProcess)?;
        let (argv, archive) = repository.unpack(REPOSITORY)?;
        container.running()?.enter().args(argv).stdin(archive).run()?;
        container.snapshot()
    }

    /// From a snapshot that has the load's processes.
    pub fn create(&self, snapshot: &Snapshot, load: Load) -> Result<Container<'_>> {
        let mut container = Container { bare: self, load, running: None };
        container.rollback(snapshot).map(|()| container)
    }

    /// From a snapshot that has no process.
    pub fn start(&self, snapshot: &Snapshot, load: Load) -> Result<Container<'_>> {
        let mut container = Container { bare: self, load, running: Some(self.launch(snapshot, load)?) };
        load.wait_until_ready(&mut container).map(|()| container)
    }

    /// Mounts a snapshot's files, and runs `true` on them in new namespaces, with no runtime.
    pub fn unshare(&self, snapshot: &Snapshot) -> Result<Root> {
        let (root, ids) = (self.mount(snapshot)?, format!("/proc/{}/fd/{}", std::process::id(), self.ids.as_raw_fd()));
        let mut enter = command("nsenter");
        enter.arg(format!("--user={ids}")).args("unshare --mount --pid --net --ipc --uts --fork --root".split(' '));
        enter.arg(&root.overlay.0).arg("true").env("PATH", PATH).run().map(|_| root)
    }

    fn mount(&self, snapshot: &Snapshot) -> Result<Root> {
        let (disk, folder) = (snapshot.disk.reflink()?, self.stage.folder_in_memory()?);
        let at = |name: &str| folder.path().join(name);
        let device = LoopDevice::attach(&File::options().read(true).write(true).open(disk.path())?, Some(4096))?;
        let mounted_disk = Mount::new("ext4", &device.path, &at("ext4"), MsFlags::MS_NOATIME, "noinit_itable")?;
        ["ext4/upper", "ext4/work"].into_iter().try_for_each(|name| fs::create_dir_all(at(name)))?;
        let _mapped = [self.stage.image.mapped(&self.ids, &at("image"))?, mounted_disk.mapped(&self.ids, &at("disk"))?];
        let options = format!(
            "lowerdir={0}/image,upperdir={0}/disk/upper,workdir={0}/disk/work,redirect_dir=on,xino=on,index=off,metacopy=off",
            folder.path().display()
        );
        let overlay = Mount::new("overlay", "overlay".as_ref(), &at("root"), MsFlags::MS_NOATIME, &options)?;
        Ok(Root { overlay, _mapped, mounted_disk, disk, folder })
    }

    fn launch(&self, snapshot: &Snapshot, load: Load) -> Result<Running> {
        let mut running = Running { name: container_name(), pid: String::new(), root: self.mount(snapshot)? };
        let mut config = oci_config(&running.root.overlay.0, load);
        let ids = json!([{ "containerID": 0, "hostID": ROOT, "size": IDS }]);
        config["linux"]["namespaces"].as_array_mut().context("no namespaces")?.push(json!({ "type": "user" }));
        (config["linux"]["uidMappings"], config["linux"]["gidMappings"]) = (ids.clone(), ids);
        config["annotations"] = json!({ "org.criu.config": CRIU_CONFIG });
        fs::write(running.file("config.json"), config.to_string())?;

        let mut runc = running.runc();
        match &snapshot.images {
            None => runc.arg("run"),
            Some(images) => runc.arg("restore").args(running.criu_folders(images.path())),
        };
        runc.args(["--detach", "--pid-file"]).arg(running.file("pid")).arg("--bundle").arg(running.root.folder.path());
        runc.arg(&running.name).run_detached(&running.file("log"))?;
        running.pid = fs::read_to_string(running.file("pid"))?;
        if snapshot.images.is_some() {
            // runc leaves a restored network namespace empty.
            running.enter().args(["ip", "link", "set", "lo", "up"]).run()?;
        }
        Ok(running)
    }
}

struct Running {
    name: String,
    pid: String,
    root: Root,
}

impl Running {
    fn file(&self, name: &str) -> PathBuf {
        self.root.folder.path().join(name)
    }

    fn runc(&self) -> Command {
        let mut runc = command(RUNC);
        runc.env("PATH", format!("{PROGRAMS}:{}", env::var("PATH").unwrap_or_default()));
        runc.args(["--root", "/run/runc", "--log"]).arg(self.file("log"));
        runc
    }

    fn criu_folders(&self, images: &Path) -> [String; 2] {
        [format!("--image-path={}", images.display()), format!("--work-path={}", self.root.folder.path().display())]
    }

    /// Quicker than `runc exec`.
    fn enter(&self) -> Command {
        let mut enter = command("nsenter");
        enter.args(["--user", "--mount", "--pid", "--net", "--ipc", "--uts", "--target", &self.pid]);
        enter.env_clear().env("PATH", PATH);
        enter
    }

    fn clone_disk(&self) -> Result<Disk> {
        self.root.mounted_disk.while_frozen(|| self.root.disk.reflink())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.runc().args(["delete", "--force", &self.name]).run_or_say();
    }
}

pub struct Container<'a> {
    bare: &'a Bare<'a>,
    load: Load,
    running: Option<Running>,
}

impl Container<'_> {
    fn running(&self) -> Result<&Running> {
        self.running.as_ref().context("the container has ended")
    }
}

impl Guest for Container<'_> {
    fn run(&mut self, argv: &[&str]) -> Result<String> {
        self.running()?.enter().args(argv).run()
    }
}

impl Side for Container<'_> {
    type Snapshot = Snapshot;

    fn snapshot(&mut self) -> Result<Snapshot> {
        let running = self.running()?;
        let snapshot = match self.load {
            Load::NoProcess => Snapshot { disk: running.clone_disk()?, images: None },
            Load::Server => {
                let images = self.bare.stage.folder_on_pool()?;
                chown(&images, Some(ROOT), Some(ROOT))?;
                running.runc().args(["pause", &running.name]).run()?;
                let mut checkpoint = running.runc();
                checkpoint.args(["checkpoint", "--leave-running"]).args(running.criu_folders(images.path()));
                let disk = checkpoint.arg(&running.name).run().and_then(|_| running.clone_disk());
                running.runc().args(["resume", &running.name]).run()?;
                Snapshot { disk: disk?, images: Some(images) }
            }
        };
        // One call for the clone and all the images is quicker than one for each.
        stage::sync(snapshot.disk.path()).map(|()| snapshot)
    }

    fn abandon(&mut self) -> Result<()> {
        self.running = None;
        Ok(())
    }

    fn rollback(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.running = Some(self.bare.launch(snapshot, self.load)?);
        self.run(self.load.first_command()).map(drop)
    }
}
