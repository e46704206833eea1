"""A `for_each` costs in proportion to its items, which still see only their own changes."""

from functools import partial

import growth_stages
import numpy as np
import pytest
from chain_stages import pattern

from support import linux_only, run, stage, until_idle, values

toy = partial(stage, file=growth_stages.__file__)
ARRAY = 70_001  # Neighbours in a slot then share a page.


@pytest.fixture
def omni(start):
    omni = start(toy("Splitter"), toy("Item", for_each=True))
    yield omni
    until_idle(omni)


def test_the_meta_is_not_copied_for_each_item(omni):
    count = 3000  # The meta, which lists that many ids, then takes over 8,000 bytes.
    omni.collective_rpc(growth_stages.count_bytes, stage_ids=1)
    assert values(run(omni, {"prompt": [count, 0]})) == [list(range(count))]
    [[(decoded, kept)]] = omni.collective_rpc(growth_stages.bytes_decoded_and_kept, stage_ids=1)
    assert count < decoded < 100 * count
    assert count < kept < 4000 * count


def test_an_item_does_not_see_what_another_did_to_the_prompt_or_the_meta(omni):
    prompt = {"prompt": [30, 0], "do": "spoil", "array": pattern(ARRAY, 7)}
    assert values(run(omni, prompt)) == [[[30, 2, 7]] * 30]


@linux_only
def test_an_array_costs_its_own_pages_and_not_those_of_the_whole_list(omni):
    omni.collective_rpc(growth_stages.count_page_map_reads, stage_ids=1)
    (arrays,) = values(run(omni, {"prompt": [200, ARRAY], "do": "write_odd"}))
    for at, array in enumerate(arrays):
        assert np.array_equal(array, np.full(ARRAY, 255) if at % 2 else pattern(ARRAY, at))
    [[looked_at]] = omni.collective_rpc(lambda stage: stage.looked_at, stage_ids=1)
    assert 200 * ARRAY <= looked_at <= 5 * 200 * ARRAY


def test_what_items_share_outlasts_a_death_and_is_released_after_a_failure(omni, tmp_path):
    common = {"prompt": [40, 0], "array": pattern(ARRAY, 0), "mark": str(tmp_path / "died")}
    prompts = [{**common, "do": do} for do in ("die_once", "fail_late")]
    assert values(run(omni, prompts)) == [[40] * 40, "stage_error"]
