# A Stable Diffusion model of your choice (--model) as text encoder, denoiser and VAE.
stage_args:
  - name: text_encoder
    stage_type: sd_text_encoder
    prompt_expand_func: omni_run_stages.diffusion.split:negative_prompt
  - name: denoiser
    stage_type: sd_denoiser
  - name: vae
    stage_type: sd_vae
    final_output: true
