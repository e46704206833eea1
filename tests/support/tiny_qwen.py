"""A tiny random Qwen2.5-Omni, saved as the published checkpoints are, and transformers' answers.

The file names, weight names, stored dtypes, speech codes and preprocessor settings are the real
ones. The text vocabulary is the 256 bytes and the special tokens, so its ids are not.
"""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    AutoTokenizer,
    Qwen2_5OmniConfig,
    Qwen2_5OmniForConditionalGeneration,
    Qwen2_5OmniProcessor,
    Qwen2Tokenizer,
    Qwen2VLImageProcessorPil,
    WhisperFeatureExtractor,
)

NAMED_TOKENS = {
    "audio_token": "<|AUDIO|>",
    "audio_bos_token": "<|audio_bos|>",
    "audio_eos_token": "<|audio_eos|>",
    "vision_bos_token": "<|vision_bos|>",
    "vision_eos_token": "<|vision_eos|>",
    "image_token": "<|IMAGE|>",
    "video_token": "<|VIDEO|>",
}
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *NAMED_TOKENS.values()]
IDS = {token: 256 + index for index, token in enumerate(SPECIAL_TOKENS)}
# As in the real model, the talker's cues lie past the tokenizer's last id.
TEXT_PAD, TEXT_START, TEXT_END, ETHAN, CHELSIE, VOCABULARY = range(266, 272)
CONTEXT = 1024
WIDTH = 96
SHARDS = {
    "thinker.model.": "model-00001-of-00004.safetensors",
    "thinker.": "model-00002-of-00004.safetensors",
    "talker.": "model-00003-of-00004.safetensors",
    "token2wav.": "model-00004-of-00004.safetensors",
}

CHAT_TEMPLATE = (
    "{% if messages[0].role != 'system' %}"
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}"
    "{% else %}{% for part in turn.content %}"
    "{% if part.type == 'image' %}<|vision_bos|><|IMAGE|><|vision_eos|>"
    "{% elif part.type == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>"
    "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

PREPROCESSOR = {
    "processor_class": "Qwen2_5OmniProcessor",
    "feature_extractor_type": "WhisperFeatureExtractor",
    "sampling_rate": 16000,
    "feature_size": 128,
    "n_fft": 400,
    "hop_length": 160,
    "chunk_length": 300,
    "n_samples": 4800000,
    "nb_max_frames": 30000,
    "return_attention_mask": True,
    "image_processor_type": "Qwen2VLImageProcessor",
    "min_pixels": 3136,
    "max_pixels": 12845056,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
}


def tiny_config():
    media_ids = {
        "audio_token_index": IDS["<|AUDIO|>"],
        "image_token_index": IDS["<|IMAGE|>"],
        "video_token_index": IDS["<|VIDEO|>"],
        "audio_start_token_id": IDS["<|audio_bos|>"],
        "audio_end_token_id": IDS["<|audio_eos|>"],
        "vision_start_token_id": IDS["<|vision_bos|>"],
        "vision_end_token_id": IDS["<|vision_eos|>"],
    }
    decoder = {
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 3, 3]},
    }
    thinker = {
        **media_ids,
        "eos_token_id": IDS["<|im_end|>"],
        "pad_token_id": IDS["<|endoftext|>"],
        "text_config": {
            **decoder,
            "vocab_size": VOCABULARY,
            "hidden_size": WIDTH,
            "num_attention_heads": 6,
        },
        "audio_config": {
            "encoder_layers": 1,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 32,
            "d_model": 16,
            "output_dim": WIDTH,
        },
        "vision_config": {
            "depth": 2,
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": WIDTH,
            "fullatt_block_indexes": [1],
        },
    }
    talker = {
        **media_ids,
        **decoder,
        "embedding_size": WIDTH,
        "hidden_size": 32,
        "num_attention_heads": 2,
        "head_dim": 16,
        "tts_text_pad_token_id": TEXT_PAD,
        "tts_text_start_token_id": TEXT_START,
        "tts_text_end_token_id": TEXT_END,
    }
    token2wav = {
        "dit_config": {
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "head_dim": 8,
            "emb_dim": 8,
            "enc_dim": 8,
            "enc_channels": [8, 8, 8, 8, 24],
            "enc_attention_channels": 4,
            "enc_se_channels": 4,
        },
        "bigvgan_config": {
            "upsample_initial_channel": 64,
            "resblock_kernel_sizes": [3],
            "resblock_dilation_sizes": [[1, 3, 5]],
        },
    }
    return Qwen2_5OmniConfig(
        thinker_config=thinker, talker_config=talker, token2wav_config=token2wav
    )


