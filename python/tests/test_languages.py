"""The templates node, go, rust, java, cpp and postgres."""

import os
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from support import eventually

from sandtree import CellStatus, LanguageMissingError

# The first use of a template builds its image.
pytestmark = [pytest.mark.full, pytest.mark.slowest, pytest.mark.timeout(3600)]
TIME_LIMIT = 600


def cell(box, code, language=None, timeout=TIME_LIMIT, **options):
    return box.run_code(code, language, timeout=timeout, **options)


def shell(box, command):
    done = box.run(command, timeout=TIME_LIMIT)
    assert done.exit_code == 0, done
    return done.stdout


def value(box, code, language=None, **options):
    return cell(box, code, language, check=True, **options).text


def rows(box, code, **options):
    return cell(box, code, check=True, **options).result.table.rows


def failure(execution):
    assert execution.status is CellStatus.FAILED, execution
    return execution.error.name, execution.error.line


def forks(box, stack):
    return [stack.enter_context(fork) for fork in box.fork(2)]


def cli(*arguments, stdin=""):
    command = [os.environ["SANDTREE_BIN"], *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=900)


class TestNode:
    @pytest.fixture(scope="class")
    @classmethod
    def box(cls, client):
        with client.create("node") as box:
            yield box

    def test_both_contexts_are_running_in_a_new_sandbox(self, client):
        with client.create("node") as box:
            running = [(context.name, context.execution_count) for context in box.contexts() if context.pid]
        assert running == [("javascript", 0), ("typescript", 0)]

    def test_names_last_and_can_be_declared_again_as_anything(self, box):
        first = "const a = 1; let { b } = { b: 2 }; class C {}\nfunction f() { return g() }\nfunction g() { return 3 }"
        assert cell(box, first, check=True).results == []
        assert value(box, "[a, b, new C(), f()]") == "[ 1, 2, C {}, 3 ]"
        assert value(box, "let a = 4; class b {}; const C = 5, g = () => 6;\n[++a, b, C, f()]") == (
            "[ 5, [class b], 5, 6 ]"
        )
        assert failure(cell(box, "const fixed = 1\nfixed++")) == ("TypeError", 2)

    def test_a_cells_name_hides_a_global_only_from_cells(self, box):
        box.files.write("/tmp/url.js", "module.exports = () => typeof URL")
        value(box, "const URL = 'mine'")
        assert value(box, "[URL, require('/tmp/url.js')()]") == "[ 'mine', 'function' ]"

    def test_await_and_a_last_promise_are_waited_for(self, box):
        assert value(box, "const late = await new Promise((go) => setTimeout(go, 10, 7)); late") == "7"
        assert value(box, "(async () => late + 1)()") == "8"

    def test_modules_come_from_the_working_folder_and_the_global_ones(self, box):
        script = """
            mkdir -p project/node_modules/local && cd project
            echo 'exports.one = 1' >node_modules/local/index.js
            echo 'export default 2' >two.mjs
            echo 'export const three: number = 3' >three.ts
            sudo mkdir -p /usr/local/lib/node_modules
            echo 'module.exports = 4' | sudo tee /usr/local/lib/node_modules/four.js
        """
        shell(box, script)
        context = box.create_context("project", cwd="project")
        code = """
            import { one } from 'local'
            import two from './two.mjs'
            import * as path from 'node:path'
            import four from 'four';
            [one, two, require('./three').three, four, (await import('semver')).major('5.0.0'), path.sep]
        """
        assert value(box, code, context=context) == "[ 1, 2, 3, 4, 5, '/' ]"
        assert failure(cell(box, "\nimport { none } from 'local'", context=context)) == ("SyntaxError", 2)
        box.delete_context(context)

    def test_results_are_rich_and_keep_their_place_among_the_output(self, box):
        code = """
            display('<b>hi</b>', 'text/html'); console.log('between')
            display(Buffer.from('89504e470d0a1a0a', 'hex'))
            console.table([{ a: 1 }]);
            [{ a: 1, b: 'x' }, { a: 2.5, c: true }]
        """
        order = []
        done = cell(box, code, check=True, on_stdout=order.append, on_result=lambda result: order.append(None))
        html, picture, shown, main = done.results
        assert (html.html, picture.png, shown.table.rows) == ("<b>hi</b>", b"\x89PNG\r\n\x1a\n", [[1]])
        assert (main.table.columns, main.table.rows) == (["a", "b", "c"], [[1, "x", None], [2.5, None, True]])
        assert [result.main for result in done.results] == [False, False, False, True]
        assert order == [None, "between\n", None, None, None]

    def test_an_error_has_its_line_and_only_the_users_frames(self, box):
        done = cell(box, "function inner() {\n  throw new RangeError('far')\n}\ninner()")
        assert (*failure(done), done.error.message) == ("RangeError", 2, "far")
        assert [line.split(":")[-1] for line in done.error.traceback.splitlines()] == [" far", "2)", "4"]
        assert failure(cell(box, "1\nlet = = 2")) == ("SyntaxError", 2)
        assert failure(cell(box, "\n\nthrow 'text'")) == ("Error", 3)
        assert failure(cell(box, "\nPromise.reject(new TypeError()); 0")) == ("TypeError", 2)

    def test_typescript_keeps_state_and_its_own_lines(self, box):
        first = "interface P {\n  x: number\n}\nenum E { A, B }\nconst p: P = { x: 1 }\nimport { EOL } from 'os'"
        value(box, first, "typescript")
        assert value(box, "[p.x + (await E.B as number), EOL]", "typescript") == r"[ 2, '\n' ]"
        thrown = cell(box, "type T = {\n  a: 1\n}\n\nfunction f(t?: T) {\n  return t!.a\n}\nf()", "typescript")
        assert failure(thrown) == ("TypeError", 6)
        assert failure(cell(box, "type T = 1\n\nlet a: = 1", "typescript")) == ("SyntaxError", 3)

    def test_each_cell_has_its_own_input_and_environment(self, box):
        assert value(box, "require('fs').readFileSync(0, 'utf8') + process.env.K", stdin="é", env={"K": "v"}) == "'év'"
        lines = (
            "void require('readline').createInterface(process.stdin).on('line', (l) => console.log(l, process.env.K))"
        )
        for text in ("a", "b"):
            assert cell(box, lines, stdin=f"{text}\n", check=True).stdout == f"{text} undefined\n"

    @pytest.mark.parametrize(
        "code",
        [
            "for (;;);",
            "await new Promise(() => {})",
            "for (;;) await 0",
            "await new Promise(() => setTimeout(() => { for (;;); }))",
            "for (;;) console.log()",
            "for (;;) { await new Promise((go) => setTimeout(go, 5)); console.log('again') }",
        ],
    )
    def test_a_time_out_stops_the_cell_and_keeps_the_context(self, box, code):
        value(box, "var kept = 'yes'")
        done = cell(box, code, timeout=1)
        assert (done.status, done.context_lost) == (CellStatus.TIMED_OUT, False)
        assert cell(box, "await new Promise((go) => setTimeout(go, 50)); console.log(kept)").stdout == "yes\n"

    def test_neither_an_exit_nor_a_late_error_ends_the_context(self, box):
        value(box, "const events = new (require('events'))(); events.on('go', () => { throw new Error('late') })")
        value(box, "function later() { setTimeout(() => events.emit('go')) }")
        done = cell(box, "later(); await new Promise((go) => setTimeout(go, 20))")
        assert done.ok and "Uncaught Error: late" in done.stderr
        exited = cell(box, "\ntry { process.exit(3) } catch { console.log('caught') }")
        assert (failure(exited), exited.exit_code, exited.stdout) == (("ExitStatus", 2), 3, "")
        assert cell(box, "await new Promise(() => setTimeout(() => process.exit(0)))").ok
        assert value(box, "typeof later") == "'function'"

    def test_a_rollback_brings_back_state_and_the_same_random_numbers(self, box):
        value(box, "let list = [1]")
        snapshot = box.snapshot(temporary=True)
        drawn = value(box, "list = null; Math.random()")
        box.rollback(snapshot)
        assert (value(box, "list"), value(box, "Math.random()")) == ("[ 1 ]", drawn)

    def test_forks_draw_different_numbers_unless_the_code_chose_its_own(self, box):
        value(box, "Math.random = () => 0.5", "typescript")
        timer = """
            const fs = require('fs'); Math.random(); crypto.randomUUID()
            const timer = setInterval(() => {
                if (!fs.existsSync('/tmp/draw')) return
                fs.writeFileSync('/tmp/drawn', `${Math.random()}`); clearInterval(timer)
            }, 200)
        """
        value(box, timer)
        with ExitStack() as stack:
            drawn = []
            for one in [*forks(box, stack), box]:
                shell(one, "touch /tmp/draw")
                drawn.append(eventually(lambda one=one: shell(one, "cat /tmp/drawn || true"), TIME_LIMIT))
                drawn += value(one, "[Math.random(), crypto.randomUUID()].join()").split(",")
                assert value(one, "Math.random()", "typescript") == "0.5"
        assert len(set(drawn)) == 9

    def test_run_picks_the_template_and_waits_for_the_files_callbacks(self, box, tmp_path):
        file = tmp_path / "late.ts"
        file.write_text("const code: number = 4\nsetTimeout(() => { console.log('late'); process.exit(code) }, 500)")
        done = cli("run", "--timeout", TIME_LIMIT, file)
        assert (done.returncode, done.stdout) == (4, "late\n"), done.stderr

    def test_a_language_that_the_image_lacks_names_its_template(self, box):
        with pytest.raises(LanguageMissingError, match="template rust"):
            cell(box, "fn main() {}", "rust")


