//! The code interpreter in the template `python`. `python/tests/test_interpreter.py` has its corners that need no VM.

use std::{cell::RefCell, collections::HashSet, fs, time::Duration};

use sandtree_client::{
    CellEvent, CellStatus, CodeOptions, CreateOptions, ErrorReason, Execution, Role,
    proto::{self, table_value::Kind},
};
use sandtree_tests::{TIME_LIMIT, TestBox, assert_fails, cli, cli_command, client, tenant_client};

use crate::terminal::Terminal;

pub async fn python() -> TestBox {
    TestBox::with(CreateOptions::template("python")).await
}

pub fn cell(code: &str) -> CodeOptions {
    CodeOptions::new(code).timeout(TIME_LIMIT)
}

pub async fn run(sandbox: &TestBox, options: CodeOptions) -> Execution {
    sandbox.run_code(options).await.unwrap()
}

/// The text of a Python cell's value. It must succeed.
pub async fn value(sandbox: &TestBox, code: &str) -> String {
    let ran = run(sandbox, cell(code)).await;
    assert!(ran.success(), "{code}: {ran:?}");
    ran.text().unwrap_or_default().into()
}

fn rows(result: &proto::CodeResult) -> Vec<Vec<Option<Kind>>> {
    let rows = &result.table.as_ref().unwrap().rows;
    rows.iter().map(|row| row.values.iter().map(|value| value.kind.clone()).collect()).collect()
}

/// Runs `code`, which prints when it has begun, and interrupts it then.
pub async fn interrupted(sandbox: &TestBox, code: &str) -> Execution {
    let mut running = sandbox.stream_code(cell(code)).await.unwrap();
    assert!(matches!(running.next().await.unwrap(), Some(CellEvent::Stdout(_))), "{code}");
    running.interrupt().await.unwrap();
    running.collect().await.unwrap()
}

#[tokio::test]
async fn a_recipe_is_built_on_first_use_with_progress_and_then_serves_every_tenant() {
    let _ = client().delete_template("python").await;
    let (tenant, steps) = (tenant_client("analysts", Role::User).await, RefCell::new(Vec::new()));
    let (built, sandbox) =
        tokio::join!(tenant.prepare_template("python", |news| steps.borrow_mut().push(news.step)), python());
    assert!(built.unwrap().shared && steps.borrow().iter().any(|step| !step.is_empty()), "{steps:?}");
    tenant.prepare_template("python", |news| panic!("built again: {news:?}")).await.unwrap();
    assert_fails(tenant.prepare_template("cobol", drop).await, ErrorReason::TemplateNotFound, "cobol");

    let [waiting] = &sandbox.contexts().await.unwrap()[..] else { panic!("not one context") };
    let first = "import os, sys; os.getpid(), {'numpy', 'pandas'} <= set(sys.modules), type(get_ipython().kernel).__mro__[1].__name__";
    assert_eq!(value(&sandbox, first).await, format!("({}, True, 'IPythonKernel')", waiting.pid));
    assert!(sandbox.sh("python3 -m pytest --version").await.starts_with("pytest "));
}

