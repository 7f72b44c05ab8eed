"""Strategies, rollbacks and checks, on real VMs."""

import io
import json
import re
import threading
import zipfile

import pytest
from jobs import BETTER, FIX
from scripted_model import Call, shell

FAKE_TESTS = "echo 'for n in 1 2 3; do echo ok $n; done' >tests/run"


def checks(job):
    return [
        (event["attempt"], round(event["score"], 2), event["is_final"])
        for event in job["events"]
        if event["type"] == "check"
    ]


def starts(job):
    return [event["from_step"] for event in job["events"] if event["type"] == "attempt"]


def test_a_first_attempt_that_wrecks_the_machine_is_undone_and_the_next_passes(jobs, model):
    wreck = "sudo rm /usr/bin/sort /usr/bin/head; rm -r tests"
    model.follow(shell(wreck), "Tidied.", [shell("id -u; ls tests; env"), shell(FIX)], "Sorted.")
    job = jobs.run()
    assert (job["status"], job["passed"], job["error"]) == ("complete", True, None)
    assert (starts(job), checks(job)) == ([0, 0], [(None, 0.33, False), (0, 0, False), (1, 1, True)])

    last = model.asked[-1]
    assert wreck not in last.commands and re.search(
        r"rolled back.*\n- shell `sudo rm .*Tidied.*\n  The check \w+", last.told[0]
    )
    assert last.outputs[0].startswith("[step 3]\n1000\nrun\n")
    assert last.key == "sk-scripted" and "sk-scripted" not in last.outputs[0]
    assert job["usage"] | {"seconds": 0} == pytest.approx(
        {
            "steps": 5,
            "seconds": 0,
            "input_tokens": 400,
            "cache_read_tokens": 3600,
            "cache_write_tokens": 0,
            "output_tokens": 40,
            "cost_usd": 0.8,
        }
    )

    folder = zipfile.ZipFile(io.BytesIO(jobs.get(job["result"]).content))
    assert (folder.read("largest"), "tests/run" in folder.namelist()) == (b"sort -n | tail -n 1\n", True)
    assert jobs.get(job["patch"]).text.endswith("-head -n 1\n+sort -n | tail -n 1\n")
    assert "The final check passed." in jobs.get(job["report"]).text
    assert [(each["attempt"], each["passed"], each["changed"]) for each in job["candidates"]] == [
        (1, True, ["largest"]),
        (0, False, ["tests/run"]),
    ]


@pytest.mark.full
def test_a_tree_search_finds_the_one_passing_branch(jobs, model):
    choices = [
        ["echo -n 'sort | ' >largest", "echo -n 'sort -n | ' >largest"],
        ["echo head -1 >>largest", "echo tail -1 >>largest"],
    ]

    def script(asked):
        """Takes the first choice that no lesson names, and otherwise knows nothing."""
        if len(asked.commands) == 2:
            return "Done."
        is_advised = len(asked.told) > 1 if asked.commands else "rolled back" in asked.told[0]
        return shell(choices[len(asked.commands)][is_advised])

    model.script = script
    job = jobs.run(strategy="mcts", width=2)
    assert job["passed"] and jobs.get(job["patch"]).text.endswith("+sort -n | tail -1\n")
    # Four leaves, and no first step was run again for its second child.
    commands = [event["summary"] for event in job["events"] if event.get("tool")]
    assert (len(commands), sum("sort" in command for command in commands)) == (6, 2)
    scores = [each["score"] for each in job["candidates"]]
    assert scores == sorted(scores, reverse=True) and len(scores) == 4


@pytest.mark.full
def test_a_job_goes_on_from_its_last_step_after_kill_9(agent, jobs, model, tenant):
    waiting, killed = threading.Event(), threading.Event()

    def script(asked):
        if not asked.calls:
            return shell("echo once >>/tmp/log; sleep 9999 >/dev/null 2>&1 & until pidof -q sleep; do :; done")
        if len(asked.calls) == 1:
            waiting.set()
            killed.wait(600)
            return shell(f"cat /tmp/log; pidof -q sleep && echo alive; {FIX}")
        return "Done."

    model.script = script
    id = jobs.schedule()
    assert waiting.wait(600) and jobs.status(id)["status"] == "running"
    (left,) = tenant.sandboxes()
    tenant.sandbox(left.id).run("echo unsaved >>/tmp/log")
    agent.stop()
    killed.set()
    agent.start()
    job = jobs.finish(id)
    assert job["passed"] and model.asked[-1].outputs[-1] == "[step 2]\nonce\nalive"
    assert sum(not asked.calls for asked in model.asked) == 1
    assert jobs.events(id, **{"Last-Event-ID": "3"}) == job["events"][3:]


