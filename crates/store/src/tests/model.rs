//! Runs random operations against the store and a simple model, with and without crashes.

use std::collections::{BTreeSet, HashSet};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::crash::{self, Crash};
use super::*;
use crate::catalog::{Sql, count};
use crate::layer::Layer;
use crate::node::Entry;

type Writes = Vec<(u64, u8)>;

/// Each `usize` picks among whatever exists at the time.
#[derive(Clone, Debug)]
enum Op {
    Take { parent: usize, memory: Writes, disk: Writes, implicit: bool, booted: bool, sandbox: Option<usize> },
    TemplateRoot(Writes),
    ReplaceTemplate(u8),
    Delete(usize),
    Stand { sandbox: usize, on: Option<(usize, usize)>, durability: Durability },
    Pin(usize),
    Unpin(usize),
    Transfer(usize),
    Collect { thorough: bool },
}

fn ops(count: usize) -> impl Strategy<Value = Vec<Op>> {
    // Few pages and few values, so that snapshots overwrite, repeat and zero each other's pages.
    let memory = || vec((prop_oneof![0..5_u64, 62..66_u64, 4094..4098_u64, Just(MEMORY_PAGES - 1)], 0..4_u8), 0..9);
    let disk = vec((prop_oneof![0..3_u64, 63..65_u64, Just(DISK_PAGES - 1)], 0..3_u8), 0..3);
    let pick = || 0..1000_usize;
    let take = (pick(), memory(), disk, 0..5, 0..12, prop::option::weighted(0.2, 0..2_usize));
    let durability = prop_oneof![Just(Durability::Lazy), Just(Durability::Synced)];
    let op = prop_oneof![
        12 => take.prop_map(|(parent, memory, disk, implicit, booted, sandbox)| {
            Op::Take { parent, memory, disk, implicit: implicit == 0, booted: booted == 0, sandbox }
        }),
        1 => memory().prop_map(Op::TemplateRoot),
        1 => (0..3_u8).prop_map(Op::ReplaceTemplate),
        7 => pick().prop_map(Op::Delete),
        3 => (0..2_usize, prop::option::of((pick(), pick())), durability)
            .prop_map(|(sandbox, on, durability)| Op::Stand { sandbox, on, durability }),
        1 => pick().prop_map(Op::Pin),
        2 => pick().prop_map(Op::Unpin),
        1 => pick().prop_map(Op::Transfer),
        5 => any::<bool>().prop_map(|thorough| Op::Collect { thorough }),
    ];
    vec(op, count)
}

#[derive(Clone, Default)]
struct Node {
    parent: Option<SnapshotId>,
    memory: Pages,
    /// Which snapshot stored each page of `memory`.
    births: BTreeMap<u64, SnapshotId>,
    disk: Pages,
    implicit: bool,
    deleted: bool,
    freed: bool,
}

/// What a crash must leave as it was before an operation, or as it was after it.
#[derive(Clone, Debug, PartialEq)]
struct Promised {
    explicit: BTreeSet<SnapshotId>,
    sandboxes: Vec<[Option<SnapshotId>; 2]>,
    root: Option<SnapshotId>,
}

struct World {
    store: Store,
    nodes: BTreeMap<SnapshotId, Node>,
    order: Vec<SnapshotId>,
    sandboxes: [(SandboxId, [Option<SnapshotId>; 2]); 2],
    template: Template,
    root: Option<SnapshotId>,
    pins: Vec<Pin>,
}

fn apply(pages: &mut Pages, writes: &[(u64, u8)]) {
    pages.extend(writes.iter().copied());
    pages.retain(|_, value| *value != 0);
}

impl World {
    fn new(store: Store) -> Self {
        let sandboxes = [(); 2].map(|()| (SandboxId::random(), [None, None]));
        for (id, _) in &sandboxes {
            store.insert_sandbox(&owner(), standing(id, None, None), Durability::Synced).unwrap();
        }
        let template = store.put_template(&template("base", &[add_blob(&store, b"first")], "")).unwrap();
        Self { store, nodes: BTreeMap::new(), order: Vec::new(), sandboxes, template, root: None, pins: Vec::new() }
    }