#[tokio::test]
async fn results_are_rich_and_errors_have_a_name_a_line_and_a_traceback() {
    let sandbox = python().await;
    let code = "import os, pandas as pd, matplotlib.pyplot as plt\nfrom IPython.display import HTML\n\
                print(input(), os.environ['K']); os.system('echo child; echo err >&2')\n\
                display(HTML('<b>hi</b>')); plt.plot([1, 2]); plt.show(); print('after')\n\
                pd.DataFrame({'n': [2**62, 2], 'x': [0.5, None]}, index=pd.Index(['a', 'b'], name='k'))";
    let mut running = sandbox.stream_code(cell(code).stdin("in\n").env("K", "env")).await.unwrap();
    let (mut ran, mut printed_before) = (Execution::default(), Vec::new());
    while let Some(event) = running.next().await.unwrap() {
        printed_before.extend(matches!(event, CellEvent::Result(_)).then(|| ran.stdout.clone()));
        ran.push(event);
    }
    assert_eq!(printed_before, ["in env\nchild\n", "in env\nchild\n", "in env\nchild\nafter\n"], "{ran:?}");
    let [html, plot, frame] = &ran.results[..] else { panic!("{ran:?}") };
    assert_eq!((&ran.stderr[..], &html.formats["text/html"][..]), ("err\n", &b"<b>hi</b>"[..]));
    assert!(plot.formats["image/png"].starts_with(b"\x89PNG") && !plot.main && frame.main);
    assert_eq!(frame.table.as_ref().unwrap().columns, ["k", "n", "x"]);
    let text = |text: &str| Some(Kind::Text(text.into()));
    let expected =
        [[text("a"), Some(Kind::Integer(1 << 62)), Some(Kind::Number(0.5))], [text("b"), Some(Kind::Integer(2)), None]];
    assert_eq!(rows(frame), expected);

    for (code, name, line, exit_code, shown) in [
        ("\n\ndef f():\n    return 1 / 0\nf()", "ZeroDivisionError", 4, 1, "return 1 / 0"),
        ("x = 1\nf()", "ZeroDivisionError", 2, 1, "division by zero"),
        ("x = 1\nif x\n", "SyntaxError", 2, 1, "if x"),
        ("input()", "EOFError", 1, 1, "input()"),
        ("x = 1\nexit(3)", "ExitStatus", 2, 3, ""),
    ] {
        let proto::CellEnd { error, exit_code: found, .. } = run(&sandbox, cell(code)).await.end;
        let error = error.unwrap();
        assert_eq!((&error.name[..], error.line, found), (name, line, exit_code), "{error:?}");
        assert!(error.traceback.contains(shown) && !error.traceback.contains('\x1b'), "{error:?}");
    }

    run(&sandbox, cell("x=5").language("bash")).await;
    assert_eq!(run(&sandbox, cell("echo $x $USER $PWD").language("bash")).await.stdout, "5 user /home/user\n");
    run(&sandbox, cell("create table t(a); insert into t values (7)").language("sql").context("db")).await;
    assert_eq!(
        rows(run(&sandbox, cell("select a from t").context("db")).await.value().unwrap()),
        [[Some(Kind::Integer(7))]]
    );
    assert_fails(sandbox.run_code(cell("1").language("rust")).await, ErrorReason::LanguageMissing, "template rust");
    assert_fails(sandbox.run_code(cell("1").language("cobol")).await, ErrorReason::InvalidArgument, "cobol");
}

#[tokio::test]
async fn a_time_out_keeps_the_context_and_a_crash_restarts_it() {
    let sandbox = python().await;
    value(&sandbox, "import asyncio, os, time; kept = 1").await;
    let late = run(&sandbox, cell("while True: pass").timeout(Duration::from_secs(1))).await.end;
    assert_eq!((late.status(), late.exit_code, late.context_lost), (CellStatus::TimedOut, 124, false));
    for code in ["print(1)\ntime.sleep(1000)", "print(1)\nawait asyncio.sleep(1000)"] {
        let end = interrupted(&sandbox, code).await.end;
        assert_eq!((end.status(), end.context_lost), (CellStatus::Interrupted, false), "{code}");
    }
    assert_eq!(value(&sandbox, "asyncio.run(asyncio.sleep(0, kept))").await, "1");

    let crashed = run(&sandbox, cell("print('last words'); os.abort()")).await;
    let end = &crashed.end;
    assert_eq!((end.status(), end.exit_code, end.context_lost), (CellStatus::Crashed, 134, true));
    assert_eq!(crashed.stdout, "last words\n");
    assert_eq!(value(&sandbox, "'kept' in dir()").await, "False");
}

#[tokio::test]
async fn contexts_are_in_snapshots_and_each_fork_draws_its_own_random_numbers_unless_they_were_seeded() {
    let sandbox = python().await;
    value(&sandbox, "import random, numpy as np, pandas as pd; df = pd.DataFrame({'a': range(1000)})").await;
    run(&sandbox, cell("x=5").language("bash")).await;
    run(&sandbox, cell("create table t(a)").language("sql")).await;
    let snapshot = sandbox.snap().await;
    value(&sandbox, "del df").await;
    run(&sandbox, cell("x=6").language("bash")).await;
    run(&sandbox, cell("drop table t").language("sql")).await;
    sandbox.rollback(&snapshot).await.unwrap();
    assert_eq!(run(&sandbox, cell("echo $x").language("bash")).await.stdout, "5\n");
    assert!(run(&sandbox, cell("select * from t").language("sql")).await.success());

    // How many different numbers each generator gives.
    let distinct = async |sandboxes: &[&TestBox]| {
        let mut drawn = [Vec::new(), Vec::new()];
        for sandbox in sandboxes {
            let printed = run(sandbox, cell("print(df.a.sum(), random.random(), np.random.rand())")).await.stdout;
            let ["499500", own, numpys] = printed.split(' ').collect::<Vec<_>>()[..] else { panic!("{printed}") };
            drawn[0].push(own.to_owned());
            drawn[1].push(numpys.to_owned());
        }
        drawn.map(|numbers| HashSet::<_>::from_iter(numbers).len())
    };
    let forks = sandbox.forks(4).await;
    assert_eq!(distinct(&forks.iter().chain([&sandbox]).collect::<Vec<_>>()).await, [5, 5]);
    drop(forks);
    for (seeding, expected) in [("random.seed(0)", [1, 2]), ("random.seed(); np.random.seed(0)", [2, 1])] {
        value(&sandbox, seeding).await;
        assert_eq!(distinct(&[&sandbox.forks(1).await[0], &sandbox]).await, expected, "{seeding}");
    }
}

