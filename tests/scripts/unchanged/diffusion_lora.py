"""LoRA on a diffusion model, with accelerate: diffusion_lora.py PIPELINE OUTPUT [RESUME]"""

import os
import sys

import diffusers
import peft
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import set_seed

source, output, *resume = sys.argv[1:]
accelerator = Accelerator(gradient_accumulation_steps=3)
set_seed(0)
if accelerator.is_main_process:
    os.makedirs(output, exist_ok=True)
noiser = diffusers.DDPMScheduler.from_pretrained(source, subfolder="scheduler")
encoder = transformers.CLIPTextModel.from_pretrained(source, subfolder="text_encoder")
vae = diffusers.AutoencoderKL.from_pretrained(source, subfolder="vae")
unet = diffusers.UNet2DConditionModel.from_pretrained(source, subfolder="unet")
for model in (encoder, vae, unet):
    model.requires_grad_(False).to(accelerator.device, dtype=torch.float32)
unet.add_adapter(peft.LoraConfig(r=2, init_lora_weights="gaussian", target_modules=["to_k", "to_q", "to_v"]))
unet.enable_gradient_checkpointing()
adapters = [parameter for parameter in unet.parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(adapters, 1e-2, eps=1e-3)
loader = torch.utils.data.DataLoader(list(zip(torch.randn(12, 3, 8, 8), torch.randint(50, (12, 5)), strict=True)), 1)
unet, optimizer, loader = accelerator.prepare(unet, optimizer, loader)
if resume:
    accelerator.load_state(resume[0])
unet.train()
first = 6 * len(resume)
for step, (images, words) in enumerate(accelerator.skip_first_batches(loader, first), first + 1):
    torch.manual_seed(step)
    with accelerator.accumulate(unet):
        latents = vae.encode(images).latent_dist.sample() * vae.config.scaling_factor
        noise, times = torch.randn_like(latents), torch.randint(1000, (len(latents),), device=latents.device)
        states = encoder(words, return_dict=False)[0]
        predicted = unet(noiser.add_noise(latents, noise, times), times, states, return_dict=False)[0]
        accelerator.backward(loss := torch.nn.functional.mse_loss(predicted, noise))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(adapters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print({"loss": accelerator.gather(loss.repeat(3)).mean().item(), "step": step})
    if accelerator.is_main_process and step == 6:
        accelerator.save_state(os.path.join(output, "checkpoint-2"))
accelerator.wait_for_everyone()
if accelerator.is_main_process:
    parts = {
        "unet": accelerator.unwrap_model(unet),
        "tokenizer": None,
        "safety_checker": None,
        "feature_extractor": None,
    }
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(source, **parts).to(accelerator.device)
    prompt = {"prompt_embeds": encoder(words[:1])[0], "guidance_scale": 1.0, "height": 8, "width": 8}
    image = pipeline(**prompt, num_inference_steps=2, generator=torch.Generator().manual_seed(0)).images[0]
    image.save(os.path.join(output, "sample.png"))
    print("sample", sum(image.tobytes()) / 255)
    state = peft.get_peft_model_state_dict(accelerator.unwrap_model(unet.to(torch.float64)))
    state = diffusers.utils.convert_state_dict_to_diffusers(state)
    diffusers.StableDiffusionPipeline.save_lora_weights(output, unet_lora_layers=state)
accelerator.end_training()
