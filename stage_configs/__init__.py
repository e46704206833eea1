"""Bundled pipelines and sample prompts, installed as `omni_run_stage_configs`."""
