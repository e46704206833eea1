"""Batch jobs: prompt files in, and an output folder with its report out."""
