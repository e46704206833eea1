"""The output folder, and resuming a run from it.

`folder` is the way in. It compares this run with the stored one (`manifest`), keeps the finished
lines that are still valid (`results_file`, `inputs`, `renumbering`, `version1`), and saves new
ones (`results`).
"""
