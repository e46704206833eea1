# A language model expands each prompt for a text-to-image model of your choice (--model).
stage_args:
  - name: writer
    stage_type: llm
    engine_args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      system_prompt: >-
        You describe pictures. In one sentence, describe a picture of the user's subject:
        what it looks like, its setting, its light and its colours.
    default_sampling_params:
      max_tokens: 60  # Stable Diffusion reads 77 tokens.
      temperature: 0
      repetition_penalty: 1.1
    final_output: true
  - name: painter
    stage_type: diffusion
    final_output: true
