"""Stages that say which media they were given."""

from orchestrator import Stage


class Describe(Stage):
    output_type = "text"

    def process(self, request):
        seen = [
            f"image {image.width}x{image.height} {image.getpixel((0, 0))}"
            for image in request.media("image")
        ]
        for audio in request.media("audio"):
            seen.append(f"audio {len(audio.samples) / audio.sample_rate:.0f} s")
        for video in request.media("video"):
            count, height, width, _ = video.frames.shape
            seen.append(f"video {count} of {width}x{height}")
        return ", ".join(seen)


class Listen(Describe):
    input_media = ("audio",)


class Read(Stage):
    output_type = "text"
    input_media = ()

    def process(self, request):
        return request.input


def ignore(value):
    return "ok"


def caption(value, prompt):
    return f"{value} {prompt['multi_modal_data']['image']}"


class OwnKey(Stage):
    def process(self, request):
        return request.prompt["image"]
