"""Tiny diffusers pipelines with random weights, saved as a user's model folder would be."""

import string
from pathlib import Path

import diffusers
import numpy as np
import peft
import torch
import transformers
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker

from omni_run_stages.hub import fetch_model
from orchestrator import OmniDiffusionSamplingParams, Request
from support.llm import byte_tokenizer

# Sampling parameters for a quick clip from `wan`. In a session, each later one adds 4 new frames.
WAN_CLIP = {
    "height": 16,
    "width": 16,
    "num_frames": 9,
    "num_inference_steps": 2,
    "extra_args": {"max_sequence_length": 8},
}


def _save(pipe, folder: Path) -> str:
    pipe.save_pretrained(folder)
    return str(folder)


def _tokenizer():
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    names = ["<|startoftext|>", "<|endoftext|>", *letters]
    vocab = {name: index for index, name in enumerate(names)}
    return transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=16)


_LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def _clip(kind=transformers.CLIPTextModel):
    config = transformers.CLIPTextConfig(
        vocab_size=54, bos_token_id=0, eos_token_id=1, pad_token_id=1, projection_dim=16, **_LAYERS
    )
    return kind(config)


def _t5(model, config):
    return model(config(vocab_size=54, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2))


def _vae(**options):
    return diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=2,
        **options,
    )


def _safety_checker(flags: bool):
    vision = {**_LAYERS, "image_size": 16, "patch_size": 8}
    checker = StableDiffusionSafetyChecker(
        transformers.CLIPConfig(vision_config=vision, projection_dim=8)
    )
    # An image is flagged when a cosine exceeds its threshold.
    checker.concept_embeds_weights.fill_(-2.0 if flags else 2.0)
    checker.special_care_embeds_weights.fill_(2.0)
    return checker


def _unet(**options):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=2,
        **options,
    )


def unconditional(
    folder: Path, kind=diffusers.DDPMPipeline, scheduler=diffusers.DDPMScheduler
) -> str:
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 8),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        norm_num_groups=2,
    )
    return _save(kind(unet, scheduler()), folder)


def stable_diffusion(
    folder: Path,
    kind=diffusers.StableDiffusionPipeline,
    scheduler=diffusers.DDIMScheduler,
    flags: bool | None = None,
    **unet_options,
) -> str:
    """Makes 16 by 16 images. `flags` gives it a safety checker that flags all of them, or none."""
    torch.manual_seed(0)
    unet = _unet(**unet_options)
    schedule = {"beta_schedule": "scaled_linear", "beta_end": 0.012, "steps_offset": 1}
    checked = flags is not None
    extractor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    pipe = kind(
        unet=unet,
        vae=_vae(),
        text_encoder=_clip(),
        tokenizer=_tokenizer(),
        scheduler=scheduler.from_config({**schedule, "clip_sample": False}),
        safety_checker=_safety_checker(flags) if checked else None,
        feature_extractor=extractor if checked else None,
        requires_safety_checker=checked,
    )
    return _save(pipe, folder)


def sdxl(folder: Path) -> str:
    torch.manual_seed(0)
    unet = _unet(
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=6 * 2 + 16,
    )
    pipe = diffusers.StableDiffusionXLPipeline(
        vae=_vae(),
        text_encoder=None,
        text_encoder_2=_clip(transformers.CLIPTextModelWithProjection),
        tokenizer=None,
        tokenizer_2=_tokenizer(),
        unet=unet,
        scheduler=diffusers.EulerDiscreteScheduler(),
    )
    return _save(pipe, folder)


def stable_video(folder: Path) -> str:
    """Stable Video Diffusion, which makes a video from an image alone."""
    torch.manual_seed(0)
    unet = diffusers.UNetSpatioTemporalConditionModel(
        block_out_channels=(32,),
        layers_per_block=1,
        down_block_types=("DownBlockSpatioTemporal",),
        up_block_types=("UpBlockSpatioTemporal",),
        cross_attention_dim=8,
        num_attention_heads=2,
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=6,
    )
    vision = transformers.CLIPVisionConfig(**_LAYERS, patch_size=112, projection_dim=8)
    pipe = diffusers.StableVideoDiffusionPipeline(
        diffusers.AutoencoderKLTemporalDecoder(
            block_out_channels=(32, 32), down_block_types=("DownEncoderBlock2D",) * 2
        ),
        transformers.CLIPVisionModelWithProjection(vision),
        unet,
        diffusers.EulerDiscreteScheduler(),
        transformers.CLIPImageProcessorPil(),
    )
    return _save(pipe, folder)


