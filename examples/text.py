"""Use VMFMixtureLoss on text: fine-tune MiniLM so that requests cluster by intent rather than by product.

The script needs `pip install transformers`, and downloads sentence-transformers/all-MiniLM-L6-v2. The
requests are synthetic.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from vmffl import VMFMixtureLoss

WORDINGS = [
    ["where is my {}", "my {} has not arrived", "track the {} I ordered", "when will the {} get here"],
    ["my {} is broken", "the {} stopped working", "this {} came damaged", "something is wrong with the {}"],
    ["how much is the {}", "what does a {} cost", "price of the {} please", "is the {} expensive"],
    ["cancel my {}", "I no longer want the {}", "please stop the {} order", "call off the {}"],
]
NAME = "sentence-transformers/all-MiniLM-L6-v2"
torch.manual_seed(0)
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME, use_kernels=False)


def requests(wordings: slice, things: list[str]) -> tuple[list[str], Tensor]:
    rows = [
        (w.format(thing), intent)
        for intent, own in enumerate(WORDINGS)
        for w in own[wordings]
        for thing in things
    ]
    return [text for text, _ in rows], torch.tensor([intent for _, intent in rows])


def embed(texts: list[str]) -> Tensor:
    tokens = tokenizer(texts, padding=True, return_tensors="pt")
    return (model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)


@torch.no_grad()
def test() -> float:
    """Return how often the nearest request with another wording has the same intent, on unseen products."""
    texts, labels = requests(slice(2, 4), ["piano", "tent", "bicycle", "printer"])
    units, wording = F.normalize(embed(texts)), torch.arange(len(texts)) // 4
    nearest = (units @ units.T).masked_fill(wording[:, None] == wording, -1).argmax(1)
    return (labels[nearest] == labels).float().mean().item()


texts, labels = requests(slice(0, 2), ["kettle", "laptop", "sofa", "camera", "jacket"])
before, loss = test(), VMFMixtureLoss(384, len(WORDINGS), kappa=16)
loss.fit_directions(embed(texts), labels)  # Random class directions would damage the pretrained model.
optimizer = torch.optim.AdamW([*model.parameters(), *loss.parameters()], 5e-5)
for _ in range(15):
    optimizer.zero_grad()
    loss(embed(texts), labels).backward()
    optimizer.step()
print(f"nearest request has the same intent: {before:.0%} before fine-tuning, {test():.0%} after")
