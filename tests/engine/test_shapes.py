"""Fan-out, joins, `when`, `for_each`, several final stages, and companions."""

import chain_stages
import numpy as np
import pytest

from support import log, ref, run, stage, until, until_idle, values

BOTH = pytest.mark.parametrize("backend", ["multi_process", "inline"])


def tail(end, sources, **keys):
    return stage("suffix", engine_args={"end": end}, engine_input_source=sources, **keys)


@BOTH
def test_a_join_gets_its_sources_in_the_order_listed(start, backend):
    omni = start(
        "upper",
        tail("-a", [0]),
        stage("words", engine_input_source=[0]),
        stage("same", engine_input_source=[2, 1]),
        keywords={"worker_backend": backend},
    )
    assert values(run(omni, ["x y", "z"])) == [["X Y ", "X Y-a"], ["Z ", "Z-a"]]


def test_outputs_come_by_prompt_and_then_by_stage(start, tmp_path):
    slow = stage("Scripted", engine_args={"folder": str(tmp_path)}, engine_input_source=[])
    omni = start(slow, tail("-b", []))
    outputs = run(omni, [{"prompt": "p", "do": "sleep 0.1"}, "q"])
    assert [(out.index, out.stage_id, out.value) for out in outputs] == [
        (0, 0, "p"),
        (0, 1, "p-b"),
        (1, 0, "q"),
        (1, 1, "q-b"),
    ]


def test_a_failed_request_keeps_the_outputs_that_it_had_finished(start, tmp_path):
    first = stage("upper", final_output=True)
    omni = start(first, stage("Scripted", engine_args={"folder": str(tmp_path)}, final_output=True))
    assert values(run(omni, {"prompt": "p", "do": "raise"})) == ["P", "stage_error"]


@BOTH
def test_when_skips_a_stage_and_what_reads_only_from_it(start, backend):
    omni = start(
        tail("-long", [], when=ref("is_long")),
        tail("-more", [0]),
        tail("-short", [], when=ref("is_short")),
        stage("same", engine_input_source=[1, 2]),
        keywords={"worker_backend": backend},
    )
    assert values(run(omni, ["abcd", "ab"])) == [["abcd-long-more", None], [None, "ab-short"]]


def test_a_request_whose_final_stages_were_all_skipped_ends_with_none(start, tmp_path):
    echo = stage("Echo", engine_args={"folder": str(tmp_path)}, async_chunk=True, final_output=True)
    omni = start(stage("words", when=ref("is_long"), final_output=True), echo)
    assert values(run(omni, ["ab", "ab cd"])) == [None, "ab cd ", "ab cd "]


def test_a_skipped_final_stage_gives_no_output_beside_one_that_ran(start):
    omni = start(
        stage("upper", final_output=True), tail("!", [0], when=ref("is_long"), final_output=True)
    )
    assert values(run(omni, ["ab", "abcd"])) == ["AB", "ABCD", "ABCD!"]


def test_for_each_spreads_items_over_replicas_and_gathers_them_in_order(start):
    each = stage(
        "Report", for_each=True, runtime={"num_replicas": 2}, default_sampling_params={"seed": 0}
    )
    omni = start("split", each)
    items, nothing = values(run(omni, [" ".join(map(str, range(50))), ""]))
    assert [item["input"] for item in items] == [str(number) for number in range(50)]
    assert [item["params"]["seed"] for item in items] == list(range(50))
    assert len({item["id"] for item in items}) == 50
    assert len({item["pid"] for item in items}) == 2
    assert nothing == []


def test_for_each_merges_each_items_chunks_and_refuses_what_is_no_list(start):
    omni = start(stage("words", for_each=True))
    merged, refused, failed = run(omni, [{"prompt": ["a b", "c"]}, "text", {"prompt": ["a", 1]}])
    assert merged.value == ["a b ", "c "]
    assert refused.error.code == "invalid_request" and "list" in refused.error.message
    assert failed.error.code == "stage_error"
    until_idle(omni)


def test_for_each_counts_up_a_numpy_seed_and_names_an_item_that_fails(start):
    omni = start(stage("Report", for_each=True))
    (output,) = run(omni, {"prompt": ["a", "b"]}, [{"seed": np.int64(4)}])
    assert [each["params"] for each in output.value] == [{"seed": 4}, {"seed": 5}]
    (failed,) = run(start(stage("upper", for_each=True)), {"prompt": ["a", 1]})
    assert "item 1: AttributeError" in failed.error.message


