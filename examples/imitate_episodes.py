"""Learns a policy from shuffled clips of episodes, which may be far larger than memory.

    python imitate_episodes.py episodes run

The folder `episodes` has an .npz file for each episode, with `frames` as uint8 [steps, height,
width, 3] and `actions` as floats [steps, size]. The policy sees a clip's frames, and predicts its
last action. The dataset and a checkpoint go into `run`, and the same command resumes.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn

import colsnap
from colsnap.torch import Loader


def read_episode(file: Path) -> dict:
    with np.load(file) as arrays:
        return {"frames": arrays["frames"], "actions": arrays["actions"].astype(np.float32)}


def prepare(folder: Path, path: Path) -> colsnap.Dataset:
    if not (files := sorted(folder.glob("*.npz"))):
        raise SystemExit(f"{folder} has no .npz files")
    return colsnap.write(path, map(read_episode, files))


def new_policy(frames: int, actions: int) -> nn.Module:
    torch.manual_seed(0)
    layers = nn.Conv2d(3 * frames, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 3, 2, 1), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(1024, actions))


def main(args: argparse.Namespace) -> None:
    try:
        episodes = colsnap.open(args.run / "episodes")
    except colsnap.NotFoundError:
        episodes = prepare(args.episodes, args.run / "episodes")
    # A clip starts at every step, stays inside its episode, and is read without the rest of that.
    clips = episodes.windows(["frames", "actions"], args.length, stride=1, cross=False)
    loader = Loader(clips, args.batch, shuffle=True)

    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    policy = new_policy(args.length, clips[0]["actions"].shape[-1]).to(device)
    optimizer = torch.optim.AdamW(policy.parameters(), 3e-4)
    parts = {"policy": policy, "optimizer": optimizer, "loader": loader}
    checkpoint, step = args.run / "checkpoint.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    while step < args.steps:
        for batch in loader:
            frames = batch["frames"].to(device).permute(0, 1, 4, 2, 3).flatten(1, 2) / 255
            loss = nn.functional.mse_loss(policy(frames), batch["actions"][:, -1].to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % args.save_every == 0 or step == args.steps:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({"step": step, **states}, draft := args.run / "draft.pt")
                draft.replace(checkpoint)  # so a kill leaves no half checkpoint
                print(f"Step {step}, epoch {loader.epoch}: loss {loss:.4f}")
            if step == args.steps:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("episodes", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--length", type=int, default=8, help="steps in a clip")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--save-every", type=int, default=1000)
    main(parser.parse_args())
