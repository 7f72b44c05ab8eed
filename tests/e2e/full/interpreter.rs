//! The code interpreter's slow corners.

use sandtree_client::{CellEvent, CellStatus, CreateOptions, ErrorReason};
use sandtree_tests::{TestBox, assert_fails, cli, cli_command, eventually};

use super::cells::{cell, interrupted, python, run, value};
use crate::terminal::Terminal;

#[tokio::test]
async fn a_cell_that_runs_through_a_fork_is_reseeded_and_can_be_undone() {
    let sandbox = python().await;
    let code =
        "import os, random, time\nprint(1)\nwhile not os.path.exists('go'): time.sleep(0.1)\nx = random.random()";
    let mut running = sandbox.stream_code(cell(code)).await.unwrap();
    assert!(matches!(running.next().await.unwrap(), Some(CellEvent::Stdout(_))));
    let fork = sandbox.forks(1).await.remove(0);
    for each in [&sandbox, &fork] {
        each.sh("touch go").await;
    }
    assert!(running.collect().await.unwrap().success());
    let drawn = value(&sandbox, "x").await;
    assert_ne!(value(&fork, "x").await, drawn);

    sandbox.snap().await;
    assert_eq!(run(&sandbox, cell("os.abort()")).await.end.status(), CellStatus::Crashed);
    cli(&["undo", sandbox.id()]);
    assert_eq!(value(&sandbox, "x").await, drawn);
}

#[tokio::test]
async fn contexts_follow_the_sandboxs_user_folder_and_variables() {
    let look = "import getpass, os; getpass.getuser(), os.getcwd(), os.environ.get('K')";
    let origin = python().await;
    let derived = async |flags: &[&str]| {
        cli(&[&["templates", "build", "derived", "--from", &origin.snap().await], flags].concat());
        let sandbox = TestBox::with(CreateOptions::template("derived").env("K", "v")).await;
        cli(&["templates", "rm", "derived"]);
        sandbox
    };
    let moved = derived(&["--cwd", "/tmp"]).await;
    moved.sh("echo 'raise SystemExit' | tee random.py >zmq.py; echo 'n = 3' >own.py").await;
    assert_eq!(value(&moved, look).await, "('user', '/tmp', 'v')");
    assert_eq!(value(&moved, "import own; own.n").await, "3");

    let roots = derived(&["--user", "root"]).await;
    assert!(value(&roots, look).await.starts_with("('root', "));
    roots.create_context("etc", "bash", "/etc").await.unwrap();
    let pid = roots.restart_context("etc").await.unwrap().pid;
    assert_eq!(run(&roots, cell("echo $$ $PWD").context("etc")).await.stdout, format!("{pid} /etc\n"));
    assert!(cli(&["contexts", "ls", roots.id()]).contains("/etc"));
    cli(&["contexts", "rm", roots.id(), "etc"]);
    eventually("gone".into(), async || roots.sh(&format!("[ -e /proc/{pid} ] || echo gone")).await).await;
}

#[tokio::test]
async fn a_screenshot_past_its_limit_is_refused() {
    let sandbox = TestBox::new().await;
    let program = "/usr/local/bin/sandtree-desktop";
    sandbox.sh(&format!("printf '#!/bin/sh\\nhead -c 16777217 /dev/zero' | sudo install /dev/stdin {program}")).await;
    assert_fails(sandbox.desktop().screenshot().await, ErrorReason::LimitReached, "16777216");
}

#[tokio::test]
async fn a_file_is_run_as_a_whole_program_and_a_piped_repl_runs_its_last_cell() {
    let folder = tempfile::tempdir().unwrap();
    let output = |arguments: &[&str], code: &str| {
        let file = folder.path().join("code");
        std::fs::write(&file, code).unwrap();
        let output = cli_command(arguments).stdin(std::fs::File::open(file).unwrap()).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    };
    let python = "import atexit, time, concurrent.futures as f\natexit.register(print, __file__)\n\
        _ = f.ThreadPoolExecutor().submit(lambda: (time.sleep(2), print('late')))";
    assert_eq!(output(&["run", "--language", "python", "-"], python), (0, "late\n/home/user/main.py\n".into()));
    let bash = "trap 'echo end' EXIT; if [[ ${BASH_SOURCE[0]} == $0 ]]; then exit 3; fi";
    assert_eq!(output(&["run", "--language", "bash", "-"], bash), (3, "end\n".into()));
    assert_eq!(output(&["repl"], "n = 2\nfor i in range(n):\n  print(i)\n"), (0, "0\n1\n".into()));
}

#[tokio::test]
async fn ctrl_c_interrupts_a_cell_in_the_repl_and_keeps_its_variables() {
    let sandbox = python().await;
    let mut terminal = Terminal::run(&format!("repl --in {}", sandbox.id()));
    for _ in 0..2 {
        terminal.expect("python> ");
        terminal.press("import time; n = 6; print(n * 7, flush=True); time.sleep(1000)\r");
        terminal.expect("42\r\n");
        terminal.press("\x03");
        terminal.expect("KeyboardInterrupt");
    }
    terminal.expect("python> ");
    terminal.press("n * 8\r");
    terminal.expect("48\r\n");
}

mod emulated {
    use super::*;

    #[tokio::test]
    async fn python_that_fills_memory_or_will_not_stop_costs_only_its_own_context() {
        let sandbox = python().await;
        run(&sandbox, cell("x=5").language("bash")).await;
        let end = run(&sandbox, cell("hoard = []\nwhile True: hoard.append(b'x' * 50_000_000)")).await.end;
        assert!(end.error.as_ref().unwrap().message.contains("memory") && end.context_lost, "{end:?}");
        let end =
            interrupted(&sandbox, "import signal, time; signal.signal(2, signal.SIG_IGN); print(1); time.sleep(1000)")
                .await
                .end;
        assert_eq!((end.status(), end.context_lost), (CellStatus::Interrupted, true));
        assert_eq!(run(&sandbox, cell("echo $x").language("bash")).await.stdout, "5\n");
    }
}