    fn held(&self, id: &SnapshotId) -> bool {
        let by_rows = self.sandboxes.iter().flat_map(|(_, on)| on).chain([&self.root]).flatten();
        by_rows.chain(self.pins.iter().map(Pin::id)).any(|held| held == id)
    }

    fn usable(&self) -> Vec<SnapshotId> {
        self.order.iter().filter(|id| !self.nodes[*id].deleted || self.held(id)).cloned().collect()
    }

    fn pick(&self, choice: usize) -> Option<Pin> {
        let usable = self.usable();
        usable.get(choice % usable.len().max(1)).map(|id| self.store.pin(id).unwrap())
    }

    fn add(&mut self, id: &SnapshotId, mut node: Node, memory: &[(u64, u8)], disk: &[(u64, u8)]) {
        let before = node.memory.clone();
        apply(&mut node.memory, memory);
        apply(&mut node.disk, disk);
        let birth = |(page, value): (&u64, &u8)| {
            (*page, if before.get(page) == Some(value) { &node.births[page] } else { id }.clone())
        };
        node.births = node.memory.iter().map(birth).collect();
        self.nodes.insert(id.clone(), Node { deleted: false, ..node });
        self.order.push(id.clone());
    }

    /// Returns whether the operation promises that all so far is durable.
    fn run(&mut self, op: &Op) -> bool {
        let store = self.store.clone();
        match op {
            Op::Take { parent, memory, disk, implicit, booted, sandbox } => {
                let parent = self.pick(*parent);
                let (snapshot, ..) = try_step(&store, parent.as_ref(), memory, disk, |new, id| {
                    (new.implicit, new.booted, new.blobs) = (*implicit, *booted, self.template.blobs.clone());
                    new.advance = sandbox.map(|i| {
                        let (sandbox, [head, base]) = &mut self.sandboxes[i];
                        standing(sandbox, Some(head.insert(id.clone())), base.as_ref())
                    });
                })
                .unwrap();
                let mut node = parent.as_ref().map(|parent| self.nodes[parent.id()].clone()).unwrap_or_default();
                (node.parent, node.implicit) = (parent.map(|parent| parent.id().clone()), *implicit);
                if *booted {
                    node.memory.clear();
                }
                self.add(&snapshot.id, node, memory, disk);
            }
            Op::TemplateRoot(memory) => {
                let root = TemplateRoot { revision: self.template.revision, key: "small".into() };
                let (snapshot, ..) =
                    try_step(&store, None, memory, &[], |new, _| new.template_root = Some(root)).unwrap();
                self.add(&snapshot.id, Node { implicit: true, ..Node::default() }, memory, &[]);
                self.root = Some(snapshot.id);
            }
            Op::ReplaceTemplate(image) => {
                let meta = self.template.revision.to_string();
                self.template = store.put_template(&template("base", &[add_blob(&store, &[*image])], &meta)).unwrap();
                self.root = None;
            }
            Op::Delete(choice) => {
                let Some(pin) = self.pick(*choice).filter(|pin| !self.nodes[pin.id()].deleted) else { return false };
                self.nodes.get_mut(pin.id()).unwrap().deleted = true;
                self.root.take_if(|root| root == pin.id());
                delete(pin);
            }
            Op::Stand { sandbox, on, durability } => {
                let pins = [on.and_then(|on| self.pick(on.0)), on.and_then(|on| self.pick(on.1))];
                let [head, base] = pins.map(|pin| pin.map(|pin| pin.id().clone()));
                let (id, on) = &mut self.sandboxes[*sandbox];
                store.update_sandbox(standing(id, head.as_ref(), base.as_ref()), *durability).unwrap();
                *on = [head, base];
                return *durability == Durability::Synced;
            }
            Op::Pin(choice) => {
                self.pins.extend(self.pick(*choice));
                return false;
            }
            Op::Unpin(choice) => {
                if !self.pins.is_empty() {
                    self.pins.remove(choice % self.pins.len());
                }
                return false;
            }
            Op::Transfer(choice) => {
                let Some(pin) = self.pick(*choice) else { return false };
                let bytes = exported(&pin, &pin.snapshot().blobs);
                let (snapshot, _) = store.import(&bytes[..], IMPORT).unwrap().commit().unwrap();
                let [memory, disk] = [&self.nodes[pin.id()].memory, &self.nodes[pin.id()].disk].map(Pages::clone);
                self.add(&snapshot.id, Node::default(), &Writes::from_iter(memory), &Writes::from_iter(disk));
            }
            Op::Collect { thorough } => {
                let now = SystemTime::now() + Duration::from_secs(7200);
                store.collect_with(CollectOptions { now, thorough: *thorough }).unwrap();
                for id in self.order.clone() {
                    let held = self.held(&id);
                    let node = self.nodes.get_mut(&id).unwrap();
                    node.freed |= (node.deleted || node.implicit) && !held;
                    node.deleted |= node.freed;
                }
                self.check_contents();
                if *thorough {
                    self.check_nothing_is_wasted();
                }
                return false;
            }
        }
        true
    }

