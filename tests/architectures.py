"""Shrinks any transformers architecture to a tiny model, and finds a batch on which it trains in plain PyTorch."""

import contextlib
import copy
import inspect
import re

import torch
from zoo import hub

from swaprt.support import tree

WIDTH, VOCABULARY, LENGTH, LARGEST = 32, 128, 16, 8_000_000
SIZES = {
    r"(.*_)?(num_(hidden_|decoder_|encoder_)?layers|n_layers?|(en|de)coder_layers|num_blocks)|depth": 2,
    r"(.*_)?(attention_heads|num_heads|n_heads?|key_value_heads|kv_heads|key_heads|value_heads)": 2,
    r"(.*_)?(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|mlp_dim|feedforward)(_.*)?": 48,
    r"d_ff|d_inner|n_inner|dff": 48,
    r"(.*_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|proj_dim|projection_dim)": WIDTH,
    r"d_model|n_embd|dim|emb_dim|d_embed": WIDTH,
    r"(global_|v_|swa_|swa_v_|attention_|linear_key_|linear_value_|index_)?head_dim": 16,
    r"d_kv|d_head|kv_channels|.*_lora_rank": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|hidden_size_per_layer_input|state_size|.*d_state|.*chunk_size": 8,
    r"qk_head_dim": 16,
    r"(.*_)?(num_(local_)?experts|n_routed_experts)": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_k": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"(.*_)?vocab_size(_.*)?": VOCABULARY,
    r"max_position_embeddings|n_positions": 128,
}


def names():
    return sorted(hub().models.auto.modeling_auto.MODEL_MAPPING_NAMES)


def _shrunk(settings, sizes=True):
    layers = settings.get("num_hidden_layers")
    for key, value in list(settings.items()):
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, dict) and (key.endswith("config") or "model_type" in value):
            _shrunk(value, sizes)
        elif isinstance(value, float) and re.search("drop|jitter|mask_(time|feature)_prob|noise", key):
            settings[key] = 0.0
        elif type(value) is int and size is not None and sizes:
            settings[key] = min(value, size) if value > 0 else value
        elif type(value) is int and re.search("token_(id|index)$|^(pad|bos|eos|unk|mask)_index", key):
            settings[key] = value if value < 3 else VOCABULARY - 1 - value % 20
        elif isinstance(value, list) and sizes and len(value) == layers and re.search("layer|types|pattern", key):
            settings[key] = [value[0], next((item for item in value if item != value[0]), value[0])]
        elif (
            isinstance(value, list)
            and sizes
            and key in ("depths", "conv_dim", "hidden_sizes")
            and type(value[0]) is int
        ):
            settings[key] = [1 if key == "depths" else min(item, 16 * (index + 1)) for index, item in enumerate(value)]
        elif key == "eos_token_id" and isinstance(value, list):
            settings[key] = 2
    if sizes and type(settings.get("image_size")) is int and type(patch := settings.get("patch_size")) is int:
        settings["image_size"] = min(settings["image_size"], max(4 * patch, 64) // patch * patch)
    return settings


def configs(name):
    kind = hub().CONFIG_MAPPING[name]
    for keep in ("", "head_dim", "num_hidden_layers"):
        with contextlib.suppress(Exception):
            whole = kind().to_dict()
            settings = _shrunk(copy.deepcopy(whole))
            if keep == "head_dim":
                settings.pop(keep)
            elif keep:
                settings |= {key: value for key, value in whole.items() if key == keep or isinstance(value, list)}
            yield kind.from_dict(settings)


def _batches(model, size):
    accepted, config = inspect.signature(model.forward).parameters, model.config
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", 64)
    side = (min(side, 224),) * 2 if isinstance(side, int) else tuple(side or (64, 64))
    ids, channels = torch.randint(3, 100, (size, LENGTH)), getattr(vision, "num_channels", 3)
    mask = (torch.arange(LENGTH) < LENGTH - 2 * (torch.arange(size) % 2)[:, None]).long()
    text = {"input_ids": ids, "attention_mask": mask}
    image = {"pixel_values": torch.randn(size, channels, *side)}
    video = torch.randn(size, getattr(config, "num_frames", 2), channels, *side)
    bins = getattr(config, "num_mel_bins", None) or getattr(config, "feature_projection_input_dim", 80)
    sounds = [{"input_values": torch.randn(size, 1600)}, {"input_features": torch.randn(size, 64, bins)}]
    decoder = {"decoder_input_ids": ids.roll(1, 1)} if "decoder_input_ids" in accepted else {}
    for batch in (text, image, text | image, {"pixel_values": video}, *sounds, {"input_ids": ids}):
        if batch.keys() <= accepted.keys():
            yield batch | decoder


def loss_fn(model, batch):
    outputs = [t.float() for t in tree.tensors(model(**batch)) if t.requires_grad or not torch.is_grad_enabled()]
    return sum((t.clamp(-20, 20) + torch.linspace(0, 1, t.numel()).view(t.shape)).square().mean() for t in outputs[:2])


def tiny(name, size=4):
    """The model in train mode, a batch, and whether a second call draws random numbers. Or None."""
    for config in configs(name):
        with contextlib.suppress(Exception):
            with torch.device("meta"):
                if sum(p.numel() for p in hub().AutoModel.from_config(config).parameters()) > LARGEST:
                    continue
            model = hub().AutoModel.from_config(config).float()
            for batch in _batches(model, size):
                with contextlib.suppress(Exception):
                    half, trial = (
                        {key: value[: size // 2] for key, value in batch.items()},
                        copy.deepcopy(model.train()),
                    )
                    loss_fn(trial, half).backward()
                    state = torch.get_rng_state()
                    loss = loss_fn(trial, half)
                    gradients = [p.grad for p in trial.parameters() if p.grad is not None]
                    if all(tensor.isfinite().all() for tensor in [loss, *gradients]):
                        return model, batch, not torch.equal(state, torch.get_rng_state())
    return None
