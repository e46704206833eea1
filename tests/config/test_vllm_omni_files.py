"""Files in vLLM-Omni's dialect."""

import re
import subprocess
import sys

import pytest

from orchestrator import ConfigError, Omni
from orchestrator.config.arguments import bind
from orchestrator.config.graph import ConnectorSpec, StageTraits
from orchestrator.config.resources.placement import place

QWEN = """
    stage_args:
      - engine_args:
          model_arch: Qwen2_5OmniForConditionalGeneration
          model_stage: thinker
          max_num_seqs: 4
        is_comprehension: true
        final_output: true
      - stage_type: llm
        engine_args: {model_arch: Qwen2_5OmniForConditionalGeneration, model_stage: talker}
        is_comprehension: false
        runtime: {requires_multimodal_data: true}
        custom_process_input_func:
          vllm_omni.model_executor.stage_input_processors.qwen2_5_omni.thinker2talker
      - engine_args: {model_arch: Qwen2_5OmniForConditionalGeneration, model_stage: code2wav}
        tts_args: {voices: 2}
        final_output: true
    model_type: qwen2_5_omni
    modes: []
    runtime:
      enabled: true
      defaults: {max_inflight: 1}
      edges: [{from: 0, to: 1, window_size: -1}, {from: 1, to: 2, window_size: -1}]
"""
FAN_OUT = """
    stage_args:
      - {name: a}
      - {name: b}
      - {name: c, engine_input_source: [0]}
    runtime:
      connectors:
        near: {name: SharedMemoryConnector, extra: {shm_threshold_bytes: 512}}
        far: {name: MooncakeStoreConnector, extra: {proto: tcp}}
"""


def test_architectures_become_built_in_stages_and_idle_keys_are_listed_once(load):
    pipeline = load(QWEN)
    assert [(s.name, s.stage_type.text, s.runtime.max_batch_size) for s in pipeline.stages] == [
        ("thinker", "qwen2_5_thinker", 4),
        ("talker", "qwen2_5_talker", None),
        ("code2wav", "qwen2_5_code2wav", None),
    ]
    assert pipeline.stages[1].custom_process_input_func is None
    assert pipeline.from_vllm_omni
    assert pipeline.notices == (
        "vLLM-Omni keys with no effect here: edges.window_size, is_comprehension, model_type, "
        "modes, runtime.defaults.max_inflight, runtime.enabled, "
        "runtime.requires_multimodal_data, tts_args.",
    )
    assert pipeline.document["stage_args"][1]["stage_type"] == "llm"


def test_a_stage_of_ones_own_keeps_its_type_and_hook(load):
    talker = load(
        QWEN, "talker.stage_type=mine.py:Talker", "talker.engine_args.model_arch=X"
    ).stages[1]
    assert (talker.stage_type.name, talker.custom_process_input_func.name) == (
        "Talker",
        "thinker2talker",
    )


def test_our_batch_size_wins_and_says_so(load):
    pipeline = load(QWEN, "thinker.runtime.max_batch_size=2")
    assert pipeline.stages[0].runtime.max_batch_size == 2
    assert "max_num_seqs (runtime.max_batch_size wins)" in pipeline.notices[0]


def test_async_chunk_under_the_first_stages_arguments_is_the_top_level_key(load):
    pipeline = load(QWEN, "thinker.engine_args.async_chunk=true")
    assert [stage.async_chunk for stage in pipeline.stages] == [None, None, None]
    assert "async_chunk" not in pipeline.stages[0].engine_args


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("talker.engine_args.model_stage=taker", "Did you mean 'talker'?"),
        ("runtime.edges.1.from=0", "stage 2 (code2wav) does not read from stage 0 (thinker)"),
        ("runtime.edges.1.to=9", "no stage has the id 9"),
        ("edges=[{from: 0}]", "an edge needs both `from` and `to`"),
        ("runtime.defaults.max_inflght=1", "Did you mean 'max_inflight'?"),
    ],
)
def test_refusals(refusal, override, message):
    assert message in refusal(QWEN, override)


def test_a_connector_is_chosen_from_either_end_and_tcp_wins(load):
    near = "b.input_connectors.from_stage_0=near"
    pipeline = load(FAN_OUT, near)
    assert [s.connector for s in pipeline.stages] == [
        ConnectorSpec(threshold=512),
        ConnectorSpec(),
        ConnectorSpec(),
    ]
    assert pipeline.notices == (
        "vLLM-Omni keys with no effect here: connectors.far (no edge uses it).",
    )

    pipeline = load(FAN_OUT, near, "a.output_connectors.to_stage_2=far")
    assert [s.connector.kind for s in pipeline.stages] == ["tcp", "shm", "shm"]
    replaced, shared = pipeline.notices
    assert replaced.startswith("MooncakeStoreConnector is replaced by omni-run's own tcp connector")
    assert shared.startswith("The edges from stage 0 (a) name different connectors")


@pytest.mark.parametrize(
    ("connectors", "choice"),
    [
        ("{link: {name: YuanrongConnector}}", "link"),
        ("[{link: {name: YuanrongConnector}}]", "link"),
        ("[{name: YuanrongConnector}]", "YuanrongConnector"),
        ("null", "{name: YuanrongConnector}"),
    ],
)
def test_forms_of_top_level_connectors(load, connectors, choice):
    text = f"""
        stage_args: [{{output_connectors: {{to_stage_1: {choice}}}}}, {{}}]
        connectors: {connectors}
    """
    assert load(text).stages[0].connector.kind == "tcp"


