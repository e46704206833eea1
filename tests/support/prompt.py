"""Reads prompt files as the command does."""

from orchestrator.batch.prompts import ReadOptions, read_prompts


def read(*files, texts=(), text_files=(), skip_invalid=False, **options):
    more = {"text_files": text_files, "skip_invalid": skip_invalid}
    with read_prompts([*map(str, files)], texts, ReadOptions(**options), **more) as prompts:
        return [prompt for _, prompt in prompts.first(prompts.count)]


def shown(*files, **options):
    return [prompt.shown for prompt in read(*files, **options)]