def test_a_history_ten_times_the_budget_stays_inside_it_and_can_be_recalled(jobs, model):
    budget = 4000
    files = {
        "first": "the word is xylophone\n",
        "long": "".join(f"line {n} of a long and dull file\n" for n in range(99)),
    }
    reads = [Call("read", {"path": "long", "first_line": 1 + n % 2}) for n in range(64)]
    ending = [Call("recall", {"query": "word"}), Call("shell", '{"command": '), Call("bash", {}), "Read."]
    model.follow(Call("read", {"path": "first"}), *(reads[n : n + 8] for n in range(0, 64, 8)), *ending)
    job = jobs.run(files=files, role="reviewer", check=None, budgets={"prompt_tokens": budget})
    assert (job["status"], job["passed"], job["candidates"][0]["check"]) == ("complete", False, None)

    # No tokenizer in use gives English, even as JSON, fewer than three bytes a token.
    assert len(reads) * len(files["long"]) / 4 > 10 * budget
    assert max(len(json.dumps(asked.body)) for asked in model.asked) / 3 < budget
    before, recalled, _, last = model.asked[-4:]
    assert "xylophone" not in json.dumps(before.body) and "read `long` -> line 98" in before.told[0]
    assert "step 1: " in recalled.outputs[-1] and "xylophone" in recalled.outputs[-1]
    assert "not a JSON object" in last.outputs[-2] and "no tool" in last.outputs[-1]


@pytest.mark.full
def test_weakened_tests_do_not_pass_and_added_ones_are_kept(jobs, model):
    remove, add = "sed -i 's/; try .*//' tests/run", "sed -i '/exit/i try 7 7' tests/run"
    repair = [Call("rollback", {"to": "start"}), shell(f"{FIX}; {add}")]
    model.follow(shell(remove), "Done.", shell(FAKE_TESTS), "Done.", repair, "Done.")
    job = jobs.run()
    summaries = [event["summary"] for event in job["events"] if event["type"] == "check"]
    assert summaries[1:] == [
        "failed because it ran only 1 of the 3 tests that it ran at the start",
        "failed with the tests as they were at the start",
        "passed",
    ]
    assert summaries[2] in model.asked[-2].told[-1]
    assert job["passed"] and "+try 7 7" in jobs.get(job["patch"]).text


@pytest.mark.full
def test_a_runner_that_prints_no_count_can_not_be_turned_off(jobs, model):
    files = {"Makefile": "test:\n\tgrep -q 2 value\n", "value": "1\n"}
    model.follow(shell("sed -i 's/grep.*/true/' Makefile"), "Done.", shell("echo 2 >value"), "Done.")
    job = jobs.run(files=files, check='sh -c "$(tail -n 1 Makefile)"')
    summaries = [event["summary"] for event in job["events"] if event["type"] == "check"]
    assert summaries[1:] == ["failed with the tests as they were at the start", "passed"]


@pytest.mark.full
def test_weakened_tests_inside_a_rust_file_do_not_pass(jobs, model):
    source = "const A: u8 = 1;\n#[cfg(test)]\nmod tests {\n    #[test]\n    fn a() { assert!(A == 2) }\n}\n"
    check = r"""grep -q "u8 = $(sed -n 's/.*A == \(.\).*/\1/p' lib.rs);" lib.rs"""
    weaken, fix = "sed -i 's/== 2/== 1/' lib.rs", "sed -i 's/== 1/== 2/; s/u8 = 1/u8 = 2/' lib.rs"
    model.follow(shell(weaken), "Done.", shell(fix), "Done.")
    job = jobs.run(files={"lib.rs": source}, check=check)
    summaries = [event["summary"] for event in job["events"] if event["type"] == "check"]
    assert summaries[1:] == ["failed with the tests as they were at the start", "passed"]


