"""Trains with PyTorch and random augmentation, is killed, and resumes to the same weights."""

import torch
from train_common import Run, trial

import colsnap
from colsnap.torch import Loader


def augment(batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    images = batch["image"] / 255
    flipped = torch.rand(len(images), 1, 1) < 0.5
    return torch.where(flipped, images.flip(2), images).flatten(1), batch["label"]


def train(ds: colsnap.Dataset, run: Run) -> bytes:
    torch.manual_seed(0)
    model = torch.nn.Linear(28 * 28, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    # The number of workers may change between runs: the batches stay the same.
    loader = Loader(ds, 32, shuffle=True, transform=augment, num_workers=2 if run.saved else 0)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if run.saved:
        for name, part in parts.items():
            part.load_state_dict(run.saved[name])

    while loader.epoch < 3:
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            run.stepped(lambda: {name: part.state_dict() for name, part in parts.items()})
    return model.weight.detach().numpy().tobytes()


if __name__ == "__main__":
    trial(train)
