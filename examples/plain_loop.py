"""Use VMFMixtureLoss instead of a linear classifier and CrossEntropyLoss, on 8×8 digits with mixup."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from vmffl import VMFMixtureLoss, parameter_groups

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
inputs, labels = torch.tensor(pixels / 16).float(), torch.tensor(digits)
is_test = torch.arange(len(labels)) % 5 == 0

network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 16))
loss = VMFMixtureLoss(16, num_classes=10, kappa=10, learn_kappa=True, label_smoothing=0.05)
optimizer = torch.optim.AdamW(parameter_groups(network, loss, lr=0.01))
for _ in range(300):
    first, second = torch.multinomial((~is_test).float(), 128).chunk(2)
    share = 0.2 * torch.rand(64, 1)
    targets = F.one_hot(labels[first], 10).float().lerp(F.one_hot(labels[second], 10).float(), share)
    optimizer.zero_grad()
    loss(network(inputs[first].lerp(inputs[second], share)), targets).backward()
    optimizer.step()

right = loss.predict(network(inputs[is_test])) == labels[is_test]
print(f"{right.float().mean():.1%} of the test digits are classified correctly")
