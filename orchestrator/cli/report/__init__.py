"""`report.html`: an output folder's results as one static page."""

from orchestrator.cli.report.page import REPORT, write_report

__all__ = ["REPORT", "write_report"]
