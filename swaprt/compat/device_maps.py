"""What accelerate does to a model that was loaded with `device_map=`."""

from __future__ import annotations

from torch import nn

from swaprt.errors import UsageError


def refuse_device_map(model: nn.Module) -> None:
    """Its hooks move tensors to devices of their own choice, and fetch offloaded weights behind swaprt's back."""
    for name, module in model.named_modules():
        hook = vars(module).get("_hf_hook")
        if any(hasattr(part, "execution_device") for part in getattr(hook, "hooks", [hook])):
            raise UsageError(
                f"{name or 'The model'} has accelerate's device_map hooks, which move tensors between devices by "
                "themselves. Remove device_map=... from the from_pretrained(...) call, or drop the call of "
                "dispatch_model or cpu_offload: swaprt places the layers. If the host cannot hold the model, build it "
                'under torch.device("meta") and pass Pipeline weights=.'
            )