def test_a_connector_that_only_describes_an_edge_is_checked_and_set_aside(load, refusal):
    def file(ends):
        return f"""
            stage_args: [{{output_connectors: {{to_stage_1: link}}}}, {{}}]
            connectors: [{{type: tensor_transfer, {ends}}}, {{link: {{name: TcpConnector}}}}]
        """

    pipeline = load(file("source_stage: 0, target_stage: 1, config: {dtype: float16}"))
    assert pipeline.stages[0].connector.kind == "tcp"
    assert pipeline.notices == (
        "vLLM-Omni keys with no effect here: connectors (stage 0 to stage 1).",
    )
    assert "does not read from stage 1" in refusal(file("source_stage: 1, target_stage: 0"))
    assert "needs both" in refusal(file("source_stage: 0"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "a.output_connectors.to_stage_1=nera",
            "no connector is named 'nera'. Did you mean 'near'?",
        ),
        ("b.output_connectors.to_stage_2=far", "stage 2 (c) does not read from stage 1 (b)"),
        ("a.output_connectors.from_stage_1=far", "Write to_stage_N"),
        ("runtime.connectors.far.name=Link", "is not a built-in connector"),
        ("runtime.connectors.far.name=null", "a connector needs a `name`"),
    ],
)
def test_connector_refusals(refusal, override, message):
    assert message in refusal(FAN_OUT, override)


def test_a_connector_class_of_ones_own(load, refusal, tmp_path):
    mine = (
        "runtime.connectors.mine={name: 'mine.py:Link', extra: {url: u, shm_threshold_bytes: 1kB}}",
        "a.output_connectors.to_stage_1=mine",
        "b.input_connectors.from_stage_0=mine",
    )
    spec = load(FAN_OUT, *mine).stages[0].connector
    assert (spec.kind, spec.threshold, spec.args) == ("own", 1000, {"url": "u"})
    assert (spec.code.file, spec.code.name) == (str(tmp_path / "mine.py"), "Link")
    other = "c.input_connectors.from_stage_0=near"
    assert refusal(FAN_OUT, *mine, other).startswith(f"--set {other}: another edge from this")
    assert "there is no file 'no.py'" in refusal(
        FAN_OUT, *mine, "runtime.connectors.mine.name=no.py:A"
    )


# What releases 0.16 to 0.18 write, for a model that only their engine runs.
LATER = """\
async_chunk: true
model_type: painter
modes: [{mode: text-to-image, stages: [1]}]
stage_args:
  - stage_id: 0
    prompt_expand_func: vllm_omni.model_executor.stage_input_processors.painter.expand
    runtime: {devices: "0,1", requires_multimodal_data: true}
    engine_args:
      model_stage: thinker
      model_arch: PainterForConditionalGeneration
      model_subdir: encoder
      max_num_seqs: 3
      tensor_parallel_size: 2
      omni_kv_config: {need_send_cache: true}
    output_connectors: {to_stage_1: rdma}
    tts_args: {max_instructions_length: 500}
    final_output: true
    final_output_type: latent
  - stage_id: 1
    stage_type: diffusion
    cfg_kv_collect_func: vllm_omni.model_executor.stage_input_processors.painter.collect
    engine_args: {model_stage: dit, model_arch: PainterPipeline, parallel_config: {ring_degree: 2}}
    engine_input_source: [0]
    final_output: true
connectors:
  rdma: {name: MooncakeTransferEngineConnector, extra: {protocol: rdma}}
edges: [{from: 0, to: 1, window_size: -1}]
"""
NO_ENGINE = (
    "p.yaml:5: omni-run has no engine for stage 0 (thinker), stage 1 (dit) of "
    "PainterForConditionalGeneration. "
)


def test_check_draws_stages_that_have_no_engine_and_a_start_refuses_in_the_same_words(load):
    load(LATER)
    checked, started = (
        subprocess.run(
            [sys.executable, "-m", "orchestrator", *words], capture_output=True, text=True
        )
        for words in (["check", "p.yaml"], ["p.yaml", "-p", "a cat"])
    )
    assert (checked.returncode, started.returncode) == (0, 2), checked.stderr
    refusal = started.stderr.removeprefix("omni-run: ")
    assert refusal.startswith(NO_ENGINE) and f"warning: {refusal}" in checked.stderr
    assert re.search(r"1 dit +no engine +- +thinker", checked.stdout)
    for idle in ("model_type", "modes", "tts_args", "omni_kv_config", "requires_multimodal_data"):
        assert re.search(rf"no effect here: .*\b{idle}\b", checked.stderr)
    with pytest.raises(ConfigError) as caught:
        Omni("org/model", stage_configs_path="p.yaml")
    assert f"{caught.value}\n" == refusal


def test_the_cure_for_a_missing_engine_works_one_stage_at_a_time(load):
    first = "0={stage_type: 'mine.py:A', prompt_expand_func: 'mine.py:expand'}"
    own = [f"stage_args.{first}", "*.runtime.devices=cpu"]
    half = place(load(LATER, *own), lenient=True)
    assert [worker.stage_id for worker in half.workers] == [0]
    assert "no engine for stage 1 (dit) with the hook vllm_omni.model_executor" in half.warnings[0]
    assert len(place(load(LATER, *own, "1.cfg_kv_collect_func=mine.py:collect")).workers) == 2


def test_their_diffusion_stage_alone_is_ours_and_takes_their_arguments(load):
    text = """
        stage_args:
          - stage_type: diffusion
            engine_args:
              {model_stage: dit, model_arch: SomePipeline, vae_use_tiling: false, lora_path: null}
    """
    pipeline = load(text, keywords={"quantization": "int8", "static_lora_scale": None})
    bound = bind(pipeline, {0: StageTraits(arguments=("quantization_config",))})
    assert len(place(bound).workers) == 1
    assert bound.stages[0].engine_args == {"quantization_config": "int8"}
    assert bound.notices[-1] == "vLLM-Omni arguments with no effect here: vae_use_tiling."