def wan(folder: Path, experts: int = 1, kind=diffusers.WanPipeline) -> str:
    """A text-to-video model that can continue a session's video; see `WAN_CLIP`.

    With two experts, as in Wan 2.2, the second takes over halfway.
    """
    torch.manual_seed(0)
    transformers_ = [
        diffusers.WanTransformer3DModel(
            in_channels=36 if kind is diffusers.WanImageToVideoPipeline else 16,
            num_attention_heads=2,
            attention_head_dim=12,
            text_dim=16,
            freq_dim=16,
            ffn_dim=32,
            num_layers=4,
            rope_max_seq_len=32,
        )
        for _ in range(experts)
    ]
    pipe = kind(
        tokenizer=_tokenizer(),
        text_encoder=_t5(transformers.UMT5EncoderModel, transformers.UMT5Config),
        vae=diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        **dict(zip(("transformer", "transformer_2"), transformers_, strict=False)),
        **{"boundary_ratio": 0.75} if experts == 2 else {},
    )
    return _save(pipe, folder)


def flux(folder: Path) -> str:
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(4, 4, 8),
    )
    # A trained model changes smoothly with time. Drop the fast waves of the timestep's embedding.
    weight = transformer.time_text_embed.timestep_embedder.linear_1.weight.data
    weight.view(-1, 2, 128)[..., :80] = 0
    pipe = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_vae(shift_factor=0.06),
        text_encoder=_clip(),
        tokenizer=_tokenizer(),
        text_encoder_2=_t5(transformers.T5EncoderModel, transformers.T5Config),
        tokenizer_2=_tokenizer(),
        transformer=transformer,
    )
    return _save(pipe, folder)


def qwen_image(folder: Path) -> str:
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
    encoder = transformers.Qwen2_5_VLConfig(
        text_config={
            **_LAYERS,
            "vocab_size": 300,
            "num_key_value_heads": 2,
            "rope_parameters": rope,
        },
        vision_config={
            "depth": 1,
            "hidden_size": 16,
            "num_heads": 2,
            "intermediate_size": 16,
            "out_hidden_size": 16,
        },
    )
    pipe = diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLQwenImage(
            base_dim=8,
            z_dim=4,
            dim_mult=[1, 1],
            num_res_blocks=1,
            temperal_downsample=[False],
            latents_mean=[0.0] * 4,
            latents_std=[1.0] * 4,
        ),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(encoder),
        tokenizer=byte_tokenizer(),
        transformer=diffusers.QwenImageTransformer2DModel(
            in_channels=16,
            out_channels=4,
            num_layers=1,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=16,
            axes_dims_rope=(4, 4, 8),
        ),
    )
    return _save(pipe, folder)


def lora_config(*targets, **options):
    """For a random adapter that has a visible effect, and an alpha that is not its rank."""
    defaults = {"r": 2, "lora_alpha": 3, "init_lora_weights": False}
    return peft.LoraConfig(target_modules=list(targets), **defaults | options)


def lora(model: str, folder: Path, seed: int = 0, **configs) -> str:
    """An adapter as diffusers' training scripts save it, with a config for each component."""
    pipe = diffusers.DiffusionPipeline.from_pretrained(model)
    torch.manual_seed(seed)
    parts = {}
    for name, config in configs.items():
        pipe.components[name].add_adapter(config)
        parts[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(pipe.components[name])
        parts[f"{name}_lora_adapter_metadata"] = config.to_dict()
    pipe.save_lora_weights(folder, **parts)
    return str(folder)


def reference(folder: str):
    """diffusers' own pipeline, as a function that takes a seed in place of a generator."""
    pipe = diffusers.DiffusionPipeline.from_pretrained(fetch_model(folder))
    pipe.set_progress_bar_config(disable=True)

    def call(seed, **arguments):
        return pipe(generator=torch.Generator().manual_seed(seed), **arguments)[0]

    call.pipe = pipe
    return call


def distance(first, second, over_pixels=np.max) -> float:
    """The greatest difference between two images or clips, in levels of 255."""
    arrays = [np.asarray(each) for each in (first, second)]
    one, other = (each * (1.0 if each.dtype == np.uint8 else 255.0) for each in arrays)
    assert one.shape == other.shape
    return float(over_pixels(np.abs(one - other)))


class Watched(Request):
    """A request that keeps its progress reports, and can be cancelled after a given step."""

    def __init__(self, prompt="", cancel_at=None, session=None, **params):
        whole = prompt if isinstance(prompt, dict) else {"prompt": prompt}
        super().__init__(
            whole.get("prompt", whole), prompt=whole, params=OmniDiffusionSamplingParams(**params)
        )
        self.cancel_at = cancel_at
        self.session = session
        self.reports = []

    def progress(self, done, total):
        self.reports.append((done, total))
        self.cancelled = done == self.cancel_at


def run(stage, *requests):
    """Steps a stage until these requests end, and gives each one's `Output` or exception."""
    for request in requests:
        stage.add(request)
    return finish(stage, *requests)


def finish(stage, *requests):
    ended = {}
    while any(not (request in ended or request.cancelled) for request in requests):
        ended |= {event.request: event.value for event in stage.step()}
    for request in requests:
        if request.cancelled:
            stage.abort(request)
    return [ended.get(request) for request in requests]


def output_of(stage, prompt="", **params):
    """The `Output` of one request, which must succeed."""
    (output,) = run(stage, Watched(prompt, **params))
    if isinstance(output, Exception):
        raise output
    return output


def make(stage, prompt="", **params):
    return output_of(stage, prompt, **params).value
