# A small picture from noise for each prompt (DDPM on CIFAR-10, which reads no text).
stage_args:
  - name: painter
    stage_type: diffusion
    engine_args:
      model: google/ddpm-cifar10-32
    default_sampling_params:
      num_inference_steps: 100  # The model was trained with 1000. At 50, its pictures are mostly grain.
    final_output: true
