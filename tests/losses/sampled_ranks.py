"""Run under torchrun: a sharded step equals the plain loss, over all classes or over the sampled ones."""

from unittest import mock

import torch
import torch.distributed as dist
from helpers import naive_loss

from vmffl.losses import Margin, ShardedVMFMixtureLoss, VMFMixtureLoss


class GrowingWithNorm(Margin):
    def forward(self, cosine, feature_norm, counted):
        return cosine - self.m * feature_norm

    def norm_regularizer(self, feature_norm):
        return 1 / feature_norm


dist.init_process_group("gloo")
rank = dist.get_rank()
ranks = dist.get_world_size()
torch.manual_seed(0)
counts = torch.randint(1, 500, (101,))
loss = ShardedVMFMixtureLoss(6, 101, 9.0, sample_rate=0.2, class_prior=counts)
features = torch.randn(3 * ranks, 6)
labels = torch.tensor([100, 0, 50, 50, 51, 7])
mine = slice(3 * rank, 3 * rank + 3)
own = features[mine].clone().requires_grad_()
torch.manual_seed(rank)
value = loss(own, labels[mine])
value.backward()

grad = loss.weight.grad.coalesce()
shards = [None] * ranks
sampled = grad.indices()[0]
dist.all_gather_object(shards, (sampled + loss.classes.start, loss.weight.detach()[sampled], grad.values()))
rows, weight, found = (torch.cat(parts) for parts in zip(*shards, strict=True))
assert len(rows) == 21
assert set(labels.tolist()) <= set(rows.tolist())
positions = torch.searchsorted(rows, labels)
wanted = naive_loss(
    features.requires_grad_(), weight.requires_grad_(), 9, positions, log_prior=counts[rows].log()
)
wanted.backward()
torch.testing.assert_close(value, wanted)
torch.testing.assert_close(found, weight.grad)
torch.testing.assert_close(own.grad / ranks, features.grad[mine])

# With unequal shares of the held-out features, every rank gets the κ and the predictions of one process.
dist.all_gather_object(shards, loss.weight.detach())
whole = VMFMixtureLoss(6, 101, class_prior=counts)
whole.weight.data = torch.cat(shards)
torch.manual_seed(0)
held_out_labels = torch.randint(101, (90,))
held_out = whole.weight.detach()[held_out_labels] + 0.3 * torch.randn(90, 6)
part = slice(0, 20) if rank == 0 else slice(20, 90)
kappa = loss.fit_kappa(held_out[part], held_out_labels[part])
assert abs(kappa / whole.fit_kappa(held_out, held_out_labels) - 1) < 0.01
whole.raw_kappa.fill_(kappa)
assert loss.predict(held_out[part], with_prior=True).equal(whole.predict(held_out[part], with_prior=True))

# Each face's loss has a factor of its own, which only that face's rank knows.
factors = torch.linspace(0.5, 3, len(labels))
for is_fused in True, False:
    torch.manual_seed(0)
    loss = ShardedVMFMixtureLoss(
        6, 101, 9.0, learn_kappa=True, margin=GrowingWithNorm(0.1), reduction="none", fused=is_fused
    )
    found = torch.autograd.grad(loss(own, labels[mine]) @ factors[mine], [own, loss.weight, loss.raw_kappa])
    dist.all_gather_object(shards, loss.weight.detach())
    weight = torch.cat(shards).requires_grad_()
    kappa = torch.tensor(9.0, requires_grad=True)
    margins = 0.1 * features.norm(dim=1, keepdim=True)
    losses = naive_loss(features, weight, kappa, labels, margins.neg().add, reduction="none")
    losses = losses + 1 / features.norm(dim=1)
    wanted = torch.autograd.grad(losses @ factors, [features, weight, kappa])
    torch.testing.assert_close(found[0] / ranks, wanted[0][mine])
    torch.testing.assert_close(found[1], wanted[1][loss.classes])
    torch.testing.assert_close(found[2], wanted[2])

# Shards and replicas share the estimate of label noise that one process would have.
whole = VMFMixtureLoss(6, 101, 9.0, label_noise=True)
replica = VMFMixtureLoss(6, 101, 9.0, label_noise=True)
sharded = ShardedVMFMixtureLoss(6, 101, 9.0, label_noise=True)
whole.weight.data = replica.weight.data = torch.cat(shards)
sharded.weight.data = shards[rank]
held_out_labels = torch.randint(101, (90,))
held_out = whole.weight.detach()[held_out_labels] + 0.1 * torch.randn(90, 6)
held_out_labels[::4] = torch.randint(101, (23,))
compiled = torch.compile(replica, fullgraph=True, backend="aot_eager")
for _ in range(5):
    with mock.patch.object(dist, "is_initialized", lambda: False):
        wanted = whole(held_out, held_out_labels)
    torch.testing.assert_close(sharded(held_out[part], held_out_labels[part]), wanted)
    compiled(held_out[part], held_out_labels[part])
wanted = whole.wrong_label_probability(held_out, held_out_labels)[part]
for loss in replica, sharded:
    torch.testing.assert_close(loss.noise_model.state_dict(), whole.noise_model.state_dict())
    torch.testing.assert_close(loss.wrong_label_probability(held_out[part], held_out_labels[part]), wanted)
dist.destroy_process_group()