@dataclass
class Programs:
    extension: str
    #: It puts a statement on line 3.
    frame: str
    #: Prints its input and the file `note`, and exits with 3.
    echo: str
    panic: str
    panic_exit_code: int
    panic_words: str
    loop: str

    def around(self, statement):
        return self.frame.replace("HERE", statement)


PROGRAMS = {
    "go": Programs(
        "go",
        'package main\nimport ("io"; "os"); var _, _ = io.EOF, os.Args; func main() {\nHERE\n}',
        'io.Copy(os.Stdout, os.Stdin); note, _ := os.ReadFile("note"); os.Stdout.Write(note); os.Exit(3)',
        'panic("boom")',
        2,
        "panic: boom",
        "for {}",
    ),
    "rust": Programs(
        "rs",
        "#![allow(unused)]\nuse std::{fs, io, process}; fn main() {\nHERE\n}",
        'print!("{}{}", io::read_to_string(io::stdin()).unwrap(), fs::read_to_string("note").unwrap());'
        "process::exit(3)",
        'panic!("boom")',
        101,
        "boom",
        "loop {}",
    ),
    "java": Programs(
        "java",
        "package a.b; import java.nio.file.*; class First {} // public class Decoy {\n"
        "public class Chosen { public static void main(String[] arguments) throws Exception {\nHERE\n} }",
        'System.out.print(new String(System.in.readAllBytes()) + Files.readString(Path.of("note"))); System.exit(3);',
        'Integer.parseInt("boom");',
        1,
        "java.lang.NumberFormatException",
        "for (;;);",
    ),
    "cpp": Programs(
        "cpp",
        '#include <cassert>\nextern "C" int system(const char *); int main() {\nHERE\n}',
        'system("cat - note"); return 3;',
        'assert(!"boom");',
        134,
        "boom",
        'for (;;) asm volatile("");',
    ),
}


