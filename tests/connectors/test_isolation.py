"""No stage sees what another does to its data, however the data travels.

The graph is `source -> left -> after`, with `right` beside `left`; `after` and `right` are final.
"""

from functools import partial

import chain_stages
import numpy as np
import pytest
from chain_stages import pattern

from support import run, stage, until_idle

chain = partial(stage, file=chain_stages.__file__)

LARGE = 1_000_000
sizes = pytest.mark.parametrize("size", [5_000, 30_000, LARGE])


def actor(tag, source=None, **keys):
    sources = [] if source is None else [source]
    return chain("Actor", name=tag, engine_args={"tag": tag}, engine_input_source=sources, **keys)


@pytest.fixture(scope="module", params=["shm", "portable", "tcp", "inline", "mixed", "full pool"])
def engine(request, start_shared):
    way = request.param
    stages = [actor("source"), actor("left", 0), actor("after", 1), actor("right", 0)]
    options = {
        "portable": {"env": {"OMNI_RUN_PORTABLE": "1"}},
        "tcp": {"runtime": {"connectors": {"net": {"name": "MooncakeConnector"}}}},
        "inline": {"keywords": {"worker_backend": "inline"}},
        "full pool": {"runtime": {"shm_limit": "2MiB"}},
    }.get(way, {})
    for reader in stages[1:]:
        if way == "tcp":
            reader["input_connectors"] = {f"from_stage_{reader['engine_input_source'][0]}": "net"}
        if way == "mixed" and reader["name"] != "after":
            reader["runtime"] = {"process": False}
    omni = start_shared(*stages, **options)
    yield omni
    omni.close()


@pytest.fixture
def omni(engine):
    yield engine
    run(engine, {tag: [("hand_over",)] for tag in ("source", "left", "after", "right")})
    until_idle(engine)


def made(size, seed=0, **steps):
    return {"prompt": "", "source": [("make", size, seed)], **steps}


def results(omni, prompts):
    """What `after` gave for each prompt, and what `right` did."""
    outputs = [out.value for out in run(omni, prompts)]
    return outputs[0::2], outputs[1::2]


def written(array, where=(None,)):
    array[slice(*where)] = 255
    return array


def assert_all_equal(arrays, expected):
    assert [np.array_equal(a, b) for a, b in zip(arrays, expected, strict=True)] == [True] * len(
        arrays
    )


@sizes
@pytest.mark.parametrize("where", [(None,), (0, 1), (-1, None)], ids=["all", "first", "last"])
def test_a_write_reaches_the_writers_readers_but_not_its_sibling(omni, tmp_path, size, where):
    done, read = str(tmp_path / "done"), str(tmp_path / "read")
    prompt = made(
        size,
        left=[("write", where), ("touch", done), ("wait", read)],
        right=[("wait", done), ("total",), ("touch", read)],
    )
    (after,), (right,) = results(omni, prompt)
    assert np.array_equal(after, written(pattern(size, 0), where))
    assert right == pattern(size, 0).sum()


@sizes
def test_a_write_is_not_seen_by_later_requests(omni, size):
    prompts = [made(size, seed, left=[("write",)] * (seed % 2)) for seed in range(12)]
    after = [results(omni, prompt)[0][0] for prompt in prompts]
    expected = [written(pattern(size, s)) if s % 2 else pattern(size, s) for s in range(12)]
    assert_all_equal(after, expected)


@sizes
def test_a_refilled_output_buffer_keeps_each_outputs_values(omni, tmp_path, size):
    gate = str(tmp_path / "gate")
    prompts = [made(size, seed, left=[("wait", gate)]) for seed in range(30)]
    prompts[1]["source"].append(("touch", gate))  # The reader is behind by at least one refill.
    after, right = results(omni, prompts)
    assert_all_equal(after + right, [pattern(size, seed) for seed in range(30)] * 2)


@sizes
@pytest.mark.parametrize("where", [(None,), (100, 200)], ids=["whole", "slice"])
def test_a_kept_input_outlasts_later_requests(omni, size, where):
    results(omni, [made(size, seed, left=[("part", *where), ("keep",)]) for seed in range(3)])
    results(omni, [made(size, seed) for seed in range(3, 20)])
    (kept,), _ = results(omni, made(size, left=[("hand_over",)]))
    assert_all_equal(kept, [pattern(size, seed)[slice(*where)] for seed in range(3)])


@sizes
def test_writing_into_an_input_after_passing_it_on_changes_nothing_sent(omni, tmp_path, size):
    done = str(tmp_path / "done")
    first = made(size, 1, left=[("keep",)], after=[("wait", done)], right=[("wait", done)])
    second = made(10, 2, left=[("write_kept",), ("touch", done)])
    after, right = results(omni, [first, second])
    assert_all_equal([after[0], right[0]], [pattern(size, 1)] * 2)


@sizes
def test_a_readers_write_does_not_reach_what_its_source_kept(omni, size):
    results(omni, made(size, 1, left=[("keep",)], after=[("write",)]))
    (kept,), _ = results(omni, made(10, left=[("hand_over",)]))
    assert_all_equal(kept, [pattern(size, 1)])


@pytest.mark.parametrize("write", [None, (0, 1), (500_000, 500_001)], ids=str)
@pytest.mark.parametrize(
    "where", [(1, None), (4097, 700_001), (None, None, 2), (None, None, -1), (7, 7)], ids=str
)
def test_a_slice_of_an_input_is_passed_on_as_it_is(omni, where, write):
    steps = [("write", write)] * bool(write) + [("part", *where)]
    (after,), (right,) = results(omni, made(LARGE, left=steps))
    expected = written(pattern(LARGE, 0), write) if write else pattern(LARGE, 0)
    assert np.array_equal(after, expected[slice(*where)])
    assert np.array_equal(right, pattern(LARGE, 0))


@pytest.mark.parametrize(
    "wheres",
    [[(None,), (None,)], [(0, 600_000), (400_000, None)], [(0, 500_001), (500_001, None)]],
    ids=["twice", "overlapping", "sharing a page"],
)
def test_parts_of_one_input_arrive_as_separate_arrays(omni, wheres):
    prompt = made(LARGE, left=[("parts", *wheres)], after=[("write_first",)])
    ((first, second),), _ = results(omni, prompt)
    assert (first == 255).all()
    assert np.array_equal(second, pattern(LARGE, 0)[slice(*wheres[1])])


@sizes
def test_the_callers_prompt_is_its_own(omni, size):
    buffer = np.empty(size, np.uint8)

    def prompts():
        for seed in range(10):
            buffer[:] = pattern(size, seed)
            yield {"prompt": buffer, "source": [("write", (0, 10))]}

    after, _ = results(omni, prompts())
    assert_all_equal(after, [written(pattern(size, seed), (0, 10)) for seed in range(10)])
    assert np.array_equal(buffer, pattern(size, 9))


@sizes
def test_results_are_the_callers_own(omni, size):
    (after,), (right,) = results(omni, made(size, 1))
    until_idle(omni)  # They hold no slot.
    written(after)
    results(omni, [made(size, seed) for seed in range(2, 10)])
    assert (after == 255).all()
    assert np.array_equal(right, pattern(size, 1))
