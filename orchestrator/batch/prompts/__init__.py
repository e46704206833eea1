"""Prompt files as people save them.

`sources` picks a reader for each file. The readers (`text`, `json_files`, `delimited`,
`workbooks`) find its rows, `tables` finds the header above them, `rows`, `values` and `datasets`
say what a row means, and `spool` keeps the prompts that passed.
"""

from orchestrator.batch.prompts.base import Prompt, ReadOptions
from orchestrator.batch.prompts.spool import PromptSpool, read_prompts
from orchestrator.batch.prompts.values import check_modalities

__all__ = ["Prompt", "PromptSpool", "ReadOptions", "check_modalities", "read_prompts"]