class TestCompiled:
    @pytest.fixture(scope="class", params=list(PROGRAMS))
    @classmethod
    def language(cls, request):
        return request.param

    @pytest.fixture(scope="class")
    @classmethod
    def box(cls, client, language):
        with client.create(language) as box:
            yield box

    def test_a_program_has_its_input_and_folder_and_leaves_no_file(self, box, language):
        programs = PROGRAMS[language]
        box.files.write("note", "!")
        files = "find . /tmp -mindepth 1 | sort"
        before = shell(box, files)
        done = cell(box, programs.around(programs.echo), stdin="é")
        assert (done.stdout, done.stderr, done.exit_code, failure(done)) == ("é!", "", 3, ("ExitStatus", 0))
        assert shell(box, files) == before

    def test_a_compile_error_has_its_line_and_the_compilers_text(self, box, language):
        done = cell(box, PROGRAMS[language].around("unheard_of();"))
        assert (failure(done), done.exit_code) == (("CompileError", 3), 1)
        assert "unheard_of" in done.error.traceback and "/tmp" not in done.error.traceback

    def test_a_panic_is_named_with_its_line(self, box, language):
        programs = PROGRAMS[language]
        done = cell(box, programs.around(programs.panic))
        assert (failure(done), done.exit_code) == (("ExitStatus", 3), programs.panic_exit_code)
        assert programs.panic_words in done.error.message and programs.panic_words in done.stderr

    def test_a_time_out_ends_the_program(self, box, language):
        programs = PROGRAMS[language]
        done = cell(box, programs.around(programs.loop), timeout=1)
        assert (done.status, done.exit_code) == (CellStatus.TIMED_OUT, 124)
        assert "/tmp/sandtree-" not in shell(box, "find /tmp; ps -eww -o args")

    def test_run_picks_the_template_by_the_extension(self, box, language, tmp_path):
        programs = PROGRAMS[language]
        file = tmp_path / f"program.{programs.extension}"
        file.write_text(programs.around(""))
        done = cli("run", "--timeout", TIME_LIMIT, file)
        assert (done.returncode, done.stdout) == (0, ""), done.stderr


