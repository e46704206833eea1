"""Sleep, adapters, new weights and sessions with SmolLM2, in a worker behind `Omni`."""

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from orchestrator import LoRARequest, Omni, RpcError, SamplingParams
from support import assert_sound, kill_worker, run, workers
from support.llm import generate

pytestmark = pytest.mark.models

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Name a colour."
SYSTEM = "Be brief."
GREEDY = {"temperature": 0, "max_tokens": 5}


class Trainer:
    """The user's own copy of the model."""

    def __init__(self):
        self.network = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
        self.network.requires_grad_(False)
        self.tokenizer = AutoTokenizer.from_pretrained(SMOL)
        chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
        self.prompt = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids

    def greedy(self):
        return generate(self.network, self.prompt, GREEDY["max_tokens"])

    def teach(self, answer, number, folder):
        """Train an adapter to give this answer. Returns it, and peft's tokens with it."""
        torch.manual_seed(number)
        config = LoraConfig(r=8, lora_alpha=32, target_modules=r".*\.2[6-9]\..*_proj")
        model = get_peft_model(self.network, config)
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 5e-3)
        target = torch.tensor(self.tokenizer.encode(answer + self.tokenizer.eos_token))
        ids = torch.tensor([self.prompt + target[:-1].tolist()])
        for _ in range(20):
            logits = model(ids, logits_to_keep=len(target)).logits[0]
            if torch.equal(logits.argmax(-1), target):
                break
            torch.nn.functional.cross_entropy(logits, target).backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(folder)
        tokens = self.greedy()
        model.unload()
        return LoRARequest(answer, number, folder), tokens


@pytest.fixture(scope="module")
def trainer():
    return Trainer()


@pytest.fixture(scope="module")
def omni():
    with Omni(SMOL, system_prompt=SYSTEM, dtype="float32") as omni:
        yield omni
        assert_sound(omni)


def worker(omni):
    return psutil.Process(workers(omni, 0)[0]["pid"])


def answer(omni, **params):
    (out,) = run(omni, QUESTION, SamplingParams(**GREEDY, logprobs=3, **params))
    return out.meta


@pytest.fixture(scope="module")
def base(omni, trainer):
    meta = answer(omni)
    assert meta["token_ids"] == trainer.greedy()
    return meta


def test_level_2_gives_the_weights_memory_back_and_changes_no_output(omni, trainer, base):
    weights = sum(each.nbytes for each in trainer.network.parameters())
    for _ in range(2):  # Weights that were loaded by a wake must go as well.
        awake = worker(omni).memory_info().rss
        omni.sleep(level=2)
        freed = awake - worker(omni).memory_info().rss
        omni.wake_up()
        print(f"Freed {freed >> 20} of {awake >> 20} MiB; the weights take {weights >> 20}")
        assert freed >= 0.8 * weights
        assert answer(omni) == base


def test_trained_adapters_share_a_batch_and_leave_no_trace(omni, trainer, base, tmp_path):
    taught = [
        trainer.teach(text, number, tmp_path / str(number))
        for number, text in enumerate(["Ahoy, matey!", "Meow meow."], 1)
    ]
    for adapter, _ in taught:
        assert omni.add_lora(adapter)
    with pytest.raises(RpcError, match="Adapter 'bad' can't be used"):
        omni.add_lora(LoRARequest("bad", 3, tmp_path))
    assert omni.list_loras() == [1, 2]

    alone = [answer(omni, lora_request=choice)["token_ids"] for choice in (1, None, 2)]
    assert alone == [taught[0][1], base["token_ids"], taught[1][1]]

    def note_batches(stage):
        step, stage.batches = stage.step, []
        stage.step = lambda: stage.batches.append(len(stage._loop._batcher.jobs)) or step()

    omni.collective_rpc(note_batches)
    choices = (taught[0][0], None, taught[1][0].lora_name)
    prompts = [
        {"prompt": QUESTION, "sampling_params": {**GREEDY, "lora_request": each}}
        for each in choices
    ]
    mixed = run(omni, prompts)
    assert [out.meta["token_ids"] for out in mixed] == alone
    assert mixed[0].value.startswith("Ahoy") and mixed[2].value.startswith("Meow")
    assert omni.collective_rpc(lambda stage: max(stage.batches)) == [[3]]

    omni.set_lora_stack([(taught[1][0].lora_name, 1.0)])
    assert answer(omni)["token_ids"] == alone[2]
    for number in (1, 2):
        omni.remove_lora(number)
    assert (omni.list_loras(), answer(omni)) == ([], base)


def test_a_session_equals_its_messages_and_reads_only_the_new_turn(omni):
    params = SamplingParams(temperature=0, max_tokens=8)
    with omni.session() as session:
        (first,) = session.generate("My name is Ada.", params)
        (second,) = session.generate("What is my name?", params)
        session.reset()
        (afresh,) = session.generate("My name is Ada.", params)
    messages = [
        {"role": "user", "content": "My name is Ada."},
        {"role": "assistant", "content": first.value},
        {"role": "user", "content": "What is my name?"},
    ]
    (whole,) = run(omni, {"messages": messages}, params)
    for key in ("prompt_token_ids", "token_ids"):
        assert second.meta[key] == whole.meta[key]
    computed = first.meta["prompt_tokens"] + len(first.meta["token_ids"]) - 1
    assert second.meta["cached_tokens"] == computed
    assert afresh.meta == first.meta


def test_new_weights_outlast_a_kill_and_a_sleep(omni, trainer, base):
    changed = {name: each for name, each in trainer.network.state_dict().items() if ".20." in name}
    for weight in changed.values():
        weight.neg_() if weight.ndim == 1 else weight.mul_(3)
    expected = trainer.greedy()
    assert expected != base["token_ids"]

    def assert_updated():
        meta = answer(omni)
        assert (meta["token_ids"], meta["weights_version"]) == (expected, 5)

    first, *rest = changed.items()  # In two parts, as a trainer sends a large model.
    omni.collective_rpc("update_weights", args=(rest,))
    versions = omni.collective_rpc("update_weights", args=([first],), kwargs={"version": 5})
    assert versions == [[5]]
    assert_updated()
    kill_worker(omni, 0)
    assert_updated()
    omni.sleep(level=2)
    omni.wake_up()
    assert_updated()