    fn promised(&self) -> Promised {
        let explicit = self.nodes.iter().filter(|(_, node)| !node.deleted && !node.implicit);
        Promised {
            explicit: explicit.map(|(id, _)| id.clone()).collect(),
            sandboxes: self.sandboxes.iter().map(|(_, on)| on.clone()).collect(),
            root: self.root.clone(),
        }
    }

    fn check_tree(&self) {
        let shown_parent = |id: &SnapshotId| {
            let ancestors = std::iter::successors(self.nodes[id].parent.clone(), |id| self.nodes[id].parent.clone());
            ancestors.into_iter().find(|id| !self.nodes[id].deleted)
        };
        let tree = |id: &SnapshotId| std::iter::successors(Some(id.clone()), |id| self.nodes[id].parent.clone()).last();
        let expected = self.order.iter().filter(|id| !self.nodes[*id].deleted);
        let expected: Vec<_> = expected.map(|id| (id.clone(), shown_parent(id), tree(id))).collect();
        let found: Vec<_> = listed(&self.store).into_iter().map(|it| (it.id, it.parent, Some(it.tree))).collect();
        assert_eq!(found, expected);
    }

    fn check_contents(&self) {
        for id in self.usable() {
            let pin = self.store.pin(&id).unwrap();
            assert_eq!(memory_of(&pin), self.nodes[&id].memory);
            assert_eq!(disk_of(&pin), self.nodes[&id].disk);
            assert_eq!(pin.artifacts().unwrap(), *STATE);
        }
    }

    /// The layers hold exactly the pages that the model needs, and exactly the nodes that can be reached.
    fn check_nothing_is_wasted(&self) {
        fn reach(store: &Store, entry: Entry, level: u32, found: &mut HashSet<u64>) {
            if !entry.is_zero() && found.insert(entry.place) && level > 0 {
                store.0.layers.node(entry).unwrap().iter().for_each(|below| reach(store, *below, level - 1, found));
            }
        }
        let (mut pages, mut nodes) = (BTreeSet::new(), HashSet::new());
        for (id, node) in self.nodes.iter().filter(|(_, node)| !node.freed) {
            pages.extend(&node.births);
            let pin = self.store.pin(id).unwrap();
            for index in [pin.record().memory, pin.record().disk] {
                reach(&self.store, index.root, index.top(), &mut nodes);
            }
        }
        let layers = self.store.0.catalog.read(|db| db.all("SELECT seq FROM layers", [], |row| count(row, 0))).unwrap();
        let headers: Vec<_> =
            layers.iter().map(|seq| Layer::open(&self.store.0.layout, *seq).unwrap().header).collect();
        assert_eq!(headers.iter().map(|header| header.pages).sum::<u64>(), pages.len() as u64);
        assert_eq!(headers.iter().map(|header| header.nodes).sum::<u64>(), nodes.len() as u64);
    }