def test_modalities_run_only_what_they_need(start, tmp_path):
    def scripted(tag, kind):
        args = {"folder": str(tmp_path), "tag": tag}
        return stage("Scripted", engine_args=args, engine_input_source=[0], final_output_type=kind)

    omni = start("upper", scripted("speak", "audio"), scripted("draw", "image"))
    (output,) = run(omni, {"prompt": "p", "modalities": ["image"]})
    assert (output.stage_id, output.final_output_type) == (2, "image")
    assert log(tmp_path) == ["draw p"]


def test_one_stream_feeds_a_streaming_and_a_merging_reader(start, tmp_path):
    args = {"folder": str(tmp_path)}
    omni = start(
        stage("Counter", engine_args=args),
        stage("Echo", engine_args=args, async_chunk=True, runtime={"num_replicas": 2}),
        stage("Echo", engine_args=args, async_chunk=True),
        stage("upper", engine_input_source=[0]),
        stage("same", engine_input_source=[2, 3]),
    )
    whole = "".join(f"{number} " for number in range(700))
    assert values(run(omni, [{"count": 700}] * 6)) == [[whole, whole]] * 6


def test_merged_chunks_have_a_limit(start, tmp_path):
    counter = stage("Counter", engine_args={"folder": str(tmp_path)})
    omni = start(counter, runtime={"merge_limit": "1MiB"})
    endless, short = run(omni, [{"count": 10**9, "size": 20_000}, {"count": 2}])
    assert endless.error.code == "stage_error" and "merge_limit" in endless.error.message
    assert short.value == "0 1 "
    until_idle(omni)


class TestCompanions:
    @pytest.fixture
    def pipeline(self, start, tmp_path):
        def started(replicas=2, **runtime):
            first = stage(
                "Scripted",
                engine_args={"folder": str(tmp_path)},
                prompt_expand_func=ref("negative"),
                runtime={"num_replicas": replicas},
            )
            reader = stage("Report", cfg_kv_collect_func=ref("collect_negative"))
            return start(first, reader, runtime=runtime)

        return started

    def test_the_parent_waits_for_a_slower_one_and_is_not_overtaken_by_a_faster(self, pipeline):
        prompts = [
            {"prompt": "a", "negative_prompt": {"prompt": "not a", "do": "sleep 0.2"}},
            {"prompt": "b", "do": "sleep 0.2", "negative_prompt": "not b"},
            {"prompt": "c"},
        ]
        seen = values(run(pipeline(), prompts))
        assert [(each["input"], each["companions"], each["params"]) for each in seen] == [
            ("a", {"negative": "not a"}, {"against": "not a"}),
            ("b", {"negative": "not b"}, {"against": "not b"}),
            ("c", {}, {"against": None}),
        ]

    def test_a_failing_one_fails_its_parent_alone(self, pipeline):
        omni = pipeline()
        failed, fine = run(omni, [{"prompt": "a", "negative_prompt": {"do": "raise"}}, "b"])
        assert (failed.error.code, failed.error.stage_id) == ("stage_error", 0)
        assert "its companion 'negative': ValueError" in failed.error.message
        assert fine.value["input"] == "b"

    def test_a_name_that_is_not_text_costs_one_request(self, start):
        omni = start(stage("same", prompt_expand_func=ref("named", chain_stages.__file__)), "same")
        names = [("role", 1), (np.str_("role"), "suffix"), ("\udc80", "suffix"), ("role", "suffix")]
        outputs = run(omni, [{"prompt": "p", "names": each} for each in names])
        assert values(outputs) == ["stage_error"] * 3 + ["p"]

    def test_a_stuck_one_times_out_and_is_cancelled(self, pipeline):
        omni = pipeline(replicas=1, companion_timeout_s=0.3)
        (output,) = run(omni, {"prompt": "a", "negative_prompt": {"do": "gate never"}})
        assert output.error.code == "timeout" and "'negative'" in output.error.message
        assert run(omni, "b")[0].value["input"] == "b"

    def test_one_whose_worker_dies_runs_again(self, pipeline):
        prompt = {"prompt": "a", "negative_prompt": {"prompt": "not a", "do": "once exit"}}
        assert run(pipeline(), prompt)[0].value["companions"] == {"negative": "not a"}

    def test_an_abort_frees_them_all(self, pipeline, tmp_path):
        omni = pipeline()
        stuck = {"prompt": bytes(2**20), "name": "stuck", "do": "gate never"}
        outputs = run(omni, [{**stuck, "negative_prompt": stuck}], timeout=0.5)
        assert values(outputs) == ["timeout"]
        until(lambda: log(tmp_path).count("do aborted") == log(tmp_path).count("do stuck"))
        until_idle(omni)
