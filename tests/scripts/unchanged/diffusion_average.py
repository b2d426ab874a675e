"""A U-Net from scratch with diffusers' moving average, which also stands in for the weights while it samples.

diffusion_average.py OUTPUT [CHECKPOINT]
"""

import sys

import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

output, *resumed = sys.argv[1:]
torch.manual_seed(0)
accelerator, noising = Accelerator(gradient_accumulation_steps=2), DDPMScheduler(50)
blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
model = UNet2DModel(8, block_out_channels=(8, 16), norm_num_groups=4, layers_per_block=1, **blocks)
average = EMAModel(model.parameters(), 0.5, model_cls=UNet2DModel, model_config=model.config)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-3))
accelerator.register_for_checkpointing(average)
if resumed:
    accelerator.load_state(resumed[0])
average.to(accelerator.device)

for update in range(2 * len(resumed), 4):
    for _ in range(2):
        image, noise = torch.randn(2, 1, 3, 8, 8).to(accelerator.device)
        time = torch.randint(50, (1,)).to(accelerator.device)
        with accelerator.accumulate(model):
            loss = (model(noising.add_noise(image, noise, time), time).sample - noise).square().mean()
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), optimizer.zero_grad()
    average.step(model.parameters())
    average.store(model.parameters()), average.copy_to(model.parameters())
    with torch.no_grad():
        print(f"update {update}: loss {loss:.4f}, and the average's output {model(image, time).sample.norm():.4f}")
    average.restore(model.parameters())
    accelerator.save_state(f"{output}/checkpoint-{update + 1}")
average.copy_to(model.parameters())
model.save_pretrained(output)
