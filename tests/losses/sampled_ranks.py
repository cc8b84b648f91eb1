"""Run under torchrun: a sampled, sharded step equals the plain loss over the rows that the ranks sampled."""

import torch
import torch.distributed as dist
from helpers import naive_loss

from vmffl.losses import ShardedVMFMixtureLoss

dist.init_process_group("gloo")
rank = dist.get_rank()
ranks = dist.get_world_size()
torch.manual_seed(0)
loss = ShardedVMFMixtureLoss(6, 101, 9.0, sample_rate=0.2)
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
wanted = naive_loss(features.requires_grad_(), weight.requires_grad_(), 9, torch.searchsorted(rows, labels))
wanted.backward()
torch.testing.assert_close((value, found, own.grad / ranks), (wanted, weight.grad, features.grad[mine]))
dist.destroy_process_group()
