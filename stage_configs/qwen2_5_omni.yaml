# Qwen2.5-Omni: text, audio and images in; text and speech out.
#
# The model is Qwen/Qwen2.5-Omni-7B unless --model names another.
# The sampling defaults are those of the model's own `generate`.
stage_args:
  - name: thinker
    stage_type: qwen2_5_thinker
    default_sampling_params: {temperature: 0.0, max_tokens: 1024}
    final_output: true
    final_output_type: text

  - name: talker
    stage_type: qwen2_5_talker
    default_sampling_params:
      temperature: 0.9
      top_k: 40
      top_p: 0.8
      repetition_penalty: 1.05
      max_tokens: 4096

  - name: code2wav
    stage_type: qwen2_5_code2wav
    final_output: true
    final_output_type: audio
