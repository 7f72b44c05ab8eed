use sandtree_client::proto::SandboxState;

use super::*;

fn snapshot(id: impl ToString, parent: impl ToString) -> Snapshot {
    let kind = SnapshotKind::Requested.into();
    Snapshot { id: id.to_string(), parent_id: parent.to_string(), kind, ..Default::default() }
}

fn sandbox(id: &str, on: &str) -> Sandbox {
    Sandbox { id: id.into(), nearest_snapshot_id: on.into(), state: SandboxState::Running.into(), ..Default::default() }
}

#[test]
fn branches_and_sandboxes_hang_from_their_snapshots() {
    let snapshots = [
        Snapshot { kind: SnapshotKind::Template.into(), template: "base".into(), ..snapshot("root", "") },
        Snapshot {
            name: "built".into(),
            memory_bytes: 1024,
            disk_bytes: 1024,
            git_commit: "0123456789abcdef".into(),
            commands: ["a", "b", "c", "d"].map(String::from).into(),
            command_count: 70,
            ..snapshot("one", "root")
        },
        snapshot("side", "root"),
        snapshot("two", "one"),
        Snapshot { cold_only_reason: "another CPU".into(), ..snapshot("other", "unlisted") },
    ];
    let sandboxes = [sandbox("sb-1", "side"), sandbox("sb-2", "one"), sandbox("sb-3", "")];
    let expected = "\
● root  template base, 0 B
├─● side  requested, 0 B
│ └─▶ sb-1 running
● one (built)  requested, 2.00 KiB, git 0123456789
│   … 67 earlier commands
│   $ b
│   $ c
│   $ d
├─▶ sb-2 running
● two  requested, 0 B

● other  requested, 0 B, cold only

▶ sb-3 running, with no snapshot above it";
    assert_eq!(draw::lines(&Forest::new(&snapshots, &sandboxes)).join("\n"), expected);
}

#[test]
fn json_is_flat_with_parents_first() {
    let (snapshots, sandboxes) = ([snapshot("b", "a"), snapshot("a", "")], [sandbox("sb-1", "b")]);
    let json = Forest::new(&snapshots, &sandboxes).json();
    assert_eq!([&json[0]["id"], &json[1]["id"], &json[1]["parent_id"]], ["a", "b", "a"]);
    assert_eq!([&json[0]["sandboxes"], &json[1]["sandboxes"]].map(Value::to_string), ["[]", r#"["sb-1"]"#]);
}

#[test]
fn depth_costs_neither_stack_nor_width() {
    // Each link has a dead end too, by turns older and newer than the next link.
    let mut snapshots = vec![snapshot(0, "")];
    for depth in 1..=10_000 {
        let mut pair = [snapshot(depth, depth - 1), snapshot(format!("end{depth}"), depth - 1)];
        pair.rotate_left(depth % 2);
        snapshots.extend(pair);
    }
    let check = move || {
        let forest = Forest::new(&snapshots, &[]);
        let lines = draw::lines(&forest);
        assert_eq!(lines.len(), snapshots.len());
        assert!(lines.iter().all(|line| line.starts_with('●') || line.starts_with("├─●")));
        assert_eq!(forest.json().as_array().unwrap().len(), snapshots.len());
        assert_eq!(dot::lines(&forest).iter().filter(|line| line.contains("->")).count(), snapshots.len() - 1);
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(check).unwrap().join().unwrap();
}

#[test]
fn a_command_stays_text() {
    let commands = vec!["echo \"]; \\N &lt; \x1b\n\u{ffff}\\".into()];
    let snapshots = [Snapshot { commands, command_count: 1, ..snapshot("a", "") }];
    let forest = Forest::new(&snapshots, &[]);
    assert_eq!(draw::lines(&forest)[1], "    $ echo \"]; \\N &lt; \\u{1b}\\n\u{ffff}\\");
    let label = r#"a\lrequested, 0 B\l$ echo \"]; \\N &amp;lt; \\u{1b}\\n�\\\l"#;
    assert_eq!(dot::lines(&forest)[2], format!("  \"a\" [label=\"{label}\"];"));
}
