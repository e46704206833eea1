# Text that is steered away from a negative prompt, with prefill and decode as separate stages
stage_args:
  - name: prefill
    stage_type: llm_prefill
    engine_args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
    prompt_expand_func: omni_run_stages.llm.prompts:expand_negative

  - name: decode
    stage_type: llm_decode
    engine_args:
      model: ${stage_args[0].engine_args.model}
    default_sampling_params:
      guidance_scale: 1.5
      max_tokens: 128
      temperature: 0
    final_output: true
    final_output_type: text
