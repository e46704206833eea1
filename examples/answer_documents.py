import json
import sys
import textwrap

import httpx

from orchestrator import Omni

fetch = {"stage_type": lambda url: httpx.get(url).raise_for_status().text, "on_error": "drop"}
keys = {"who": {"type": "string", "minLength": 3, "maxLength": 30}}
schema = {"type": "object", "properties": keys, "required": ["who"], "additionalProperties": False}
as_json = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
judge = {"until": lambda text, chunk: json.loads(text)["who"] in chunk["prompt"], "max_rounds": 5}
writer = {
    "engine_args": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "input_template": "{{ prompt }}\n\nWho is this text about? Give the name as JSON.",
    "default_sampling_params": {"response_format": as_json, "seed": 0},
    "repeat": judge,  # An answer that is not in its chunk is written again.
}
with Omni([fetch, lambda text: textwrap.wrap(text, 300)]) as reader, Omni([writer]) as model:
    for page in reader.generate(sys.argv[1:]):
        outputs = model.generate(page.value or [], use_tqdm=False)
        answers = [out.error.code if out.error else out.meta["parsed"] for out in outputs]
        print(json.dumps({"url": page.prompt, "dropped": page.dropped, "answers": answers}))
