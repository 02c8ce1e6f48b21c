"""A regression on Lightning, which starts its own ranks unless torchrun has. With --unused a layer is never called."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        if "--unused" in sys.argv:
            self.head = nn.Linear(1, 1)

    def training_step(self, batch, _):
        x, y = batch
        loss = nn.functional.mse_loss(self.body(x), y)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def on_train_end(self):
        print(f"{self.trainer.world_size} processes on {self.device.type}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(32, 4), torch.randn(32, 1)), batch_size=4)
    trainer = lightning.Trainer(devices=2, strategy="ddp", max_epochs=1, logger=False, enable_progress_bar=False)
    trainer.fit(Regression(), loader)
