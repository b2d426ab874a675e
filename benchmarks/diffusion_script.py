"""LoRA on a denoiser, one row a batch and eight batches an update, with nothing of swaprt's. See unchanged.py."""

import socket
import sys

import diffusers
import peft
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from accelerate.utils import set_seed

BATCHES, SIDE, WORDS, TEXT_WIDTH = 8, 32, 32, 128
address, kind, vae_size = sys.argv[1:]
accelerator = Accelerator(gradient_accumulation_steps=BATCHES)
set_seed(0)

width = 16 if vae_size == "heavy" else 8
coder = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
vae = diffusers.AutoencoderKL(**coder, block_out_channels=(width, 2 * width, 4 * width), norm_num_groups=8)
text = {"hidden_size": TEXT_WIDTH, "intermediate_size": 4 * TEXT_WIDTH, "num_attention_heads": 4}
words = {"vocab_size": 1000, "bos_token_id": 0, "eos_token_id": 1}
encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(**text, **words, num_hidden_layers=4))
if kind == "unet":
    blocks = "CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"
    denoiser = diffusers.UNet2DConditionModel(
        down_block_types=blocks,
        up_block_types=[name.replace("Down", "Up") for name in reversed(blocks)],
        block_out_channels=(64, 128, 256),
        cross_attention_dim=TEXT_WIDTH,
        attention_head_dim=2,
    )
else:
    sizes = {"num_layers": 8, "num_attention_heads": 6, "attention_head_dim": 64, "cross_attention_dim": 384}
    denoiser = diffusers.PixArtTransformer2DModel(
        **sizes, sample_size=SIDE, out_channels=4, caption_channels=TEXT_WIDTH, use_additional_conditions=False
    )
for model in (vae, encoder, denoiser):
    model.requires_grad_(False).to(accelerator.device)
targets = ["to_q", "to_k", "to_v", "to_out.0"]
peft.inject_adapter_in_model(peft.LoraConfig(r=8, init_lora_weights="gaussian", target_modules=targets), denoiser)
adapters = [weight for weight in denoiser.parameters() if weight.requires_grad]
optimizer, noiser = torch.optim.AdamW(adapters, 1e-4), diffusers.DDPMScheduler()
pictures = zip(torch.randn(BATCHES, 3, 4 * SIDE, 4 * SIDE), torch.randint(1000, (BATCHES, WORDS)), strict=True)
denoiser, optimizer, loader = accelerator.prepare(denoiser, optimizer, torch.utils.data.DataLoader(list(pictures)))

with socket.socket(socket.AF_UNIX) as link:
    link.connect(address)
    turns = link.makefile("rw")
    while turns.readline():
        total = 0.0
        for pixels, ids in loader:
            with accelerator.accumulate(denoiser):
                latents, states = vae.encode(pixels).latent_dist.sample(), encoder(ids, return_dict=False)[0]
                noise, times = torch.randn_like(latents), torch.randint(1000, (1,))
                noisy = noiser.add_noise(latents, noise, times)
                predicted = denoiser(noisy, timestep=times, encoder_hidden_states=states, return_dict=False)[0]
                accelerator.backward(loss := F.mse_loss(predicted, noise))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(adapters, 1.0)
                optimizer.step()
                optimizer.zero_grad()
            total += loss.detach().item()
        print(total, file=turns, flush=True)
