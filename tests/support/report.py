"""Stages with every kind of output, and output folders too large or too odd to get from a run."""

import json
import time

from orchestrator import Audio, InvalidRequest, Video


def writer(text):
    if isinstance(text, dict):
        return "a reply"
    if text.startswith("raise"):
        raise RuntimeError(text)
    if text.startswith("refuse"):
        raise InvalidRequest(text)
    time.sleep(0.02)
    return text * 100 if text.startswith("long") else f"re: {text}"


def artist(text):
    import numpy as np
    from PIL import Image

    picture = Image.new("RGB", (48, 32), "teal")
    if text == "re: sound":
        return Audio(0.2 * np.sin(np.arange(80_000) / 4), 8000)
    if text == "re: pictures":
        return [picture, picture]
    if text == "re: film":
        return Video([picture] * 4, fps=4)
    if text == "re: data":
        return {"seed": 2**63 - 1, "thumbnail": picture, "latent": np.zeros(3)}
    return ""


def failure(code, stage_id=0, message="it broke"):
    return {"code": code, "message": message, "stage_id": stage_id}


def line(index, prompt=None, answer=None, error=None, ms=10.0, **keys):
    output = {"stage_id": 0, "type": "text", "value": answer or f"answer {index}."}
    return {
        "index": index,
        "id": str(index),
        "prompt": prompt or f"question {index}?",
        "status": "error" if error else "ok",
        "error": error,
        "outputs": [] if error else [output],
        "extra": {},
        "metrics": {"latency_ms": ms},
    } | keys


def make_folder(folder, lines, **run):
    folder.mkdir(exist_ok=True)
    with open(folder / "results.jsonl", "w") as file:
        file.writelines(json.dumps(each) + "\n" for each in lines)
    (folder / "run.json").write_text(json.dumps({"name": "made", "summary": {}} | run))
    return folder
