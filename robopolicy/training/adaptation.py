"""How the pretrained parts of a policy are trained: frozen, through LoRA, or whole. It ends as a plain model again."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from robopolicy.errors import UserError, import_extra
from robopolicy.policy.cloned import ClonedPolicy
from robopolicy.training.recipe import TrainRecipe

_LORA_ALPHA = 16
_ADAPTER = "default"


def adapt(policy: ClonedPolicy, recipe: TrainRecipe) -> None:
    """Do this before it moves to a GPU, which its weights in fp32 may not fit."""
    parts, tuning = policy.pretrained_parts(), recipe.tuning
    if recipe.weight_bits != 32 and tuning != "lora":
        raise UserError(f"--weight-bits {recipe.weight_bits} needs --tuning lora.")
    if not parts and tuning in ("frozen", "lora"):
        raise UserError(f"--tuning {tuning} needs a pretrained encoder, and '{recipe.encoder}' is not one.")
    for part in parts:
        if tuning == "lora":
            _add_lora(part, recipe.lora_rank, recipe.weight_bits)
        elif tuning == "frozen" or (tuning == "auto" and recipe.has_backbone):
            part.requires_grad_(False)


def merge_lora(policy: ClonedPolicy) -> None:
    """Quantized weights come back as the values that they were rounded to, which are those that LoRA corrected."""
    for name, layer in list(policy.named_modules()):
        if hasattr(layer, "lora_A"):
            policy.set_submodule(name, _merged(layer))


def repeated_layers(policy: ClonedPolicy) -> list[nn.Module]:
    """The pieces that are recomputed, or sharded, one at a time: a transformer's layers, or else a whole network."""

    def listed(module: nn.Module) -> Iterator[nn.Module]:
        for name, child in module.named_children():
            if isinstance(child, nn.ModuleList | nn.Sequential) and name in ("layers", "layer", "blocks"):
                yield from child
            else:
                yield from listed(child)

    parts = dict.fromkeys([*policy.pretrained_parts(), policy.head.body.blocks])
    return [layer for part in parts for layer in list(listed(part)) or [part] if not isinstance(layer, nn.ModuleList)]


def recompute_layers(policy: ClonedPolicy) -> None:
    for layer in repeated_layers(policy):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def _add_lora(part: nn.Module, rank: int, bits: int) -> None:
    peft = import_extra("peft", "vla")
    names = [name for name, layer in part.named_modules() if isinstance(layer, nn.Linear)]
    for name in names if bits != 32 else ():
        part.set_submodule(name, _quantized(part.get_submodule(name), bits))
    if len(names) < 2:  # a CNN
        names += [name for name, layer in part.named_modules() if isinstance(layer, nn.Conv2d) and layer.groups == 1]
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=_LORA_ALPHA, target_modules=names), part, _ADAPTER)


def _quantized(layer: nn.Module, bits: int) -> nn.Module:
    """bitsandbytes rounds its weights when it is first moved to a device."""
    layers = import_extra("bitsandbytes", "vla").nn
    sizes = layer.in_features, layer.out_features, layer.bias is not None
    if bits == 4:
        small: nn.Module = layers.Linear4bit(*sizes, compute_dtype=torch.float32, quant_type="nf4")
        small.support_avx512bf16_for_cpu = False  # type: ignore[assignment]  # That kernel repacks them for inference.
    else:
        small = layers.Linear8bitLt(*sizes, has_fp16_weights=False)
    small.load_state_dict(layer.state_dict())
    return small


@torch.no_grad()
def _merged(lora: nn.Module) -> nn.Module:
    layer, change = lora.get_base_layer(), lora.get_delta_weight(_ADAPTER)  # type: ignore[operator]
    weight = import_extra("peft.utils.integrations", "vla").dequantize_module_weight(layer).to(change) + change
    if isinstance(layer, nn.Linear):
        bias, layer = layer.bias, nn.Linear(layer.in_features, layer.out_features, device="meta")
        layer.bias = bias if bias is None else nn.Parameter(bias.to(change))
    layer.weight = nn.Parameter(weight)
    return layer  # type: ignore[no-any-return]
