"""`report.html`: an output folder's results as one static page."""

from orchestrator.batch.report.page import write_report

__all__ = ["write_report"]
