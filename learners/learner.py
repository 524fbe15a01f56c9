"""Gradient computation and optimizer steps for one policy or critic on one FSDP rank. It does not depend on Ray."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from learners.loss import (
    LossConfig,
    LossInputs,
    LossOutput,
    compute_policy_loss,
    compute_value_loss,
    load_loss_function,
)
from learners.messages import LearnerSpec, StepStats
from learners.model.adapter import LoraPolicy, ValueModel
from learners.model.sharded_model import ShardedModel
from learners.packing import Pack, build_sequence_pack
from learners.rank_context import RankContext
from marl.models.loader import get_persistent_tensors
from marl.models.structure import get_text_parameters
from marl.records import FloatArray, IntArray


class Learner:
    """Trains one policy or critic. The methods run collectives, so all ranks must make the same sequence of calls."""

    network: ShardedModel | LoraPolicy | ValueModel
    """The module that is trained."""
    sharded_model: ShardedModel
    """The transformer: `network` itself, or its frozen backbone."""
    weights: dict[str, Any]
    """The trained parameters, as DTensors."""

    def __init__(self, spec: LearnerSpec, rank_context: RankContext | None = None) -> None:
        self.spec = spec
        self.rank_context = rank_context or RankContext([spec])
        self.base_model = self.rank_context.base_models[spec.model] if spec.needs_base_model else None
        self._loss_function = load_loss_function(spec.train.loss)
        self._loss_config = LossConfig.from_train_config(spec.train)
        device_context = self.rank_context.device_context
        if spec.trains_full_model:
            self.sharded_model = ShardedModel(spec.model, device_context, True, spec.train.entropy > 0)
            self.network = self.sharded_model
            self.weights = get_text_parameters(self.sharded_model.model)
        else:
            assert self.base_model
            self.sharded_model = self.base_model.sharded_model
            if spec.critic:
                self.network = ValueModel(self.base_model, spec.adapter, device_context, spec.seed)
            else:
                assert spec.adapter
                self.network = LoraPolicy(self.base_model, spec.adapter, device_context, spec.seed)
            self.weights = self.network.get_weights()
        self.optimizer = torch.optim.AdamW(
            self.weights.values(),
            betas=(spec.train.adam_beta1, spec.train.adam_beta2),
            eps=spec.train.adam_epsilon,
            weight_decay=spec.train.weight_decay,
            fused=True,
        )
        # AdamW creates its state lazily, but a checkpoint must have the same entries at every step.
        for weight in self.weights.values():
            self.optimizer.state[weight] = {
                "step": torch.zeros((), device=device_context.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    def compile_layers(self) -> None:
        """Compile the forward and backward pass for full packs, if the device uses compilation. No state changes."""
        if not self.sharded_model.is_compiled:
            return
        pack = _build_warm_up_pack()
        dimensions = self.sharded_model.dimensions
        if dimensions.experts_per_token and self.spec.has_engines and not self.spec.critic:
            shape = len(pack.tokens), dimensions.layer_count, dimensions.experts_per_token
            pack = dataclasses.replace(pack, routed_experts=np.full(shape, -1, np.int16))
        self.accumulate_gradients(pack)
        self.optimizer.zero_grad()

    def train_step(
        self, minibatches: Sequence[Sequence[Pack]], lr: float, before_update: Callable[[], Any] = lambda: None
    ) -> StepStats:
        """Run one optimizer step for each minibatch in each epoch, and call `before_update` before each."""
        train = self.spec.train
        stats = StepStats()
        self.optimizer.param_groups[0]["lr"] = lr
        # The first minibatch runs on the old weights anyway, so only the others need an extra forward pass.
        later_packs = [] if self.spec.critic else [pack for packs in minibatches[1:] for pack in packs]
        with torch.no_grad():
            old_logprobs = {pack: self.network.predict(pack)[0] for pack in later_packs}
        for packs in list(minibatches) * train.epochs:
            metric_sums = _sum_pack_metrics([self.accumulate_gradients(pack, old_logprobs) for pack in packs])
            for name, role_sums in metric_sums.items():
                stats.metric_sums.setdefault(name, np.zeros(len(self.spec.roles)))
                stats.metric_sums[name] += role_sums.cpu().numpy()
            grad_norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), train.max_grad_norm, foreach=True)
            stats.grad_norms.append(float(grad_norm.full_tensor()))  # type: ignore[attr-defined]
            wait_start = time.perf_counter()
            before_update()
            stats.blocked_seconds += time.perf_counter() - wait_start
            if self._exceeds_kl_gate(metric_sums):
                stats.gated_step_count += 1
            elif math.isfinite(stats.grad_norms[-1]):
                self.optimizer.step()
            self.optimizer.zero_grad()
        return stats

    def accumulate_gradients(self, pack: Pack, old_logprobs: dict[Pack, Tensor] | None = None) -> dict[str, Tensor]:
        """Add the gradient of `pack`, and return each metric's sum over the trained targets, with shape [roles].

        `old_logprobs` caches each pack's log-probabilities from the start of the training step. If `pack` is missing
        from it, the current log-probabilities are used and added. Of the ranks that share a pack, only the first
        reports its metrics.
        """
        if self.spec.critic:
            output = self._compute_critic_loss(pack)
        else:
            output = self._compute_policy_loss(pack, {} if old_logprobs is None else old_logprobs)
        loss_weights = self._to_device(pack.loss_weights)
        weighted_losses = loss_weights * output.losses
        # FSDP averages gradients over ranks, but the loss weights already include the whole minibatch's denominators.
        # The ranks of a sequence group all compute the same losses, so the group counts once.
        sequence_group = self.rank_context.device_context.sequence_group
        (dist.get_world_size() // sequence_group.size * weighted_losses.sum()).backward()
        with torch.no_grad():
            metrics = {"targets": torch.ones_like(weighted_losses), "loss": weighted_losses} | output.metrics
            masked_values = torch.stack(list(metrics.values()), dim=1) * (loss_weights != 0)[:, None]
            role_sums = masked_values.new_zeros(len(self.spec.roles), len(metrics))
            if sequence_group.rank == 0:
                role_sums.index_add_(0, self._to_device(pack.role_indices), masked_values)
            return dict(zip(metrics, role_sums.unbind(1), strict=True))

    @torch.no_grad()
    def compute_values(self, pack: Pack) -> FloatArray:
        """Return the critic's value of the context before each target."""
        assert self.spec.critic
        return self.network.predict(pack)[0].cpu().numpy()

    @torch.no_grad()
    def compute_reference_log_ratios(self, pack: Pack) -> FloatArray:
        """Return each target's log-probability under the policy minus that under the reference model."""
        policy_logprobs = self.network.predict(pack)[0]
        return (policy_logprobs - self._compute_reference_logprobs(pack)).cpu().numpy()

    @torch.no_grad()
    def compute_logprobs(self, tokens: IntArray) -> FloatArray:
        """Return the policy's log-probability of each of `tokens` after the first, at temperature 1."""
        return self.network.predict(build_sequence_pack(tokens))[0].cpu().numpy()

    def get_trained_tensors(self) -> list[Tensor]:
        """Return the trained weights and their optimizer state."""
        return [
            tensor for weight in self.weights.values() for tensor in (weight, *self.optimizer.state[weight].values())
        ]

    def state_dict(self) -> dict[str, Any]:
        """Return views of the weights and the optimizer state, which a checkpoint saves or loads in place."""
        weights = get_persistent_tensors(self.sharded_model.model) if self.spec.trains_full_model else self.weights
        return {
            "weights": {name: weight.detach() for name, weight in weights.items()},
            "adam": {name: dict(self.optimizer.state[weight]) for name, weight in self.weights.items()},
        }

    def _compute_policy_loss(self, pack: Pack, old_logprobs: dict[Pack, Tensor]) -> LossOutput:
        # The reference runs first: it switches the base model's adapter, which the backward pass may need again.
        reference_logprobs = self._compute_reference_logprobs(pack) if self.spec.train.kl else None
        policy_logprobs, entropies = self.network.predict(pack)
        inputs = LossInputs(
            policy_logprobs=policy_logprobs,
            old_logprobs=old_logprobs.setdefault(pack, policy_logprobs.detach()),
            rollout_logprobs=self._to_device(pack.rollout_logprobs),
            reference_logprobs=reference_logprobs,
            entropies=entropies,
            advantages=self._to_device(pack.advantages),
            sample_indices=self._to_device(pack.sample_indices),
            sequence_ratio_scales=self._to_device(pack.sequence_ratio_scales),
        )
        return compute_policy_loss(self._loss_function, inputs, self._loss_config)

    def _compute_critic_loss(self, pack: Pack) -> LossOutput:
        assert self.spec.critic
        assert pack.old_values is not None and pack.returns is not None
        old_values = self._to_device(pack.old_values)
        returns = self._to_device(pack.returns)
        values = self.network.predict(pack)[0]
        return LossOutput(compute_value_loss(values, old_values, returns, self.spec.critic))

    @torch.no_grad()
    def _compute_reference_logprobs(self, pack: Pack) -> Tensor:
        """Return each target's log-probability under the policy as it was before the first training step."""
        pack = dataclasses.replace(pack, routed_experts=None)  # The reference model chooses its own experts.
        if isinstance(self.network, LoraPolicy):
            return self.network.predict_reference(pack)[0]
        assert self.base_model
        return self.base_model.predict(pack)[0]

    def _exceeds_kl_gate(self, metric_sums: Mapping[str, Tensor]) -> bool:
        """Return whether the policy's mean KL from the old policy, over all ranks, exceeds `train.kl_gate`."""
        kl_gate = self.spec.train.kl_gate
        if kl_gate is None or self.spec.critic:
            return False
        totals = torch.stack([metric_sums["moved"].sum(), metric_sums["targets"].sum()])
        dist.all_reduce(totals)
        approx_kl_sum, target_count = totals
        return bool(approx_kl_sum > kl_gate * target_count)

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.rank_context.device_context.device)


def _build_warm_up_pack() -> Pack:
    """Return a small pack that takes the same code path as a training pack: it has a branch and loss weights."""
    pack = build_sequence_pack(np.zeros(8, np.int32))
    return dataclasses.replace(
        pack,
        positions=np.array([0, 1, 2, 3, 4, 3, 4], np.int32),
        subtree_end=np.array([7, 7, 7, 5, 5, 7, 7], np.int32),
        loss_weights=np.ones_like(pack.loss_weights),
    )


def _sum_pack_metrics(pack_metrics: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Add up the results of `accumulate_gradients`, metric by metric. A user's loss may omit a metric in some packs."""
    names = dict.fromkeys(name for metrics in pack_metrics for name in metrics)
    return {name: torch.stack([metrics[name] for metrics in pack_metrics if name in metrics]).sum(0) for name in names}
