//! A seeded mix of operations and faults. A model says what each sandbox and snapshot holds, and every restore is
//! checked against it. `make chaos` runs it at length.

use std::{collections::BTreeMap, time::Duration};

use rand::{Rng, SeedableRng, rngs::StdRng};
use sandtree_client::{
    Client, CommandOptions, CreateOptions, Sandbox, SnapshotFilter, SnapshotOptions, proto::SandboxState,
};
use sandtree_tests::{
    FullDisk, TIME_LIMIT, client, eventually, is_emulated, kill_newest_vm, power_cut, random_bytes, restart_daemon,
    settle, sha256, stored_files,
};

const PAGE: usize = 4096;
const PAGES: usize = 64;
/// One in the guest's memory, and one on its disk.
const FILES: [&str; 2] = ["/dev/shm/data", "data"];
const MOST_SANDBOXES: usize = 4;
const MOST_SNAPSHOTS: usize = 40;
const OPERATIONS_PER_FAULT: usize = 20;

type Content = [Vec<u8>; 2];

#[derive(Clone)]
struct Modelled {
    id: String,
    now: Content,
}

struct Chaos {
    random: StdRng,
    client: Client,
    sandboxes: Vec<Modelled>,
    snapshots: Vec<(String, Content)>,
    counts: BTreeMap<&'static str, usize>,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

async fn dd(sandbox: &Sandbox, arguments: &[String], input: Vec<u8>) -> Vec<u8> {
    let argv = ["dd", "status=none", "bs=256k"].map(String::from).into_iter().chain(arguments.iter().cloned());
    let result = sandbox.run(CommandOptions::new(argv).stdin(input).timeout(TIME_LIMIT)).await.unwrap();
    assert!(result.success(), "{result:?}");
    result.stdout.bytes
}

impl Chaos {
    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    fn handle(&self, at: usize) -> Sandbox {
        self.client.sandbox(&self.sandboxes[at].id)
    }

    async fn check(&mut self, at: usize) {
        let sandbox = self.handle(at);
        let memory = sandbox.files().read(FILES[0]).await.unwrap();
        // Past the guest's cache, so that it is the disk that answers.
        let disk = dd(&sandbox, &[format!("if={}", FILES[1]), "iflag=direct".into()], Vec::new()).await;
        let expected = self.sandboxes[at].now.each_ref().map(|bytes| sha256(bytes));
        assert_eq!([sha256(&memory), sha256(&disk)], expected, "{}", sandbox.id());
        self.count("checks");
    }

    async fn write(&mut self, at: usize) {
        let (file, page) = (self.random.random_range(0..2), self.random.random_range(0..PAGES - 8));
        let length = PAGE * self.random.random_range(1..=8);
        let data =
            if self.random.random_ratio(1, 5) { vec![0; length] } else { random_bytes(self.random.random(), length) };
        self.sandboxes[at].now[file][page * PAGE..][..length].copy_from_slice(&data);
        let arguments = [
            format!("of={}", FILES[file]),
            format!("seek={}", page * PAGE),
            "oflag=seek_bytes".into(),
            "conv=notrunc".into(),
        ];
        dd(&self.handle(at), &arguments, data).await;
    }

    async fn snapshot(&mut self, at: usize, options: SnapshotOptions) {
        let id = self.handle(at).snapshot(options).await.unwrap().id;
        self.snapshots.push((id, self.sandboxes[at].now.clone()));
    }

    async fn roll_back(&mut self, at: usize, to: usize) {
        let (id, content) = self.snapshots[to].clone();
        self.handle(at).rollback(&id).await.unwrap();
        self.sandboxes[at].now = content;
        self.check(at).await;
    }

    async fn add(&mut self, sandbox: Sandbox, content: Content) {
        self.sandboxes.push(Modelled { id: sandbox.id().into(), now: content });
        self.check(self.sandboxes.len() - 1).await;
    }

    async fn operate(&mut self, roll: u32) {
        let (at, snapshot) =
            (self.random.random_range(0..self.sandboxes.len()), self.random.random_range(0..self.snapshots.len()));
        let (room, spare) = (self.sandboxes.len() < MOST_SANDBOXES, self.snapshots.len() > 1);
        let name = match roll {
            0..25 if self.snapshots.len() < MOST_SNAPSHOTS => {
                self.snapshot(at, SnapshotOptions::default()).await;
                "snapshot"
            }
            25..33 => {
                self.roll_back(at, snapshot).await;
                "rollback"
            }
            33..36 if room => {
                let fork = self.handle(at).fork(1).await.unwrap().remove(0);
                self.add(fork, self.sandboxes[at].now.clone()).await;
                "fork"
            }
            36..38 if room => {
                let (id, content) = self.snapshots[snapshot].clone();
                self.add(self.client.create(CreateOptions::snapshot(id)).await.unwrap(), content).await;
                "create"
            }
            38..40 => {
                self.handle(at).pause().await.unwrap();
                self.check(at).await;
                "pause and wake"
            }
            40..44 if self.sandboxes.len() > 1 => {
                self.client.sandbox(self.sandboxes.remove(at).id).delete().await.unwrap();
                "remove"
            }
            64..68 => {
                // A container's snapshots differ greatly with and without a process.
                let toggle = "pkill -x sleep || { sleep 100000 & }";
                assert!(
                    self.handle(at).run(CommandOptions::shell(toggle).timeout(TIME_LIMIT)).await.unwrap().success()
                );
                "start or end a process"
            }
            0..25 | 44..64 if spare => {
                self.client.delete_snapshot(&self.snapshots.remove(snapshot).0).await.unwrap();
                "delete snapshot"
            }
            _ => {
                self.write(at).await;
                "write"
            }
        };
        self.count(name);
    }

