"""The plain parts of a block. Each sees one device's shard, so sizes come from the arrays and not from the config."""

from typing import Any, NamedTuple

from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float

from jaxlm.config.schema import Fp8Scaling, ModelConfig
from jaxlm.model.params import Role, Scheme, declare
from jaxlm.ops.activation import activate
from jaxlm.ops.attention.kernels import Kernel, Segments
from jaxlm.ops.dropout import DropoutSeed
from jaxlm.ops.fp8 import fp8_matmul
from jaxlm.ops.grouped.kernels import GroupedMatmul
from jaxlm.ops.grouped.reference import reference_grouped_matmul
from jaxlm.ops.norm import layer_norm, rms_norm, split_norm
from jaxlm.ops.rotary import Rotation
from jaxlm.ops.routing import Routing
from jaxlm.parallel.collectives import gather_tokens, shard_count, sum_partials

HiddenStates = Float[Array, "batch seq width"]
BRANCH_OUTPUT = Scheme("output_init")


class Context(NamedTuple):
    """What every layer needs to know of the sequence, and of how it is computed."""

    kernel: Kernel
    dtype: Any  # of the matmuls
    rotation: Rotation | None = None
    segments: Segments = None
    dropout_seed: DropoutSeed = None
    start: Array | int = 0  # where this device's part of the hidden states begins in the sequence
    sequence_parallel: bool = False
    row_weights: Float[Array, " batch"] | None = None  # of each sequence, in the experts' balance loss
    routings: list[Routing] | None = None  # a sparse layer adds its own
    window_rotation: Rotation | None = None  # a block puts it in the place of `rotation`, if that is its kind
    grouped_matmul: GroupedMatmul = reference_grouped_matmul


class Linear(nnx.Module):
    """`Linear(bias, width=512, mlp=2048)` maps the first axis to the second."""

    def __init__(self, bias: bool, init: Scheme | None = None, role: Role = "matrix", /, **sizes: int) -> None:
        self.in_axis, out_axis = sizes
        self.weight = declare(role, init, **sizes)
        self.bias = nnx.data(declare("bias", **{out_axis: sizes[out_axis]}) if bias else None)
        self.fp8: Fp8Scaling | None = None
        self.sequence_parallel = False
        self.lora: Any = nnx.data(None)

    def use_fp8(self, config: Fp8Scaling) -> None:
        self.fp8 = config
        self.scales = declare("fp8_scales", operands=3)

    def matmul(self, x: Array) -> Array:
        weight = self.weight.get_value()
        tokens = x.reshape(-1, x.shape[-1])  # or on a CPU the weight's gradient would begin with a transposed copy
        y = tokens @ weight if self.fp8 is None else fp8_matmul(tokens, weight, self.scales.get_value(), self.fp8)
        if self.lora is not None:
            a, b = self.lora.factors()
            y += tokens @ a @ b
        return y.reshape(*x.shape[:-1], -1)

    def __call__(self, x: Array) -> Array:
        y = sum_partials(self.matmul(x), self.in_axis, self.sequence_parallel)
        y = checkpoint_name(y, "matmul")
        return y if self.bias is None else (y + self.bias.get_value()).astype(y.dtype)

    def partial_sum(self, x: Array) -> Array:
        """For a caller that sums over the split input itself. Each device adds a share of the bias."""
        y = checkpoint_name(self.matmul(x), "matmul")
        return y if self.bias is None else (y + self.bias.get_value() / shard_count(self.in_axis)).astype(y.dtype)


class Matrix(nnx.Module):
    def __init__(self, bias: bool, init: Scheme | None = None, role: Role = "matrix", /, **sizes: int) -> None:
        self.weight = declare(role, init, **sizes)
        bias_sizes = {axis: size for axis, size in sizes.items() if axis in ("experts", list(sizes)[-1])}
        self.bias = nnx.data(declare("bias", **bias_sizes) if bias else None)
        self.lora: Any = nnx.data(None)


class Table(nnx.Module):
    """A row for each token, position or type."""

    def __init__(self, config: ModelConfig, role: Role = "embedding", /, **rows: int) -> None:
        self.weight = declare(role, **rows, width=config.width)


class Norm(nnx.Module):
    def __init__(self, kind: str, eps: float, **size: int) -> None:
        (self.axis,) = size
        self.eps = eps
        self.centred = kind != "rms"
        self.gain = nnx.data(None if kind == "nonparametric" else declare("gain", **size))
        self.bias = nnx.data(declare("bias", **size) if kind == "layer" else None)

    def __call__(self, x: Array) -> Array:
        gain = 1.0 if self.gain is None else self.gain.get_value()
        bias = 0.0 if self.bias is None else self.bias.get_value()
        if self.axis == "heads":
            return split_norm(x, gain, bias, self.eps, self.centred, self.axis)
        return layer_norm(x, gain, bias, self.eps) if self.centred else rms_norm(x, gain, self.eps)


def gate_and_up(config: ModelConfig, mlp_width: int) -> Scheme:
    """Megatron and NeoX draw the two as one matrix."""
    return Scheme(fan_out=mlp_width * (2 if config.gated_mlp else 1))


class MLP(nnx.Module):
    def __init__(self, config: ModelConfig, mlp_width: int | None = None) -> None:
        mlp_width = mlp_width or config.mlp_width
        self.activation = config.activation
        inward = gate_and_up(config, mlp_width)
        sizes = dict(width=config.width, mlp=mlp_width)
        self.gate = nnx.data(Linear(config.mlp_bias, inward, **sizes) if config.gated_mlp else None)
        self.up = Linear(config.mlp_bias, inward, **sizes)
        self.down = Linear(config.mlp_bias, BRANCH_OUTPUT, mlp=mlp_width, width=config.width)

    def __call__(self, x: HiddenStates, context: Context) -> HiddenStates:
        return self.down(self.hidden(gather_tokens(x.astype(context.dtype), context.sequence_parallel)))

    def partial_sum(self, x: HiddenStates) -> HiddenStates:
        """Inside a tensor-parallel region: this device's part of the result."""
        return self.down.partial_sum(self.hidden(x))

    def hidden(self, x: HiddenStates) -> Float[Array, "batch seq mlp"]:
        branches = (self.up(x),) if self.gate is None else (self.gate(x), self.up(x))
        return activate(self.activation, *branches)