def tiny_weights(config):
    """Weights large enough for every input to matter, which the default ones are not."""
    weights = {}
    for name, weight in Qwen2_5OmniForConditionalGeneration(config).state_dict().items():
        if weight.ndim > 1:
            gain = 0.7 if "bigvgan" in name else 1.5
            scale = 1 if "embed_tokens" in name or "codec_embed" in name else weight[0].numel()
            weight = torch.randn_like(weight) * gain / scale**0.5
        name = name.replace("thinker.model.language_model.", "thinker.model.")
        for tower in ("audio_tower", "visual"):
            name = name.replace(f"thinker.model.{tower}.", f"thinker.{tower}.")
        weights[name] = weight if name.startswith("token2wav.") else weight.bfloat16()
    # Like a trained model, this one should not favour special tokens in its text.
    weights["thinker.lm_head.weight"][256:] = 0
    weights["talker.codec_head.weight"][8193:] = 0
    # The published files hold this, though transformers has no place for it.
    weights["token2wav.code2wav_dit_model.rotary_embed.inv_freq"] = torch.ones(4)
    return weights


def save_weights(weights, folder):
    homes = {
        name: next(shard for prefix, shard in SHARDS.items() if name.startswith(prefix))
        for name in weights
    }
    for shard in set(homes.values()):
        held = {name: weights[name] for name in weights if homes[name] == shard}
        save_file(held, folder / shard, metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def build_tiny_qwen(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    config = tiny_config()
    config.architectures = ["Qwen2_5OmniModel"]
    config.save_pretrained(folder)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        save_weights(tiny_weights(config), folder)
        speakers = {
            name: {
                "bos_token": token,
                "cond": torch.randn(1, 192),
                "ref_mel": torch.randn(1, 12, 80),
            }
            for name, token in (("Ethan", ETHAN), ("Chelsie", CHELSIE))
        }
    torch.save(speakers, folder / "spk_dict.pt")
    tokenizer = Qwen2Tokenizer(
        vocab={byte: index for index, byte in enumerate(sorted(ByteLevel.alphabet()))} | IDS,
        merges=[],
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=NAMED_TOKENS,
    )
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    for name, content in {
        "chat_template.json": {"chat_template": CHAT_TEMPLATE},
        "preprocessor_config.json": PREPROCESSOR,
        "generation_config.json": {"_from_model_config": True},
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder


@contextmanager
def one_thread():
    """On a busy machine, threads that wait for each other make this model ten times slower."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


SYSTEM = (
    "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of "
    "perceiving auditory and visual inputs, as well as generating text and speech."
)
AUDIO = "<|audio_bos|><|AUDIO|><|audio_eos|>"
IMAGE = "<|vision_bos|><|IMAGE|><|vision_eos|>"

# What `Reference.generate` does. The talker outlasts the text, so it meets its end and padding.
THINKER = {"temperature": 0.0, "max_tokens": 12}
TALKER = {"temperature": 0.0, "max_tokens": 24, "repetition_penalty": 1.05}
CODE2WAV = {"seed": 0}


def chat(question, system=SYSTEM):
    """A prompt in Qwen's chat format."""
    return (
        f"<|im_start|>system\n{system}<|im_end|>\n"
        f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    )


def tone(hertz, seconds=1.0, rate=16000):
    times = np.arange(int(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * hertz * times)).astype(np.float32)


def picture(seed, width=140, height=90):
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((width, height))


class ProcessorWithoutVideo(Qwen2_5OmniProcessor):
    def check_argument_for_proper_class(self, *_):
        """A video processor would need torchvision."""


class Reference:
    """The whole model and its processor, in one process and with none of our code."""

    def __init__(self, folder):
        self.model = Qwen2_5OmniForConditionalGeneration.from_pretrained(
            folder, dtype=torch.float32
        )
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.processor = ProcessorWithoutVideo(
            image_processor=Qwen2VLImageProcessorPil.from_pretrained(folder),
            feature_extractor=WhisperFeatureExtractor.from_pretrained(folder),
            tokenizer=self.tokenizer,
        )

    def generate(self, text, audio=None, images=None, **options):
        """The text's tokens, the speech codes and the waveform."""
        # generate drops a mask that is all ones, and with no mask its talker leaves out the opening
        # codes and the images' positions. One token of padding, as in a batch, keeps the mask.
        text = self.tokenizer.pad_token + text
        inputs = dict(self.processor(text=text, audio=audio, images=images, return_tensors="pt"))
        inputs["attention_mask"][0, 0] = 0
        if images:  # Without the prefix, generate hands them to the talker, which refuses them.
            inputs["thinker_pixel_values"] = inputs.pop("pixel_values")
        options = {
            "thinker_max_new_tokens": THINKER["max_tokens"],
            "talker_max_new_tokens": TALKER["max_tokens"],
            "talker_do_sample": False,
            **options,
        }
        codes = []
        note_codes = self.model.token2wav.register_forward_pre_hook(
            lambda _, arguments: codes.extend(arguments[0][0].tolist())
        )
        with note_codes, torch.random.fork_rng(devices=[]):
            torch.manual_seed(CODE2WAV["seed"])
            tokens, waveform = self.model.generate(**inputs, **options)
        return tokens[0, inputs["input_ids"].shape[1] :].tolist(), codes, waveform.numpy()
