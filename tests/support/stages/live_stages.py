"""Toy stages for the sessions' socket and the page."""

import os
import time
from pathlib import Path

from orchestrator import Audio, Output, Stage, Video

RATE = 22050


def wait_at(gate, request=None):
    while gate and not Path(gate).exists() and not (request and request.cancelled):
        time.sleep(0.005)


class Memory(Stage):
    """Returns all that its session was sent, and what is attached. `gate` is a file to wait for."""

    def __init__(self, gate=None):
        wait_at(gate)

    def process(self, request):
        heard = request.session.setdefault("heard", [])
        heard.append(request.prompt["prompt"])
        request.progress(1, 2)
        wait_at(request.prompt.get("gate"), request)
        media = request.prompt.get("multi_modal_data", {})
        return {"pid": os.getpid(), "heard": heard, "params": request.params, **media}


class Words(Stage):
    """Yields the prompt's words. With `gate`, all but the first wait for that file."""

    output_type = "text"

    def process(self, request):
        text = request.prompt["prompt"]
        if text.startswith("fail"):
            raise ValueError(text)
        if text == "flood":
            while True:
                yield "x" * 2**16
        for word in text.split():
            yield f"{word} "
            wait_at(request.params.get("gate"), request)


class Beeps(Stage):
    """Yields a tenth of a second of audio for each chunk."""

    output_type = "audio"

    def process_chunk(self, request, chunk):
        yield Audio([0.5, -0.5, 0.25] * (RATE // 30), RATE)


class Ear(Stage):
    output_type = "text"

    def process_chunk(self, request, chunk):
        peak = abs(chunk.samples).max(initial=0)
        yield f"{len(chunk.samples)} {chunk.sample_rate} {peak:.2f}\n"


class Whole(Stage):
    def process(self, request):
        return request.input


class Picture(Stage):
    def process(self, request):
        from PIL import Image

        given = request.prompt.get("multi_modal_data", {}).get("image")
        return given.rotate(90, expand=True) if given else Image.new("RGB", (40, 30), "teal")


class Sample(Stage):
    """Returns the value that the prompt names. It takes no media."""

    input_media = ()

    def process(self, request):
        import numpy as np
        from PIL import Image

        return {
            "params": request.params,
            "empty": "",
            "blank": " \n",
            "none": None,
            "silence": Audio([], RATE),
            "zero": 0,
            "nested": {
                "found": [{"crop": Image.new("RGB", (40, 30), "teal"), "label": "sea"}],
                "sound": Audio([0.5] * RATE, RATE),
                "scores": np.ones(3, np.float32),
            },
        }[request.prompt["prompt"]]


class Media(Stage):
    """Names the kinds of media that it is given."""

    def process(self, request):
        return " ".join(request.prompt["multi_modal_data"])


class Listener(Media):
    listens = True


def segment(first, count, fps, rate=None, size=(32, 48), beep_at=0):
    """Frames from number `first` on, each as bright as its number, with a beep at one of them."""
    import numpy as np

    shades = (np.arange(first, first + count) * 8 % 256).astype(np.uint8)
    frames = np.broadcast_to(shades[:, None, None, None], (count, *size, 3)).copy()
    if rate is None:
        return Video(frames, fps)
    sound = np.zeros(int(count / fps * rate), np.float32)
    beep = sound[round(beep_at / fps * rate) :][: rate // 100]
    beep[:] = 0.8 * np.cos(np.arange(len(beep)) * 2 * np.pi * 1000 / rate)
    return Video(frames, fps, Audio(sound, rate))


class Clips(Stage):
    """Ten frames at 10 a second, of which all steps but the first repeat three."""

    output_type = "video"

    def process(self, request):
        made = request.session.get("made", 0)
        overlap = request.params.get("overlap", 3 if made else 0)
        side = request.params.get("side", 32)
        video = segment(max(made - 3, 0), 10, 10, RATE, (side, side))
        request.session["made"] = max(made - 3, 0) + 10
        meta = {"overlap_frames": overlap}
        if request.prompt["prompt"] == "whole":
            yield Output(video, meta)
        else:
            yield from (
                Output(Video(two, 10), meta) for two in video.frames.reshape(5, 2, side, side, 3)
            )