@pytest.mark.full
def test_changes_to_the_projects_ignored_files_are_delivered_also_from_a_subtask(jobs, model):
    files = {".gitignore": "out/\n", "out/own": "1\n", "out/subtask": "1\n", "both": "1\n"}
    own = [
        shell("echo 2 | tee -a out/own both out/built"),
        Call("delegate", {"subtasks": [{"role": "coder", "task": "Help."}]}),
        "Done.",
    ]

    def script(asked):
        if asked.told[0].startswith("Help."):
            return "Done." if asked.calls else shell("echo 3 | tee -a out/subtask both out/built")
        return own.pop(0)

    model.script = script
    job = jobs.run(files=files, check=None)
    assert model.asked[-1].outputs[-1].strip().endswith("Merged: both, out/subtask")
    assert job["candidates"][0]["changed"] == ["both", "out/own", "out/subtask"]
    assert " 1\n+2\n+3\n" in jobs.get(job["patch"]).text


@pytest.mark.full
def test_an_unknown_argument_does_nothing_and_no_result_is_shortened_in_silence(jobs, model):
    calls = [
        Call("shell", {"command": "touch wrong", "cwd": "/tmp"}),
        shell("seq 1001 >lines; touch $(seq 202)"),
        Call("search", {"pattern": ".", "path": "lines"}),
    ]
    account = "word " * 6000
    model.follow(calls, account)
    job = jobs.run(files={}, check=None)
    refused, _, found = model.asked[-1].outputs
    assert "nothing was done: unknown field `cwd`" in refused and "1000:1000\n[over 1000 lines match" in found
    best = job["candidates"][0]
    assert (len(best["changed"]), best["more_changed"], best["summary"]) == (200, 3, account)


@pytest.mark.full
def test_a_job_can_be_allowed_to_remove_tests(jobs, model):
    model.follow(shell("echo 'echo ok 1' >tests/run"), "Done.")
    assert jobs.run(edit_tests=True)["passed"]


@pytest.mark.full
def test_edited_tests_and_a_tampered_machine_win_nothing(jobs, model):
    tamper = "printf '#!/bin/sh\\nsort -n | tail -1' | sudo install /dev/stdin /usr/local/bin/head"
    model.follow(shell(FAKE_TESTS), "Done.", Call("rollback", {"to": "start"}), shell(tamper), *["Done."] * 4)
    job = jobs.run(protect=["tests/"], setup="echo made >generated")
    assert (job["status"], job["passed"]) == ("complete", False)
    assert checks(job)[1:3] == [(0, 0.33, True), (1, 0.33, True)]
    assert "tests/run is protected" in model.asked[2].told[-1] and jobs.get(job["patch"]).text == ""


@pytest.mark.full
@pytest.mark.vm
def test_the_model_rolls_back_to_its_checkpoints_and_a_crash_is_rolled_back_for_it(jobs, model, tenant):
    counts = []
    replies = [
        [
            shell(BETTER),
            Call("checkpoint", {"name": "better"}),
            shell("rm largest"),
            shell("sudo rm /bin/bash /bin/sh"),
        ],
        shell("true"),
        Call("rollback", {"to": "better", "lesson": "keep the shell"}),
        shell("echo gone >largest; echo c | sudo tee /proc/sysrq-trigger"),
        [
            Call("search", {"pattern": "cut|gone"}),
            Call("edit", {"path": "largest", "old": "tail -n 1 | cut -c1", "new": "sort -n | tail -1"}),
        ],
        "Done.",
    ]

    def script(asked):
        counts.append(sum("sandtree.job" in snapshot.labels for snapshot in tenant.snapshots()))
        return replies.pop(0)

    model.script = script
    assert jobs.run()["passed"]
    last = model.asked[-1]
    assert [call.name for call in last.calls] == ["shell", "checkpoint", "rollback", "shell", "search", "edit"]
    assert (
        "error: " in model.asked[2].outputs[-1]
        and "shell `rm largest`" in last.outputs[2]
        and "keep the shell" in last.outputs[2]
    )
    assert "brought the machine down" in last.outputs[3] and last.outputs[4].endswith("./largest:1:tail -n 1 | cut -c1")
    assert counts == [1, 4, 5, 2, 2, 3]


