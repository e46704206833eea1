"""Media values as the bytes of their files. Each library is imported when a value needs it."""

from __future__ import annotations

import io
import wave
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from orchestrator.wire.values import Audio, Video

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)


def _wav(audio: Audio) -> bytes:
    import numpy as np

    samples = np.nan_to_num(audio.samples).clip(-1, 1)
    pcm = np.rint(samples * 32768).clip(max=32767).astype(np.int16)
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setnchannels(pcm.shape[1] if pcm.ndim == 2 else 1)
        writer.setsampwidth(2)
        writer.setframerate(audio.sample_rate)
        writer.writeframes(pcm.tobytes())
    return file.getvalue()


def _png(image: Any) -> bytes:
    if image.mode in ("I", "F"):
        raise ValueError(f"PNG cannot hold mode {image.mode}; convert it, or return an array")
    if image.mode not in _PNG_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.info.pop("icc_profile", None)  # It describes the old colour space.
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def _mp4(video: Video) -> bytes:
    try:
        import av
    except ImportError:
        raise ValueError(
            "MP4 needs PyAV; install it with: pip install 'omni-run[models]'"
        ) from None
    import numpy as np

    _, height, width, _ = video.frames.shape
    if not video.frames.size:
        raise ValueError("the video has no frames")
    # Players want 4:2:0, which needs even sides.
    padding = ((0, height % 2), (0, width % 2), (0, 0))
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        rate = Fraction(video.fps).limit_denominator(1001)
        stream = container.add_stream("h264", rate=rate, options={"crf": "18"})
        stream.width, stream.height = width + width % 2, height + height % 2
        stream.pix_fmt = "yuv420p"
        if video.audio is not None and video.audio.samples.size:
            _add_sound(container, video.audio)
        for frame in video.frames:
            picture = av.VideoFrame.from_ndarray(np.pad(frame, padding, "edge"), format="rgb24")
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    return file.getvalue()


def _add_sound(container: Any, audio: Audio) -> None:
    import av
    import numpy as np

    planes = np.nan_to_num(audio.samples).reshape(len(audio.samples), -1).T.copy()
    layout = f"{len(planes)}c"
    rate = audio.sample_rate if audio.sample_rate in _AAC_RATES else 48000
    stream = container.add_stream("aac", rate=rate, layout=layout)
    frame = av.AudioFrame.from_ndarray(planes, format="fltp", layout=layout)
    frame.sample_rate, frame.pts = audio.sample_rate, 0
    frame.time_base = Fraction(1, audio.sample_rate)
    container.mux(stream.encode(frame))
    container.mux(stream.encode())


def _safetensors(tensor: Any) -> bytes:
    import numpy as np

    if isinstance(tensor, np.ndarray):
        from safetensors.numpy import save as save_array

        return save_array({"tensor": np.asarray(tensor, tensor.dtype.newbyteorder("="), order="C")})
    from safetensors.torch import save

    return save({"tensor": tensor.detach().cpu().to_dense().contiguous()})


# For each kind, which is also its folder's name: the suffix and the encoder.
FORMATS: dict[str, tuple[str, Callable[[Any], bytes]]] = {
    "audio": ("wav", _wav),
    "image": ("png", _png),
    "video": ("mp4", _mp4),
    "tensor": ("safetensors", _safetensors),
    "data": ("bin", bytes),
}