#[tokio::test]
async fn each_fork_has_its_own_generator_objects_and_its_own_numbers_in_bash_and_sql() {
    let sandbox = python().await;
    value(&sandbox, "import numpy as np; rng = np.random.default_rng(); 1").await;
    run(&sandbox, cell("RANDOM=1").language("bash").context("seeded")).await;
    let draw = async |sandbox: &TestBox| {
        let bash = || cell("echo RANDOM=$RANDOM $RANDOM $RANDOM").language("bash");
        [
            value(sandbox, "rng.random()").await,
            run(sandbox, bash()).await.stdout,
            run(sandbox, cell("select random()").language("sql")).await.text().unwrap().into(),
            run(sandbox, bash().context("seeded")).await.stdout,
        ]
    };
    draw(&sandbox).await;
    let fork = sandbox.forks(1).await.remove(0);
    let (ours, theirs) = (draw(&sandbox).await, draw(&fork).await);
    let is_same: Vec<_> = ours.iter().zip(&theirs).map(|(ours, theirs)| ours == theirs).collect();
    assert_eq!(is_same, [false, false, false, true], "{ours:?} {theirs:?}");
}

#[tokio::test]
async fn a_cell_that_prints_too_much_keeps_its_result_and_says_where_its_output_was_cut() {
    let ran = run(&python().await, cell("print('x' * (20 << 20)); 6 * 7")).await;
    assert_eq!((ran.text(), ran.end.stdout_truncated), (Some("42"), true));
    assert!(ran.stdout.ends_with("x\n[the rest of this output was dropped, since there was too much]\n"));
}

#[tokio::test]
async fn run_picks_the_template_by_extension_and_exits_as_the_code_did() {
    let (folder, before) = (tempfile::tempdir().unwrap(), cli(&["ls", "--json"]));
    let run = |name: &str, code: &str, flags: &[&str]| {
        fs::write(folder.path().join(name), code).unwrap();
        let output = cli_command(&[&["run"], flags, &[name]].concat()).current_dir(&folder).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    };
    let plot = "import sys, matplotlib.pyplot as plt\nplt.plot([1]); plt.show(); print(__name__); sys.exit(3)";
    assert_eq!(run("plot.py", plot, &[]), (3, "__main__\n".into()));
    assert!(fs::read(folder.path().join("plot-1.png")).unwrap().starts_with(b"\x89PNG"));
    assert_eq!(run("q.sql", "select 1 + 1 as two", &[]), (0, "two\n───\n  2\n".into()));
    assert_eq!(run("slow.sh", "sleep 1000", &["--timeout", "0.5"]), (124, String::new()));
    assert_eq!(run("flood.sh", "head -c 3M /dev/zero", &[]).0, 125);
    assert_eq!(run("what.xyz", "", &[]).0, 125);
    assert_eq!(cli(&["ls", "--json"]), before);
}

#[tokio::test]
async fn the_repl_highlights_recalls_draws_tables_and_takes_a_cell_back() {
    let sandbox = python().await;
    let mut terminal = Terminal::run(&format!("repl --in {}", sandbox.id()));
    let mut enter = |keys: &str, shown: &str| {
        terminal.expect("python> ");
        terminal.press(keys);
        terminal.expect(shown)
    };
    let typed = enter("import pandas; df = pandas.DataFrame({'n': [41]}); 6 * 7\r", "42\r\n");
    assert!(typed.contains("mimport\x1b["), "{typed:?}");
    enter("del df; open('made', 'w').write('a' * 123)\r", "123\r\n");
    enter(":undo\r", "took back del df");
    enter("df + 1\r", "42\r\n");
    enter("\x1b[A\r", "──\r\n42\r\n");
    enter(":quit\r", "\n");
    assert_eq!(terminal.exit_code().await, 0);
    assert_eq!(sandbox.sh("ls").await, "");
}
