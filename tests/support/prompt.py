"""Reads prompt files as the command does."""

from orchestrator.batch.prompts import read_prompts
from orchestrator.cli.flags import Hints


def read(*files, texts=(), text_files=(), skip_invalid=False, **hints):
    options = {"text_files": text_files, "skip_invalid": skip_invalid}
    with read_prompts([str(file) for file in files], texts, Hints(**hints), **options) as prompts:
        return [prompt for _, prompt in prompts.first(prompts.count)]


def shown(*files, **options):
    return [prompt.shown for prompt in read(*files, **options)]