    /// What a guest has synced must outlast a crash.
    async fn sync_all(&self) {
        for at in 0..self.sandboxes.len() {
            assert!(self.handle(at).run(CommandOptions::new(["sync"]).timeout(TIME_LIMIT)).await.unwrap().success());
        }
    }

    /// Resumes each sandbox that has failed, and checks its disk. Its memory is gone, and is written again.
    async fn resume_failed(&mut self) {
        for at in 0..self.sandboxes.len() {
            if self.handle(at).info().await.unwrap().state() == SandboxState::Failed {
                self.handle(at).resume().await.unwrap();
                self.handle(at).files().write(FILES[0], self.sandboxes[at].now[0].clone()).await.unwrap();
                self.check(at).await;
            }
        }
    }

    async fn fault(&mut self, number: usize) {
        let (at, delay) = (
            self.random.random_range(0..self.sandboxes.len()),
            Duration::from_millis(self.random.random_range(0..400)),
        );
        let name = match number % 17 {
            2 if is_emulated() => {
                self.snapshot(at, SnapshotOptions::default()).await;
                self.write(at).await;
                self.sync_all().await;
                power_cut();
                self.client = client();
                self.resume_failed().await;
                "fault: power cut"
            }
            0 | 4 | 8 | 11 | 14 => {
                let (roll, signal) = (self.random.random_range(0..40), if number % 17 == 8 { "TERM" } else { "KILL" });
                tokio::join!(self.operate(roll), restart_daemon(signal, format!("sleep {}", delay.as_secs_f64())));
                for sandbox in self.client.sandboxes(Default::default()).await.unwrap() {
                    assert_eq!(sandbox.state(), SandboxState::Running, "{sandbox:?}");
                }
                "fault: daemon ended in mid-call"
            }
            1 | 5 | 9 | 12 | 15 => {
                self.sync_all().await;
                kill_newest_vm();
                let all = async || self.client.sandboxes(Default::default()).await.unwrap();
                eventually(true, async || all().await.iter().any(|sandbox| sandbox.state() == SandboxState::Failed))
                    .await;
                self.resume_failed().await;
                "fault: guest killed"
            }
            6 | 13 => {
                let disk = FullDisk;
                disk.leave_mib(400);
                self.handle(at).snapshot(SnapshotOptions::default()).await.unwrap_err();
                self.write(at).await;
                "fault: disk nearly full"
            }
            _ => {
                let options = SnapshotOptions::default().request_id(format!("fault {number}"));
                let _ = tokio::time::timeout(delay / 2, self.handle(at).snapshot(options.clone())).await;
                self.snapshot(at, options).await;
                "fault: client hung up"
            }
        };
        self.count(name);
    }
}

#[tokio::test]
async fn no_mix_of_operations_and_faults_loses_or_leaks_anything() {
    let (seed, operations) = (setting("CHAOS_SEED", 1), usize::try_from(setting("CHAOS_OPERATIONS", 80)).unwrap());
    let inventory = settle().await;
    let (random, label) = (StdRng::seed_from_u64(seed), ("chaos", "yes"));
    let mut chaos =
        Chaos { random, client: client(), sandboxes: Vec::new(), snapshots: Vec::new(), counts: BTreeMap::new() };

    let first = chaos
        .client
        .create(CreateOptions::template("base").memory_mib(256).disk_mib(64).label(label.0, label.1))
        .await
        .unwrap();
    let content = [0, 1].map(|file| random_bytes(seed + file, PAGES * PAGE));
    for (path, bytes) in FILES.iter().zip(&content) {
        first.files().write(path, bytes.clone()).await.unwrap();
    }
    let layers = stored_files().matches(".layer").count();
    chaos.add(first, content).await;
    chaos.snapshot(0, SnapshotOptions::default()).await;
    for number in 0..operations {
        let roll = chaos.random.random_range(0..100);
        chaos.operate(roll).await;
        if number % OPERATIONS_PER_FAULT == OPERATIONS_PER_FAULT - 1 {
            chaos.fault(number / OPERATIONS_PER_FAULT).await;
            println!("after {} operations: {:?}", number + 1, chaos.counts);
        }
    }

    let listed = chaos.client.snapshots(SnapshotFilter::default().label(label.0, label.1)).await.unwrap();
    let requested = listed.iter().filter(|snapshot| snapshot.kind() == sandtree_client::proto::SnapshotKind::Requested);
    assert_eq!(
        requested.map(|snapshot| &snapshot.id).collect::<Vec<_>>(),
        chaos.snapshots.iter().map(|(id, _)| id).collect::<Vec<_>>()
    );
    assert_eq!(chaos.client.sandboxes(Default::default()).await.unwrap().len(), chaos.sandboxes.len());
    for snapshot in 0..chaos.snapshots.len() {
        chaos.roll_back(0, snapshot).await;
    }
    assert_eq!(chaos.client.check_store().await.unwrap().damage, []);
    sandtree_tests::cli(&["rm", "--label", "chaos=yes"]);
    sandtree_tests::cli(&["snapshots", "rm", "--label", "chaos=yes"]);
    assert_eq!(settle().await, inventory);
    assert_eq!(stored_files().matches(".layer").count(), layers);
    println!("seed {seed}: nothing lost and nothing leaked: {:?}", chaos.counts);
}