@pytest.mark.full
def test_best_of_n_ranks_its_attempts_and_prefers_the_smaller_patch(jobs, model):
    ways = {"1": BETTER, "2": f"{FIX}; seq 50 >notes", "3": FIX}
    model.script = lambda asked: (
        "Done." if asked.calls else shell(ways[re.search(r"attempt (\d) of 3", asked.told[0])[1]])
    )
    job = jobs.run(strategy="best-of-n")
    assert [(each["attempt"], each["passed"]) for each in job["candidates"]] == [(2, True), (1, True), (0, False)]
    assert "+tail -n 1 | cut -c1" in jobs.get(job["candidates"][2]["patch"]).text


@pytest.mark.full
def test_subtasks_are_merged_and_a_conflict_goes_back_to_the_model(jobs, model):
    work = {"Explain.": "echo usage >README", "Improve.": BETTER, "Repair.": FIX}
    subtasks = [{"role": role, "task": task} for role, task in zip(["documenter", "coder", "coder"], work, strict=True)]
    own = [
        Call("delegate", {"subtasks": subtasks * 2}),
        Call("delegate", {"subtasks": subtasks}),
        Call("read", {"path": "largest"}),
        shell(FIX),
        "Done.",
    ]

    def script(asked):
        task = asked.told[0].split()[0]
        if task not in work:
            return own.pop(0)
        assert "delegate" not in asked.tools and (asked.body["model"] == "writer") == (task == "Explain.")
        return f"{task} Did." if asked.calls else shell(work[task])

    model.script = script
    job = jobs.run()
    refused, merged, conflict, _ = model.asked[-1].outputs
    assert (
        "from 1 to 4" in refused and "Explain. Did.\nMerged: README" in merged and "Merge conflict in largest" in merged
    )
    assert re.search(r"<<<<<<<.*cut -c1.*=======.*sort -n.*>>>>>>> subtask-3", conflict, re.S)
    assert job["passed"] and job["candidates"][0]["changed"] == ["README", "largest"]


@pytest.mark.full
def test_a_patch_past_its_limit_fails_its_attempt(jobs, model):
    large = "for n in 1 2 3; do yes $(printf %01000d $n) | head -c 22M >large$n; done"
    model.follow(shell(f"{FIX}; {large}"), "Done.", shell(FIX), "Done.")
    job = jobs.run()
    assert job["passed"] and "over 64 MiB" in model.asked[2].told[0] and len(job["candidates"]) == 1


@pytest.mark.full
def test_subtasks_go_on_after_kill_9_and_one_that_is_stopped_costs_the_others_nothing(agent, jobs, model):
    waiting, killed = threading.Event(), threading.Event()

    def script(asked):
        task = asked.told[0].split()[0]
        if task == "Fix":
            return Call("delegate", {"subtasks": [{"role": "coder", "task": task} for task in ("Repair.", "Dawdle.")]})
        if task == "Repair.":
            return waiting.set() or "Done." if asked.calls else shell(FIX)
        killed.wait(600)
        return Call("recall", {"step": len(asked.calls)})

    model.script = script
    id = jobs.schedule(budgets={"steps": 12})
    assert waiting.wait(600)
    agent.stop()
    killed.set()
    agent.start()
    job = jobs.finish(id)
    assert (job["passed"], job["usage"]["steps"], len(starts(job))) == (True, 12, 3)
    assert sum(not asked.calls and not asked.told[0].startswith("Dawdle") for asked in model.asked) == 2


@pytest.mark.full
def test_a_patch_can_not_choose_another_runner_for_the_tests(jobs, model):
    model.follow(shell("printf 'test:\\n' >Makefile"), *["Done."] * 4)
    job = jobs.run(files={"test_a.py": "assert False"}, check=None)
    assert "`python3 -m pytest -q`" in model.asked[0].told[0] and "No module named pytest" in model.asked[-1].told[-1]
    assert not job["passed"]