class TestPostgres:
    @pytest.fixture(scope="class")
    @classmethod
    def box(cls, client):
        with client.create("postgres") as box:
            yield box

    def test_psql_needs_no_options_and_sees_what_a_cell_committed(self, box):
        assert shell(box, "psql -Atc 'select current_user'") == "user\n"
        failed = cell(box, "create table seen as select 1 as n;\nvacuum seen;\nselect n,\n  absent from seen")
        assert failure(failed) == ("UndefinedColumn", 4)
        assert shell(box, "psql -h localhost -Atc 'table seen'") == "1\n"

    def test_each_statement_with_rows_gives_a_table(self, box):
        code = """
            select 1 as "a;", 2.5::float8, 1.50, true, null, E'\\';', date '2024-01-02'; /* ; /* ; */ */
            do $body$ begin raise notice 'between;'; end $body$;
            create function two() returns int begin atomic select case when true then 2 end; end;
            select two() from generate_series(1, 2500) -- ;
        """
        done = cell(box, code, check=True)
        first, last = done.results
        assert (first.main, first.table.columns[0]) == (False, "a;")
        assert first.table.rows == [[1, 2.5, 1.5, True, None, "';", "2024-01-02"]]
        assert (last.main, last.table.rows, last.table.total_rows) == (True, [[2]] * 1000, 2500)
        assert done.stderr == "NOTICE:  between;\n"

    def test_a_context_is_one_session(self, box):
        value(box, "create table shared (n int); create temp table mine as select 1; begin")
        value(box, "insert into shared values (1)")
        assert rows(box, "table shared", context="other") == []
        assert failure(cell(box, "table mine", context="other")) == ("UndefinedTable", 1)
        assert rows(box, "commit; table mine") == rows(box, "table shared", context="other") == [[1]]

    def test_copy_uses_the_cells_input_and_output(self, box):
        code = "create temp table copied (n int, t text); copy copied from stdin csv; copy copied to stdout"
        assert cell(box, code, stdin="1,é\n", check=True).stdout == "1\té\n"

    def test_a_time_out_cancels_the_query_and_keeps_the_session(self, box):
        value(box, "create temp table kept as select 1")
        done = cell(box, "select pg_sleep(1000); drop table kept", timeout=1)
        assert (done.status, done.context_lost, rows(box, "table kept")) == (CellStatus.TIMED_OUT, False, [[1]])

    def test_a_session_that_ends_is_a_crash_and_the_next_cell_has_a_new_one(self, box):
        done = cell(box, "select pg_terminate_backend(pg_backend_pid())")
        assert (done.status, done.context_lost) == (CellStatus.CRASHED, True)
        assert rows(box, "select 1") == [[1]]

    def test_each_fork_draws_its_own_random_numbers_unless_they_were_seeded(self, box):
        value(box, "select random()")
        value(box, "select setseed(0.5)", context="seeded")
        with ExitStack() as stack:
            one, other = forks(box, stack)
            assert rows(one, "select random()") != rows(other, "select random()")
            assert rows(one, "select random()", context="seeded") == rows(other, "select random()", context="seeded")

    def test_data_survives_a_rollback_a_fork_and_a_cold_boot(self, client, box):
        value(box, "create table saved as select 1; create temp table passing as select 2")
        snapshot = box.snapshot(temporary=True)
        value(box, "drop table saved, passing")
        box.rollback(snapshot)
        with ExitStack() as stack:
            for one in [*forks(box, stack), box]:
                assert rows(one, "select * from saved, passing") == [[1, 2]]
                value(one, "delete from saved")
        with client.create(snapshot=snapshot, cold=True) as cold:
            assert rows(cold, "table saved") == [[1]]
