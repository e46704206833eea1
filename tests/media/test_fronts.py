"""Media by way of Python, the command line, HTTP and a session's uploads."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from orchestrator import Audio, InvalidRequest, Omni, decode_media
from orchestrator.api.options import Options
from orchestrator.batch.prompts import ReadOptions, read_prompts
from orchestrator.media.admission import read_by_any, stage_input_media
from support import STAGE_FOLDER
from support.cli import results, run_here
from support.live import opened
from support.media import (
    image_file,
    quarters,
    sound_file,
    tone,
    video_file,
    with_cover_art,
)
from support.server import b64, pipeline, refusal, serving, stage

STAGES = STAGE_FOLDER / "media_stages.py"
MEBIBYTE = 2**20
MAX_BODY = 8 * MEBIBYTE

EXIF = Image.Exif()
EXIF[274] = 6
PHOTO = image_file(np.full((2, 4), 128 * 257, np.uint16), exif=EXIF)
NOTE = sound_file("webm", "libopus", tone(48000), 48000, live="1")
PORTRAIT = video_file(
    [quarters()] * 10,
    sound=("aac", tone(16000), 16000),
    adjust=lambda track: track.set_display_rotation(-90),
)
SEEN = {
    "image": (PHOTO, "image 2x4 (128, 128, 128)"),
    "audio": (NOTE, "audio 1 s"),
    "video": (PORTRAIT, "video 10 of 32x64"),
}


def own(name, **keys):
    return stage(name, STAGES, runtime={"process": False}, final_output=True, **keys)


def url(data):
    return f"data:application/octet-stream;base64,{b64(data)}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    for name in ("Describe", "Listen", "Read"):
        pipeline(folder, name.lower(), own(name))
    pipeline(folder, "ignore", stage("ignore", STAGES))
    pipeline(folder, "own_key", own("OwnKey"))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    # Otherwise glibc keeps some tens of megabytes of freed blocks, which hide a peak of this size.
    env = {"MALLOC_MMAP_THRESHOLD_": "131072"}
    with serving(folder, *folder.glob("*.yaml"), "--max-body", MAX_BODY, env=env) as server:
        yield server


def upload(client, data, **members):
    client.send("upload", name="file", data=b64(data), **members)
    return client.next()


def said(client):
    return "".join(each.get("text", "") for each in client.step("Hi", uploads=["file"]))


@pytest.mark.parametrize("kind", SEEN)
def test_every_front_gives_a_stage_the_same(kind, folder, server, tmp_path, monkeypatch):
    data, seen = SEEN[kind]
    monkeypatch.chdir(tmp_path)
    Path("file").write_bytes(data)
    assert run_here(str(folder / "describe.yaml"), "file").stdout.strip() == seen
    with Omni(folder / "describe.yaml") as omni:
        forms = ["file", Path("file"), [Path("file")], data, url(data), decode_media(kind, data)]
        prompts = [{kind: form} for form in forms]
        prompts += [{"multi_modal_data": each} for each in prompts]
        prompts += [{"messages": [{"role": "user", "content": [{"type": kind, kind: forms[1]}]}]}]
        outputs = omni.generate(prompts)
    assert [out.value for out in outputs] == [seen] * 13
    answer = server.generate({"prompt": "Hi", kind: url(data)}, model="describe")
    assert answer.json()["outputs"][0]["value"] == seen
    part = {"type": f"{kind}_url", f"{kind}_url": {"url": url(data)}}
    messages = [{"role": "user", "content": [part]}]
    answer = server.openai().chat.completions.create(model="describe", messages=messages)
    assert answer.choices[0].message.content == seen
    with opened(server, "describe") as client:
        assert upload(client, data)["kind"] == kind
        assert said(client) == seen


@pytest.fixture(scope="module")
def heic_photo():
    """As an iPhone saves a portrait: in tiles, and on its side."""
    photo, file = pillow_heif.from_pillow(Image.new("RGB", (256, 128), "white")), io.BytesIO()
    photo.save(file, exif=EXIF.tobytes(), tile_size=64, quality=-1)
    assert b"grid" in file.getvalue()
    return file.getvalue()


def test_a_heic_photo_is_read_with_no_plugin_registered(server, heic_photo):
    seen = "image 128x256 (255, 255, 255)"
    answer = server.generate({"image": url(heic_photo)}, model="describe")
    assert answer.json()["outputs"][0]["value"] == seen
    with opened(server, "describe") as client:
        assert upload(client, heic_photo)["kind"] == "image"
        assert said(client) == seen


def test_without_the_extra_a_heic_photo_is_refused_with_what_to_install(heic_photo):
    code = (
        "import sys, orchestrator; sys.modules['pillow_heif'] = None;"
        "orchestrator.decode_media('image', sys.stdin.buffer.read())"
    )
    ran = subprocess.run([sys.executable, "-c", code], input=heic_photo, capture_output=True)
    assert b"is a HEIC photo. Convert it to JPEG, or run `pip install pillow-heif`" in ran.stderr


def test_a_stage_may_read_a_media_key_itself(folder, server):
    meanings = ["a cat", True, {"id": 3}]
    prompts = [{"prompt": "Hi", "image": each} for each in meanings]
    with Omni(folder / "own_key.yaml") as omni:
        assert [out.value for out in omni.generate(prompts)] == meanings
    answers = [server.generate(each, model="own_key").json() for each in prompts]
    assert [each["outputs"][0]["value"] for each in answers] == meanings


@pytest.mark.parametrize(("model", "kind"), [("describe", "image"), ("listen", "audio")])
def test_a_media_key_opens_no_file_on_the_server(server, tmp_path, model, kind):
    (file := tmp_path / "private").write_bytes(SEEN[kind][0])
    assert server.generate({"prompt": "Hi", kind: str(file)}, model=model).status_code in (400, 403)


def test_a_media_key_that_no_stage_reads_is_refused(folder):
    with Omni(folder / "read.yaml") as omni:
        [output] = omni.generate({"prompt": "Hi", "image": PHOTO})
    assert "holds image input" in output.error.message


# Files are read for what they hold.


def test_an_upload_is_read_for_what_it_holds(server):
    with opened(server, "describe") as client:
        assert upload(client, NOTE, kind="video")["kind"] == "audio"  # As a browser types a .webm.
        assert said(client) == "audio 1 s"
        assert upload(client, PORTRAIT, kind="audio")["kind"] == "audio"
        assert "cannot be read" in upload(client, b"words", kind="image")["error"]["message"]
    with opened(server, "listen") as client:
        assert upload(client, PORTRAIT, kind="video")["kind"] == "audio"


def read(*paths, **hints):
    with read_prompts(list(map(str, paths)), options=ReadOptions(**hints)) as prompts:
        return [prompt.value for _, prompt in prompts.first(prompts.count)]


def test_a_named_file_is_read_for_what_it_holds(tmp_path):
    files = {
        "a.webm": ("audio", NOTE),
        "b.mp4": ("audio", sound_file("mp4", "aac", tone(8000), 8000)),
        "c.mp3": ("audio", with_cover_art(tone(44100), 44100)),
        "d.txt": ("audio", sound_file("wav", "pcm_s16le", tone(8000), 8000)),
        "e.wav": ("image", PHOTO),
        "f.ogg": ("video", PORTRAIT),
    }
    for name, (_, data) in files.items():
        (tmp_path / name).write_bytes(data)
    for encoding in ("utf-16", "utf-16-le", "utf-32"):
        (tmp_path / f"notes.{encoding}").write_text("No media here.\n" * 999, encoding)
    expected = [
        {"multi_modal_data": {kind: str(tmp_path / name)}} for name, (kind, _) in files.items()
    ]
    assert read(*(tmp_path / name for name in files)) == read(tmp_path) == expected


@pytest.mark.parametrize(
    ("name", "text", "hints"),
    [
        ("a.jsonl.bak", '{"prompt": "Hi"}\n', {}),
        ("a.tab", "note\tprompt\nx\tHi\n", {}),
        ("a.prompts", "Hi\n", {}),
        ("a.json", "note|prompt\nx|Hi\n", {"separator": "|"}),
    ],
)
def test_a_prompt_file_is_read_for_what_it_holds_or_as_the_flags_say(tmp_path, name, text, hints):
    (tmp_path / name).write_text(text)
    (prompt,) = read(tmp_path / name, **hints)
    assert prompt == "Hi" or prompt["prompt"] == "Hi"


def test_a_pipeline_that_only_listens_hears_a_video_file(folder, tmp_path):
    (tmp_path / "talk.mp4").write_bytes(PORTRAIT)
    done = run_here(str(folder / "listen.yaml"), str(tmp_path / "talk.mp4"))
    assert done.stdout.strip() == "audio 1 s"


# Media that no stage reads.


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("voice", set()),
        ("guided", set()),
        ("assistant", {"audio"}),
        ("qwen2_5_omni", {"audio", "image"}),
    ],
)
def test_what_the_bundled_pipelines_take(name, kinds):
    assert read_by_any(map(stage_input_media, Options.parse(name, {}).pipeline.stages)) == kinds


def test_a_hook_of_the_users_may_read_any_media():
    overrides = [f"writer.custom_process_input_func={STAGES}:caption"]
    stages = Options.parse("voice", {"overrides": overrides}).pipeline.stages
    assert read_by_any(map(stage_input_media, stages)) is None


def test_a_picture_for_voice_is_refused_before_any_model_loads(tmp_path):
    (tmp_path / "cat.png").write_bytes(PHOTO)
    done = run_here("voice", str(tmp_path / "cat.png"), "--model", "./none", status=2)
    assert "holds image input, which no stage of voice reads. It takes only text" in done.stderr


def test_one_row_with_unread_media_fails_alone(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cat.png").write_bytes(PHOTO)
    Path("rows.json").write_text(json.dumps([{"prompt": "a", "image": "cat.png"}, {"prompt": "b"}]))
    run_here(str(folder / "read.yaml"), "rows.json", "-o", "out", status=1)
    assert [line["status"] for line in results()] == ["error", "ok"]


def test_python_refuses_media_that_no_stage_which_runs_reads(tmp_path):
    sound, picture = Audio(tone(8000), 8000), Image.new("RGB", (2, 2))
    stages = own("Read"), own("Listen", final_output_type="data")
    with Omni(pipeline(tmp_path, "both", *stages)) as omni:

        def error(prompt):
            found = omni.generate([prompt])[0].error
            return found and f"{found.code}: {found.message}"

        heard = {"prompt": "Hi", "multi_modal_data": {"audio": sound, "image": [], "video": None}}
        assert error(heard) is None
        assert "modalities" in error({**heard, "modalities": ["text"]})
        for prompt in (picture, {"prompt": picture}, {"multi_modal_data": {"image": "a.png"}}):
            assert error(prompt).startswith("invalid_request: The prompt holds image input")
            assert "The media that it takes: audio" in error(prompt)
        assert "multi_modal_data['audios']" in error({"multi_modal_data": {"audios": [sound]}})


def test_the_server_says_what_a_pipeline_takes_and_refuses_the_rest(server):
    takes = {
        card["id"]: card["input_media"] for card in server.http.get("/v1/models").json()["data"]
    }
    assert (takes["read"], takes["listen"]) == ([], ["audio"])
    assert (
        takes["describe"] == server.status("describe")["input_media"] == ["audio", "image", "video"]
    )
    part = {"type": "image_url", "image_url": {"url": url(PHOTO)}}
    chat = {"model": "read", "stream": True, "messages": [{"role": "user", "content": [part]}]}
    assert "holds image" in refusal(server.http.post("/v1/chat/completions", json=chat))["message"]
    with opened(server, "read") as client:
        assert "holds image" in upload(client, PHOTO)["error"]["message"]
        client.send("step", microphone={"sample_rate": 16000})  # Refused before any sound is sent.
        assert "holds audio" in client.until("done")[-1]["error"]["message"]


# Small files that unpack to a great deal.


def silence(seconds):
    return sound_file("flac", "flac", np.zeros((8000 * seconds, 2), np.float32), 8000)


def black_video(count, **options):
    return video_file([np.zeros((480, 640, 3), np.uint8)] * count, codec="mpeg4", **options)


def endless_gif(side, count):
    first, dot = (image_file(Image.new("P", size), "GIF") for size in ((side, side), (1, 1)))
    return first[:-1] + dot[dot.index(b",\0\0\0\0") : -1] * count + b";"


def resident(process, figure):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(figure))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
@pytest.mark.parametrize(
    ("kind", "make", "status"),
    [
        ("image", lambda: image_file(Image.new("1", (11000, 11000))), 413),
        ("image", lambda: image_file(Image.new("RGB", (3500, 3500))), 413),
        ("image", lambda: image_file(Image.new("RGB", (2400, 2400))), 200),
        ("image", lambda: image_file(Image.new("RGB", (2400, 2400)), "WEBP", method=0), 413),
        ("audio", lambda: silence(600), 413),
        ("audio", lambda: silence(400), 200),
        ("video", lambda: black_video(40), 413),
        ("video", lambda: black_video(30), 200),
        ("video", lambda: black_video(4, times=[0, 100, 200, 900_000]), 413),
        ("video", lambda: endless_gif(500, 20_000), 413),
    ],
)
def test_a_request_stays_within_the_stated_memory_or_is_refused_undecoded(
    server, kind, make, status
):
    def send(data):
        prompt = {"prompt": "", "multi_modal_data": {kind: url(data)}}
        return server.generate(prompt, model="ignore").status_code

    assert send(SEEN[kind][0]) == 200  # The libraries are loaded.
    data = make()
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # Resets the peak.
    before = resident(server.process, "VmRSS")
    assert send(data) == status
    grown = resident(server.process, "VmHWM") - before
    assert grown < (8 if status == 200 else 2) * MAX_BODY


def test_a_transcription_is_mixed_down_so_that_twice_the_length_fits(server):
    text = server.openai().audio.transcriptions.create(model="listen", file=silence(800)).text
    assert text == "audio 800 s"


def test_a_stage_refuses_a_file_that_would_not_fit_in_memory():
    gap = video_file(
        [np.zeros((2160, 3840, 3), np.uint8)] * 4, codec="mpeg4", times=[0, 100, 200, 9_000_000]
    )
    with pytest.raises(InvalidRequest, match="half of this machine's memory"):
        decode_media("video", gap)
    with pytest.raises(InvalidRequest, match="over 100,000 frames"):
        decode_media("video", black_video(4, times=[0, 100, 200, 20_000_000]))
