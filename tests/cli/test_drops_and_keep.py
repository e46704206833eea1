"""Dropped prompts, `--keep` and `loop_limit`, as the command prints, saves and resumes them."""

import json
from pathlib import Path

from support import STAGE_FOLDER, ref, stage
from support.cli import calls, results, run_here

STAGES = STAGE_FOLDER / "template_stages.py"


def command(*stages, prompts=(), output=("-o", "out")):
    entries = [stage(each, STAGES) if isinstance(each, str) else each for each in stages]
    Path("p.yaml").write_text(json.dumps({"stage_args": entries}))
    return ("p.yaml", "--worker-backend=inline", *output, *(f"-p{each}" for each in prompts))


def summary():
    return json.loads(Path("out/run.json").read_text())["summary"]


def outputs(line):
    return [(e["stage_id"], e.get("value") or e["path"], "kept" in e) for e in line["outputs"]]


def test_a_dropped_prompt_is_counted_apart_and_is_not_run_again():
    words = command(
        stage("same", STAGES, final_output=True), stage("sift", STAGES, final_output=True)
    )
    words += ("-pdrop", "-pa")
    done = run_here(*words)
    assert done.stdout == "a\na!\n"
    assert "failed=0, dropped=1" in done.stderr and "1 succeeded, 1 dropped" in done.stderr
    assert "To resume" not in done.stderr and calls() == ["drop", "a"]
    line = results()[0]
    assert (line["status"], line["reason"], line["dropped_by"]) == ("dropped", "<b>drop</b>", 1)
    assert line["error"] is None and outputs(line) == [(0, "drop", False)]
    assert summary()["stages"][1]["dropped"] == summary()["requests"]["outcomes"]["dropped"] == 1

    for expected_calls in (["dropped"], []):
        assert run_here(*words, "-pdropped").stdout == "a\na!\n"
        assert calls() == expected_calls
        counts = [summary()[key] for key in ("prompts", "ok", "dropped", "failed", "not_run")]
        assert counts == [3, 1, 2, 0, 0]


def test_dropped_items_and_errors_that_drop():
    stages = "split", stage("sift", STAGES, for_each=True, on_error="drop")
    done = run_here(*command(*stages, prompts=["a drop fail b failing"]))
    assert done.stdout == '["a!", "b!"]\n' and "dropped items" in done.stderr
    assert (summary()["ok"], summary()["stages"][1]["dropped_items"]) == (1, 3)
    reason = "ValueError: cannot sift fail"
    assert results()[0]["dropped_items"][1] == {"stage_id": 1, "item": 2, "reason": reason}
    assert done.stderr.count("Traceback") == 1 and reason in done.stderr
    said = run_here(*command(*stages, prompts=["a drop"], output=())).stderr
    assert "Prompt 0, item 1 dropped by stage 1 (sift): <b>drop</b>\n" in said


def test_kept_outputs_are_saved_on_every_line_and_not_printed():
    done = run_here(*command("same", "sift", prompts=["a", "drop", "fail"]), "--keep=all", status=1)
    assert done.stdout == "a!\n"
    assert [(line["status"], outputs(line)) for line in results()] == [
        ("ok", [(0, "a", True), (1, "a!", False)]),
        ("dropped", [(0, "drop", True)]),
        ("error", [(0, "fail", True)]),
    ]


def test_without_a_folder_kept_outputs_and_reasons_go_to_standard_error():
    done = run_here(*command("same", "sift", prompts=["a", "drop"], output=()), "--keep", "same")
    assert done.stdout == "a!\n" and "Prompt 0, stage 0 (same): a\n" in done.stderr
    assert "Prompt 1 dropped by stage 1 (sift): <b>drop</b>\n" in done.stderr
    assert "Did you mean 'same'?" in run_here("p.yaml", "-pa", "--keep=sane", status=2).stderr


def test_keeping_media_does_not_rename_the_final_stages_files():
    done = run_here(*command("hum", "hum", prompts=["a"]), "--keep=0")
    assert done.stdout == f"{Path('out/audio/000000.wav')}\n"
    assert outputs(results()[0])[0] == (0, "audio/000000-1.wav", True)


def test_only_a_final_stage_answers_a_turn_and_a_drop_ends_the_chat():
    Path("a.jsonl").write_text('{"turns": ["a", "b"]}\n{"turns": ["drop", "never"]}\n')
    answer = stage(
        "same", STAGES, input_template="{{ messages[1].content if row.messages is defined else 1 }}"
    )
    last = stage("same", STAGES, input_template="kept")
    words = command(
        "sift", answer | {"final_output": True}, last, stage("hum", STAGES, final_output=True)
    )
    run_here(*words, "a.jsonl", "--keep=all")
    assert [value for stage_id, value, _ in outputs(results()[0]) if stage_id == 1] == ["1", "1"]
    assert results()[1]["status"] == "dropped" and "never" not in calls()


def test_resuming_with_another_keep():
    words = command("sift", "same", "same", prompts=["a", "drop"])
    run_here(*words, "--keep=sift")
    stored = results()
    for flags in ([], ["--keep=2"], ["--keep=sift"]):
        assert "2 of 2 prompts are done" in run_here(*words, *flags).stderr
    said = run_here(*words, "--keep=all", status=2).stderr
    assert "--keep same_1" in said and "sift" not in said and results() == stored
    calls()
    run_here(*words, "-pb", "--keep=all", "--keep-results")
    assert calls() == ["b"] and results()[:2] == stored and len(results()[2]["outputs"]) == 3
    assert "3 of 3 prompts are done" in run_here(*words, "-pb", "--keep=all").stderr


def test_a_loop_that_runs_out_fails_and_prints_no_rejected_output():
    loop = stage("sift", STAGES, repeat={"until": ref("long_enough", STAGES), "max_rounds": 2})
    done = run_here(*command(loop, prompts=["a", "long-enough"]), "--keep=all", status=1)
    assert done.stdout == "long-enough!!\n" and "Prompt 0 failed (loop_limit)" in done.stderr
    assert outputs(results()[0]) == [(0, "a!!", True)]


def test_a_higher_max_rounds_runs_only_the_prompts_that_ran_out():
    loop = stage("sift", STAGES, repeat={"until": ref("long_enough", STAGES), "max_rounds": 2})
    words = command(loop, prompts=["ten-long-a", "already-long"])
    run_here(*words, status=1)
    calls()
    assert run_here(*words, "--set=sift.repeat.max_rounds=3").stdout.endswith(
        "!!!\nalready-long!\n"
    )
    assert calls() == ["ten-long-a", "ten-long-a!", "ten-long-a!!"]


def test_every_change_to_a_template_stops_a_resume():
    def words(login):
        template = f"Is https://{login}@example.com a safe link for {{{{ input }}}}?"
        return command(stage("same", STAGES, input_template=template), prompts=["a"])

    run_here(*words("user:first"))
    assert "1 of 1 prompts are done" in run_here(*words("user:first")).stderr
    assert "same.input_template" in run_here(*words("user:second"), status=2).stderr
