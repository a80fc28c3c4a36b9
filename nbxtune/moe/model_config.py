"""Reads a model's `config.json`, and works out the share of its MoE layer that each rank gets."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbxtune.model.errors import UsageError, did_you_mean
from nbxtune.moe.shape import ENGINES, LayerShape, Quant

WEIGHTS: dict[str, Quant] = {
    "bf16": "none",
    "fp16": "none",
    "fp8_block": "fp8_block",
    "fp8_tensor": "fp8_tensor",
    "fp8_channel": "fp8_channel",
    "int8_channel": "int8_channel",
}
"""The choices of `--weights`."""

_MOST_BYTES = 2**24
_MOST = 2**17
_USUAL_BLOCK, _LEAST_BLOCK = 128, 32
# Each size, and the fields that give it in one family of models or another.
_FIELDS = {
    "experts": ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts"),
    "width": ("moe_intermediate_size", "intermediate_size"),
    "hidden": ("hidden_size",),
    "top_k": ("num_experts_per_tok", "moe_k", "top_k_experts"),
}
# The engines launch the kernel with other arguments for these.
_NOT_COVERED = {
    "gpt_oss": "its experts have biases",
    "llama4_text": "it applies the router's weights before the first product",
    "nemotron_h": "its experts have no gate",
}


@dataclass(frozen=True)
class Model:
    kind: str
    """Its `model_type`."""
    experts: int
    width: int
    hidden: int
    top_k: int
    shared_experts: int
    dtype: str
    quant: Quant
    block: int


def read_json(file: Path, option: str) -> Any:
    try:
        with file.open("rb") as stream:
            content = stream.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise ValueError(f"it is over {_MOST_BYTES // 2**20} MiB")
        return json.loads(content)
    except (OSError, ValueError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise UsageError(f"Cannot read {file} as JSON: {cause}. Name another with {option}.") from None


def read_model(path: Path, weights: str | None) -> Model:
    """`path` is the file or its folder. `weights` overrides what the file says of them."""
    file = path / "config.json" if path.is_dir() else path
    document = read_json(file, "--model")
    fields = document if isinstance(document, dict) else {}
    # A model that also takes images keeps its language model's fields apart.
    fields = fields | _mapping(fields.get("text_config"))
    kind = str(fields.get("model_type") or "moe")
    if kind in _NOT_COVERED:
        raise UsageError(f"The recipe does not cover {kind}, since {_NOT_COVERED[kind]}.")
    sizes = {size: _size(fields, names) for size, names in _FIELDS.items()}
    if missing := [_FIELDS[size][0] for size, value in sizes.items() if not value]:
        raise UsageError(
            f"{file} does not describe an MoE layer that nbxtune knows. In a copy of it, give "
            f"{', '.join(missing)}: whole numbers from 1 to {_MOST:,}."
        )
    if sizes["top_k"] > sizes["experts"]:
        raise UsageError(f"{file} sends a token to more experts than there are. Mend num_experts_per_tok.")
    if weights is not None and weights not in WEIGHTS:
        raise UsageError(f"--weights {weights!r} is not known. {did_you_mean(weights, WEIGHTS)}")
    quant, block = _quantisation(_mapping(fields.get("quantization_config")), file, weights)
    # The engines run an fp32 checkpoint in bf16.
    is_fp16 = fields.get("dtype", fields.get("torch_dtype")) == "float16"
    dtype = weights if weights in ("bf16", "fp16") else "fp16" if is_fp16 else "bf16"
    shared = _size(fields, ("n_shared_experts",))
    return Model(kind, **sizes, shared_experts=shared, dtype=dtype, quant=quant, block=block)


def _size(fields: dict[str, Any], names: tuple[str, ...]) -> int:
    """Returns the first of these fields that holds a size, or 0."""
    return next((value for name in names if type(value := fields.get(name)) is int and 0 < value <= _MOST), 0)


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _quantisation(fields: dict[str, Any], file: Path, weights: str | None) -> tuple[Quant, int]:
    """Returns how the weights are quantised, and the side of a block."""

    def refusal(what: str) -> UsageError:
        return UsageError(
            f"{file} has {what}, which the recipe does not cover. If the engine will run the experts in "
            f"another format, name it with --weights: {', '.join(WEIGHTS)}."
        )

    method, block = fields.get("quant_method"), fields.get("weight_block_size")
    name = "fp8_block" if block else "fp8_tensor"
    if method == "compressed-tensors":
        groups = [_mapping(group) for group in _mapping(fields.get("config_groups")).values()]
        names = {_scheme(group) for group in groups}
        name = " and ".join(sorted(names)) or method
        block = groups and _mapping(groups[0].get("weights")).get("block_structure")
    elif method != "fp8":
        name = str(method) if fields else "bf16"
    if (name := weights or name) not in WEIGHTS:
        raise refusal(f"{name} weights")
    if name != "fp8_block":
        return WEIGHTS[name], 0
    match block or [_USUAL_BLOCK] * 2:
        case [int(rows), int(columns)] if rows == columns >= _LEAST_BLOCK and rows.bit_count() == 1:
            return "fp8_block", rows
    raise refusal(f"blocks of {block}")


def _scheme(group: dict[str, Any]) -> str:
    """Names one of compressed-tensors' groups, as in `fp8_channel`."""
    weights, activations = _mapping(group.get("weights")), _mapping(group.get("input_activations"))
    name = f"{'fp' if weights.get('type') == 'float' else 'int'}{weights.get('num_bits')}"
    return f"{name}_{weights.get('strategy')}" if activations.get("num_bits") == 8 else f"weight-only {name}"


def share_of(model: Model, engine: str, ranks: int, *, ep: bool, shared: bool | None) -> LayerShape:
    """`shared` says whether the shared expert runs among the others. None leaves that to the engine."""
    split, what = (model.experts, "experts") if ep else (model.width, "columns of an expert")
    if split % ranks:
        raise UsageError(f"{ranks} ranks cannot share the {split} {what} evenly. Give another --tp.")
    experts, width = (model.experts // ranks, model.width) if ep else (model.experts, model.width // ranks)
    spread = ranks if ep else 1
    if shared and spread > 1:
        raise UsageError("A shared expert is not fused under expert parallelism. Leave out --shared-expert.")
    extra = int(_fuses_shared_expert(model, engine) and spread == 1 if shared is None else shared)
    block = math.gcd(model.block, width, model.hidden) if model.block else 0
    # vLLM splits a block that does not divide the layer.
    if block != model.block and (engine != "vllm" or block < _LEAST_BLOCK):
        raise UsageError(
            f"FP8 blocks of {model.block} do not divide a rank's {width} x {model.hidden} weights, which the "
            f"recipe needs for {ENGINES[engine]}. Give a smaller --tp, or add --ep."
        )
    return LayerShape(
        engine, model.quant, experts + extra, width, model.hidden, model.top_k + extra, block, spread, extra
    )


def _fuses_shared_expert(model: Model, engine: str) -> bool:
    is_deepseek = model.kind in ("deepseek_v3", "deepseek_v32") and model.experts == 256
    return engine == "sglang" and model.shared_experts == 1 and (is_deepseek or model.kind == "glm4_moe")
