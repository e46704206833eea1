"""What a language model reads of a chat, as the first stage and after a transcription."""

import pytest

from omni_run_stages.chats import last_turn_transcripts, prompt_of, typed_last
from orchestrator import Audio, InvalidRequest, Request, normalize_chat

SOUND = Audio([0.0], 16000)
HEARD = {"type": "audio"}
ANSWER = {"role": "assistant", "content": "Yes."}


def user(*parts):
    content = [{"type": "text", "text": each} if isinstance(each, str) else each for each in parts]
    return {"role": "user", "content": content}


def after_asr(prompt, heard, transcripts):
    return prompt_of(Request(heard, prompt=prompt, meta={"transcripts": transcripts}))


def test_text_beside_a_chat_is_the_next_turn_even_if_it_was_said_before():
    chat = normalize_chat({"messages": [user("Again"), ANSWER], "prompt": "Again"})
    assert chat == {"messages": [user("Again"), ANSWER, {"role": "user", "content": "Again"}]}
    assert normalize_chat(chat) == normalize_chat({**chat, "prompt": "Again"}) == chat


@pytest.mark.parametrize("messages", [["an SMS", "another"], [{"from": "Ann"}], [], "Hi", 3])
def test_other_data_called_messages_is_left_alone(messages):
    prompt = {"messages": messages, "prompt": "a"}
    assert normalize_chat(prompt) == prompt


def test_media_may_not_be_in_two_places():
    chat = {"messages": [user({"type": "image", "image": "a.png"})]}
    with pytest.raises(InvalidRequest, match="not both"):
        normalize_chat({**chat, "multi_modal_data": {"image": "b.png"}})


def test_each_transcript_takes_its_recordings_place():
    prompt = {"prompt": "", "messages": [user(HEARD), ANSWER, user("Is", HEARD, "like", HEARD)]}
    prompt["multi_modal_data"] = {"audio": [SOUND] * 3}
    transcripts = ["first", "rain", "snow"]
    assert last_turn_transcripts(prompt, transcripts) == ["rain", "snow"]
    expected = [user("first"), ANSWER, user("Is", "rain", "like", "snow")]
    assert after_asr(prompt, "rain snow", transcripts) == {"messages": expected}
    rewritten = after_asr(prompt, "RAIN AND SNOW", transcripts)["messages"]
    assert rewritten == [user("first"), ANSWER, user("Is", "RAIN AND SNOW", "like")]


def test_a_typed_last_turn_has_no_transcript():
    prompt = {"prompt": "", "messages": [user(HEARD), ANSWER, user("Why?")]}
    prompt["multi_modal_data"] = {"audio": SOUND}
    assert (last_turn_transcripts(prompt, ["first"]), typed_last(prompt)) == ([], "Why?")
    assert after_asr(prompt, "", ["first"])["messages"] == [user("first"), ANSWER, user("Why?")]


@pytest.mark.parametrize("sound", [{"prompt": SOUND}, {}], ids=["whole", "streamed"])
def test_sound_that_is_the_prompt_is_the_next_turn(sound):
    prompt = {"messages": [user("Hi"), ANSWER], **sound}
    assert typed_last(prompt) == ""
    assert after_asr(prompt, "So?", ["So?"])["messages"] == [user("Hi"), ANSWER, user("So?")]


def test_text_beside_a_recording_is_read_too_unless_it_is_its_path():
    both = {"prompt": "In French.", "multi_modal_data": {"audio": SOUND}}
    assert after_asr(both, "Hello.", ["Hello."]) == {"prompt": "Hello.\nIn French."}
    assert after_asr({"prompt": "a.wav"}, "Hello.", ["Hello."]) == {"prompt": "Hello."}


def test_sound_that_an_earlier_stage_made_is_read_alone():
    prompt = {"prompt": "Say hello", "messages": [user("Say hello")]}
    assert after_asr(prompt, "Hello.", ["Hello."]) == {"prompt": "Hello."}
