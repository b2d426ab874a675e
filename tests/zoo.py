"""Tiny, random-weight models from other libraries, with their default settings apart from size and dropout.

Each entry gives (build, loss_fn, make_batch). `make_batch` draws new shapes every time.
"""

import torch
import torch.nn.functional as F

VOCABULARY = 96


def hub():
    import transformers

    transformers.logging.set_verbosity_error()
    return transformers


def no_dropout(config):
    for key, value in vars(config).items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
        elif key.endswith("_config") and hasattr(value, "to_dict"):
            no_dropout(value)
    return config


def draw(low, high):
    return int(torch.randint(low, high + 1, ()))


def text(size=None, length=None):
    size, length = size or draw(3, 7), length or draw(6, 12)
    ids = torch.randint(3, VOCABULARY - 2, (size, length))
    mask = (torch.arange(length) < torch.randint(length - 2, length + 1, (size, 1))).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}


def translation():
    batch = text()
    return batch | {"labels": text(len(batch["labels"]))["labels"]}


def images(size=None, side=16):
    size = size or draw(6, 8)
    return {"pixel_values": torch.randn(size, 3, side, side), "labels": torch.randint(0, 2, (size,))}


def own_loss(model, batch):
    return model(**batch).loss


DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
GROUPED = DECODER | {"num_key_value_heads": 2, "head_dim": 8}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION |= {"image_size": 16, "patch_size": 8}
SEQ2SEQ = {"vocab_size": VOCABULARY, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}


def stock(model, batches=text, loss_fn=own_loss, **settings):
    def build():
        cls = getattr(hub(), model)
        return cls(no_dropout(cls.config_class(**settings))).train()

    return build, loss_fn, batches


def speech():
    batch = text()
    return {"input_features": torch.randn(len(batch["labels"]), 8, 20), "labels": batch["labels"]}


def captions():
    batch = text(draw(6, 8))
    return {"input_ids": batch["input_ids"], "pixel_values": images(len(batch["labels"]))["pixel_values"]}


def illustrated(with_images=None):
    batch = text()
    if with_images or (with_images is None and draw(0, 1)):
        batch["input_ids"][:, 1:5] = VOCABULARY - 1
        batch["pixel_values"] = images(len(batch["labels"]))["pixel_values"]
    return batch


def llava(batches):
    return stock(
        "LlavaForConditionalGeneration",
        batches,
        vision_config=VISION | {"model_type": "clip_vision_model"},
        text_config=GROUPED | {"model_type": "llama", "num_hidden_layers": 2},
        image_token_index=VOCABULARY - 1,
        image_seq_length=4,
    )


def lora():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(stock("LlamaForCausalLM", **GROUPED)[0](), config).train()


def preferences():
    chosen = text()["input_ids"]
    return {"chosen": chosen, "rejected": text(len(chosen))["input_ids"]}


def dpo_loss(model, batch):
    def margin():
        scores = []
        for ids in (batch["chosen"], batch["rejected"]):
            logits = model(input_ids=ids).logits[:, :-1]
            scores.append(logits.log_softmax(-1).gather(2, ids[:, 1:, None]).sum((1, 2)))
        return scores[0] - scores[1]

    policy = margin()
    with torch.no_grad(), model.disable_adapter():
        reference = margin()
    return -F.logsigmoid(0.1 * (policy - reference)).mean()


def unet():
    import diffusers

    return diffusers.UNet2DModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )


def noisy():
    pictures = images(side=4 * draw(2, 3))["pixel_values"]
    return {"x": pictures, "t": torch.randint(0, 1000, (len(pictures),)), "noise": torch.randn_like(pictures)}


MIXTRAL = GROUPED | {"num_local_experts": 4}
ZOO = {
    "gpt2": stock("GPT2LMHeadModel", vocab_size=VOCABULARY, n_embd=32, n_layer=3, n_head=4, n_positions=64),
    "llama": stock("LlamaForCausalLM", **GROUPED),
    "qwen3": stock("Qwen3ForCausalLM", **GROUPED),
    "gemma2": stock("Gemma2ForCausalLM", **GROUPED, sliding_window=4),
    "gpt_neox": stock("GPTNeoXForCausalLM", **DECODER),
    "opt": stock("OPTForCausalLM", **DECODER, ffn_dim=48, word_embed_proj_dim=16),
    "mixtral": stock("MixtralForCausalLM", **MIXTRAL),
    "mixtral_router": stock("MixtralForCausalLM", **MIXTRAL, output_router_logits=True, router_aux_loss_coef=0.5),
    "mamba": stock("MambaForCausalLM", vocab_size=VOCABULARY, hidden_size=16, state_size=4, num_hidden_layers=3),
    "bert": stock("BertForMaskedLM", **DECODER),
    "albert": stock("AlbertForMaskedLM", **DECODER, embedding_size=16),
    "t5": stock(
        "T5ForConditionalGeneration",
        translation,
        vocab_size=VOCABULARY,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
    ),
    "bart": stock("BartForConditionalGeneration", translation, **SEQ2SEQ),
    "whisper": stock("WhisperForConditionalGeneration", speech, **SEQ2SEQ, num_mel_bins=8, max_source_positions=10),
    "vit": stock("ViTForImageClassification", images, **VISION),
    "resnet": stock(
        "ResNetForImageClassification", lambda: images(side=32), embedding_size=8, hidden_sizes=[8, 16], depths=[2, 1]
    ),
    "clip": stock(
        "CLIPModel",
        captions,
        lambda model, batch: model(**batch, return_loss=True).loss,
        text_config=DECODER | {"num_hidden_layers": 2},
        vision_config=VISION,
        projection_dim=16,
    ),
    "llava": llava(lambda: illustrated(True)),
    "llava_text": llava(lambda: illustrated(False)),
    "llava_mixed": llava(illustrated),
    "lora": (lora, own_loss, text),
    "lora_dpo": (lora, dpo_loss, preferences),
    "unet": (unet, lambda model, b: F.mse_loss(model(b["x"], b["t"]).sample, b["noise"]), noisy),
}
