# Draft a reply to each open ticket: omni-run pipeline.yaml tickets.csv -o drafts
stage_args:
  - filters.py:still_open
  - name: writer
    stage_type: llm
    engine_args: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
    input_template: |
      {{ customer }} bought our {{ product }} and wrote: {{ input }}
      Write a short, friendly reply to {{ customer }}.
    default_sampling_params: {temperature: 0, max_tokens: 32}
