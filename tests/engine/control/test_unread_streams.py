"""What a reload does to streams that their caller is not reading."""

import chain_stages
from chain_stages import pattern

from support import engine_parts, stage, until

MIB = 2**20
CHUNKS = 100


def test_a_reload_lets_only_its_own_stages_streams_run_ahead(start):
    source = stage("each", chain_stages.__file__, final_output_type="tensor")
    other = stage("same", name="other", engine_input_source=[], final_output_type="text")
    omni = start(source, other)
    stream = omni.stream({"prompt": [pattern(MIB, 0)] * CHUNKS, "modalities": ["tensor"]})
    next(stream)
    (request,) = engine_parts(omni).scheduler._state.requests.values()
    until(lambda: request.stalled, "the stream to pause")
    omni.reload("other")
    assert omni.status()["in_flight"] == 1 and request.unread < 50 * 33  # A MiB is 33 units.
    omni.reload(0)
    assert sum(not output.finished for output in stream) == CHUNKS - 1
