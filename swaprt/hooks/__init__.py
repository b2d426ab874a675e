"""Hooks on modules, parameters and optimizers. They need no distributed job. See docs/api.md."""

from swaprt.hooks.gradients import on_gradients
from swaprt.hooks.optimizer import on_optimizer_step
from swaprt.hooks.params import ParamOpHook, use_param_hooks
from swaprt.hooks.phases import on_phases

__all__ = ["ParamOpHook", "on_gradients", "on_optimizer_step", "on_phases", "use_param_hooks"]
