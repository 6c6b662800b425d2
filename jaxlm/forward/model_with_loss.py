"""A config's model and objective, as functions of the parameters. A pipeline runs the three pieces apart."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.config.components import component_errors, is_per_token
from jaxlm.config.layer_kinds import cycles
from jaxlm.config.layouts import Unit, slots, stages
from jaxlm.config.schema import Config
from jaxlm.forward.build import check_blocks_are_alike, declare_model, make_objective
from jaxlm.forward.losses import Batch, Means, means_of
from jaxlm.forward.mtp_loss import mtp_loss
from jaxlm.model.layers import Context, HiddenStates
from jaxlm.model.params import Params, SplitWeight, bind, param_specs
from jaxlm.model.transformer import Options, Transformer
from jaxlm.ops.attention.kernels import HOPPER, make_kernel
from jaxlm.ops.cross_entropy import loss_chunk
from jaxlm.ops.grouped.kernels import make_grouped_matmul
from jaxlm.ops.routing import Routing
from jaxlm.parallel.collectives import all_gather, local_shard, shard_count
from jaxlm.parallel.zero import gather_sharded

OUTER = ("embedding", "head")  # the stages that are in no block


def options_for(config: Config, platform: str, capability: float) -> Options:
    return Options(
        kernel=make_kernel(config, platform, capability),
        dtype=config.precision.compute,
        units=tuple(unit for stage in stages(config) for unit in stage),
        sequence_parallel=config.mesh.sequence_parallel and config.mesh.tensor > 1,
        fsdp=config.mesh.zero == 3,
        offloads=config.train.offload_activations,
        fp8=config.precision.fp8_scaling if config.precision.fp8 else None,
        loss_chunk=loss_chunk(config, platform),
        grouped_matmul=make_grouped_matmul(config, platform, capability),
        target=(platform, capability),
    )


class ModelWithLoss:
    def __init__(self, config: Config, platform: str, capability: float = HOPPER) -> None:
        self.config = config
        self.objective = make_objective(config)
        self.model = declare_model(config, options_for(config, platform, capability))
        self.specs = param_specs(self.model)
        if config.components.change_the_model or config.lora.rank:
            self.check_shared_programs()

    def check_shared_programs(self) -> None:
        for cycle in cycles(self.config.model) if self.config.model.scan_layers else ():
            for alike in cycle:
                check_blocks_are_alike(self.model, list(alike), "model.scan_layers")
        for _, units in slots(self.config):
            for layers in zip(*(unit.layers for unit in units if unit), strict=True):
                check_blocks_are_alike(self.model, list(layers), "mesh.pipeline")

    def bind(self, params: Params) -> Transformer:
        """Under ZeRO-3 each block gathers its own weights. The compiler drops the other gathers that are unused."""
        outer = {name: gather_sharded(x) for name, x in params.items() if self.specs[name].stage in OUTER}
        return bind(self.model, params | outer)

    def context(self, batch: Batch) -> Context:
        return self.objective.context(self.model, batch)

    def embed(self, params: Params, batch: Batch) -> HiddenStates:
        with self.errors_of("transform_model"):
            return self.objective.embed(self.bind(params), batch, self.context(batch))

    def run_unit(
        self, params: Params, x: HiddenStates, batch: Batch, unit: Unit, first: Array
    ) -> tuple[HiddenStates, Routing | None]:
        model = self.bind(params)
        with self.errors_of("transform_model"):
            return model.run_unit(x, [model.layers[i] for i in unit.layers], first, unit.remat, self.context(batch))

    def run_blocks(self, params: Params, batch: Batch) -> tuple[HiddenStates, Routing | None]:
        x = self.embed(params, batch)
        with self.errors_of("transform_model"):
            return bind(self.model, params).run_blocks(x, self.context(batch))

    def head_loss(self, params: Params, x: HiddenStates, batch: Batch) -> Means:
        model = self.bind(params)
        means = self.objective_loss(model, x, batch)
        if not self.config.model.mtp.depth:
            return means._replace(routing=model.no_routing())
        with self.errors_of("objective"):
            if "mtp_loss" in means.by_name:
                raise TypeError("it reports 'mtp_loss', which is taken by model.mtp. Call it something else")
            term, routing = mtp_loss(model, x, batch, self.objective.positions(batch), self.context(batch))
        return means._replace(terms=means.terms | {"mtp_loss": term}, routing=routing)

    def objective_loss(self, model: Transformer, x: HiddenStates, batch: Batch) -> Means:
        with self.errors_of("transform_model"):
            hidden = model.finish(x)
        batch = self.objective.extend_batch(model, batch)
        if self.config.components.objective:
            model = self.hide_split_weights(model)
        with self.errors_of("objective"):
            if is_per_token(self.objective.loss):
                return self.per_token_loss(model, hidden, batch)
            # Every device that had a part of the sequence computes the same, so each counts for a share.
            means = means_of(self.objective.loss(model, all_gather(hidden, "sequence"), batch), batch)
            return jax.tree.map(lambda x: x / shard_count("sequence"), means)

    def per_token_loss(self, model: Transformer, hidden: HiddenStates, batch: Batch) -> Means:
        length = batch["inputs"].shape[1]
        if batch["weights"].shape[1:] != (length,):
            raise TypeError("a loss that is per_token needs a weight for each token")
        batch = {name: local_shard(x, "sequence") if x.shape[1:2] == (length,) else x for name, x in batch.items()}
        means = means_of(self.objective.loss(model, hidden, batch), batch)
        for name, mean in means.by_name.items():
            if mean.over_rows is not None:
                raise TypeError(f"{name} has a value for each row, so this loss is not per_token")
        return means

    def hide_split_weights(self, model: Transformer) -> Transformer:
        """On every mesh, so that a loss which works on one device means the same on all."""

        def hidden(spec: Any, value: Any) -> Any:
            return SplitWeight(value) if spec.layer is not None or "vocab" in spec.axes else value

        return jax.tree.map(hidden, self.model, model)

    def loss(self, params: Params, batch: Batch) -> Means:
        x, routing = self.run_blocks(params, batch)
        means = self.head_loss(params, x, batch)
        return means._replace(routing=jax.tree.map(jnp.add, routing, means.routing))

    def logits(self, params: Params, batch: Batch) -> Array:
        """Of the whole sequence. Training never makes them."""
        model = self.bind(params)
        x, _ = self.run_blocks(params, batch)
        return model.logits(all_gather(model.finish(x), "sequence"))

    def errors_of(self, component: str) -> contextlib.AbstractContextManager[None]:
        is_users = getattr(self.config.components, component) is not None
        return component_errors(component) if is_users else contextlib.nullcontext()