    fn check_recovery(&self, root: &Path, allowed: &[Promised]) {
        let store = Store::open(root).unwrap();
        let snapshots = listed(&store);
        let found = Promised {
            explicit: snapshots.iter().filter(|it| !it.implicit).map(|it| it.id.clone()).collect(),
            sandboxes: store.sandboxes(0, 10).unwrap().into_iter().map(|row| [row.head, row.base]).collect(),
            root: store
                .template_root(store.template(&owner(), &name("base")).unwrap().revision, "small")
                .unwrap()
                .map(|root| root.id),
        };
        assert!(allowed.contains(&found), "found {found:?}, allowed {allowed:?}");
        let report = store.fsck().unwrap();
        assert!(report.is_clean(), "{report:?}");
        // The collection that the crash interrupted goes on.
        store.collect().unwrap();
        for id in found.explicit.iter().chain(found.sandboxes.iter().flatten().flatten()).chain(&found.root) {
            let pin = store.pin(id).unwrap();
            assert_eq!(pages_in(&File::open(pin.flat_file().unwrap()).unwrap()), self.nodes[id].memory);
            assert_eq!(pages_in(&File::open(pin.disk_path()).unwrap()), self.nodes[id].disk);
        }
        empty(&store);
    }
}

fn empty(store: &Store) {
    store.sandboxes(0, 10).unwrap().iter().for_each(|row| store.delete_sandbox(&row.id, Durability::Lazy).unwrap());
    store.delete_template(&owner(), &name("base")).unwrap();
    listed(store).into_iter().for_each(|it| store.delete_snapshot(&it.id).unwrap());
    collect_after(store, 2);
    assert_eq!(stored_files(store), [""; 0]);
}

/// Returns the number of crashes that it recovered from.
fn play(folder: &Path, ops: &[Op], with_crashes: bool) -> usize {
    crash::stop_watching();
    let root = tempfile::tempdir_in(folder).unwrap();
    let store = Store::open(root.path()).unwrap();
    if with_crashes {
        crash::watch(root.path());
    }
    let mut world = World::new(store);
    crash::inspect(|_, _| {});
    // Every state since the last that was promised to be durable.
    let mut history = vec![world.promised()];
    let mut crashes = 0;
    for op in ops {
        let durable = world.run(op);
        world.check_tree();
        history.push(world.promised());
        crash::inspect(|image, finished| {
            let states = match (image.crash, finished) {
                (Crash::NamesAhead, _) if !(durable && finished) => history.len(),
                (_, false) => 2,
                (_, true) => 1,
            };
            world.check_recovery(image.folder.path(), &history[history.len() - states..]);
            crashes += 1;
        });
        if durable {
            history = vec![world.promised()];
        }
    }
    crash::stop_watching();
    world.check_contents();
    assert!(world.store.fsck().unwrap().is_clean());
    world.pins.clear();
    empty(&world.store);
    crashes
}

pub(super) fn play_random(folder: &Path, seed: u8, cases: u32, length: usize, with_crashes: bool) {
    let config = Config { cases, failure_persistence: None, max_shrink_iters: 50, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]));
    let result = runner.run(&ops(length), |ops| {
        prop_assert_eq!(play(folder, &ops, with_crashes) > length, with_crashes);
        Ok(())
    });
    result.unwrap();
}

#[test]
fn the_store_agrees_with_the_model() {
    play_random(Path::new("/dev/shm"), 1, 30, 80, false);
}

#[test]
fn a_crash_at_any_step_of_random_operations_loses_nothing() {
    play_random(Path::new("/dev/shm"), 2, 2, 30, true);
}

/// Leaves to no chance that a rewrite, an import, the removal of a blob and a lazy move are interrupted.
#[test]
fn a_crash_at_any_step_of_each_kind_of_write_loses_nothing() {
    let take = |parent, memory| Op::Take {
        parent,
        memory,
        disk: vec![(1, 1)],
        implicit: false,
        booted: false,
        sandbox: Some(0),
    };
    let ops = [
        Op::TemplateRoot(fill(0..8, 1)),
        take(0, fill(0..4, 2)),
        take(1, fill(0..2, 3)),
        Op::Transfer(2),
        Op::ReplaceTemplate(1),
        Op::Collect { thorough: false },
        Op::Delete(1),
        Op::Delete(0),
        Op::Collect { thorough: false },
        Op::Delete(1),
        Op::Stand { sandbox: 0, on: None, durability: Durability::Lazy },
        Op::Collect { thorough: true },
    ];
    assert!(play(Path::new("/dev/shm"), &ops, true) > 150);
}
