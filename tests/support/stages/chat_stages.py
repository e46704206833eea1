"""Toy stages that show what a chat looks like from inside a pipeline."""

import json

from orchestrator import Output, SamplingParams, Stage


class Show(Stage):
    """Answers with its input, its prompt and the sizes of its media."""

    output_type = "text"

    def process(self, request):
        prompt = {key: value for key, value in request.prompt.items() if key != "multi_modal_data"}
        images = [image.size for image in request.media("image")]
        rates = [audio.sample_rate for audio in request.media("audio")]
        return json.dumps({"input": request.input, **prompt, "images": images, "rates": rates})


class Model(Stage):
    """A language model whose answer is the chat that it read, in brackets."""

    output_type = "text"
    params_type = SamplingParams

    def process(self, request):
        said = [message["content"] for message in request.prompt.get("messages", ())]
        if "FAIL" in said:
            raise KeyError("no answer")
        return f"[{'|'.join(said) or request.input}]"


class Thinker(Stage):
    output_type = "text"

    def process(self, request):
        yield Output("", {"reasoning": "Two and "})
        yield Output("It is", {"reasoning": "Two and two."})
        yield " four."


def count(text):
    return len(text)


class Ears(Stage):
    listens = True

    def process(self, request):
        return "heard"
