"""Text that is already in the model's chat format gets no second template, and one BOS token."""

import pytest
from tokenizers.processors import TemplateProcessing

from omni_run_stages.llm.chat_format import ChatFormat
from omni_run_stages.llm.stage import LLM
from support.llm import ask, byte_tokenizer, make_tiny, run, run_one

pytestmark = pytest.mark.models

LOOP = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>"
FORMATTED = "<|user|>Hi<|end|><|assistant|>"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """As in Llama 3, both the template and the tokenizer put a BOS token first."""
    tiny = make_tiny(tmp_path_factory.mktemp("llama"), chat_template="{{ bos_token }}" + LOOP)
    tiny.tokenizer.bos_token = "<pad>"
    bos = [("<pad>", tiny.tokenizer.bos_token_id)]
    tiny.tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<pad> $A", None, bos)
    tiny.tokenizer.save_pretrained(tiny.folder)
    return tiny


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny.folder)


@pytest.mark.parametrize(
    ("prompt", "read"),
    [
        ("Hi", FORMATTED),
        (FORMATTED, FORMATTED),
        (f"<pad>{FORMATTED}", FORMATTED),
        (f"<|system|>No.<|end|>{FORMATTED}Well,", f"<|system|>No.<|end|>{FORMATTED}Well,"),
        ({"prompt": f"<pad>{FORMATTED}", "chat_template": False}, FORMATTED),
        ({"prompt": "Hi", "chat_template": False}, "Hi"),
        ("<|user|> means what?", "<|user|><|user|> means what?<|end|><|assistant|>"),
        ("<|end|> means what?", "<|user|><|end|> means what?<|end|><|assistant|>"),
        (f"Explain {FORMATTED}", f"<|user|>Explain {FORMATTED}<|end|><|assistant|>"),
        (
            {"messages": [{"role": "user", "content": FORMATTED}], "prompt": FORMATTED},
            f"<|user|>{FORMATTED}<|end|><|assistant|>",
        ),
    ],
)
def test_one_template_and_one_bos(llm, tiny, prompt, read):
    assert tiny.tokenizer.decode(run_one(llm, prompt).meta["prompt_token_ids"]) == f"<pad>{read}"


def test_formatted_text_in_a_session_is_the_whole_conversation(llm, tiny):
    session = {}
    run(llm, ask("Earlier", session))
    (result,) = run(llm, ask(FORMATTED, session))
    assert tiny.tokenizer.decode(result.meta["prompt_token_ids"]) == f"<pad>{FORMATTED}"


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No') }}{% endif %}"
        "[INST] {{ m.content }} [/INST]{% endfor %}",
        "{% for m in messages %}{{ m.role | title }}: {{ m.content }}\n{% endfor %}Assistant:",
        "{% if messages[0].role != 'system' %}<|system|>Be kind.<|end|>{% endif %}" + LOOP,
    ],
    ids=["no system role", "plain labels", "default system message"],
)
def test_other_families_of_templates_are_recognized(template):
    tokenizer = byte_tokenizer(template)
    chat = [{"role": "user", "content": "Hi"}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    chat_format = ChatFormat(tokenizer)
    assert chat_format.matches(text)
    assert not any(map(chat_format.matches, ["Hi", "User: root", "[INST] is a tag"]))
