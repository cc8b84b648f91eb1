"""VMFMixtureLoss in a LightningModule. Needs `pip install lightning`."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from vmffl import VMFMixtureLoss, parameter_groups


class Digits(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 16))
        # As a submodule, the loss is saved and moved between devices with the model.
        self.loss = VMFMixtureLoss(16, num_classes=10, kappa=10, learn_kappa=True)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.loss(self.network(batch[0]), batch[1])

    def test_step(self, batch: list[Tensor]) -> None:
        self.log("accuracy", (self.loss.predict(self.network(batch[0])) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameter_groups(self, lr=0.01))


if __name__ == "__main__":
    lightning.seed_everything(0)
    pixels, digits = load_digits(return_X_y=True)
    train, test = random_split(
        TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(digits)), [0.8, 0.2]
    )
    model, trainer = Digits(), lightning.Trainer(max_epochs=10, logger=False, enable_checkpointing=False)
    trainer.fit(model, DataLoader(train, 64, shuffle=True))
    trainer.test(model, DataLoader(test, 64))
