"""Hugging Face's `Trainer`, fed by a `Loader` whose position is saved in each checkpoint.

`Trainer` works out its place from the number of steps, which means another place on other ranks.
Here the position says how many steps are left, and the step numbers just go on rising.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import get_last_checkpoint

from colsnap.dataset import Dataset
from colsnap.errors import UsageError
from colsnap.mixture import Mix
from colsnap.torch.loader import Loader

_STATE_FILE = "trainer_state.json"
_KEY = "colsnap"


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose `train_dataset` is a colsnap dataset, view or mix.

    To use a subclass of the original, derive from both: `class Tuner(Trainer, SFTTrainer)`.

    Args:
        loader_options: for `Loader`, over what the `TrainingArguments` say.
    """

    def __init__(self, *args: Any, loader_options: Mapping[str, Any] | None = None, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self._loader_options = dict(loader_options or {})
        self._saved: transformers.TrainerState | None = None
        self._ignore_position = False
        self._keeper = _Keeper()
        # First, so that a callback which saves a checkpoint finds the position up to date.
        self.callback_handler.callbacks.insert(0, self._keeper)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As the original, but a resume takes its place in the data from the checkpoint."""
        _refuse_mix(self.eval_dataset)
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        self._saved = None
        if folder:
            self._saved = transformers.TrainerState.load_from_json(str(Path(folder, _STATE_FILE)))
        self._ignore_position, self.args.ignore_data_skip = self.args.ignore_data_skip, True
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.args.ignore_data_skip = self._ignore_position
            if self._keeper.loader is not None:
                self._keeper.loader.close()

    def get_train_dataloader(self) -> Any:
        """The loader, at the checkpoint's position if this is a resume."""
        try:
            self._keeper.loader = loader = self._placed_loader()
            iter(loader)  # raises if the ranks cannot share what is left
        except UsageError as error:
            if "pass uneven=" not in str(error):
                raise
            raise UsageError(f"{error}, as in loader_options={{'uneven': 'drop'}}") from None
        return _Unnumbered(loader)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """The original's, for anything but a mix."""
        _refuse_mix(self.eval_dataset if eval_dataset is None else eval_dataset)
        return super().get_eval_dataloader(eval_dataset)

    def _placed_loader(self) -> Loader:
        loader = self._new_loader()
        if self._saved is not None and not self._ignore_position:
            states: Any = self._saved.stateful_callbacks
            if _KEY not in states:
                raise UsageError(
                    "this checkpoint has no position in the data, since colsnap's Trainer did not "
                    "save it: pass ignore_data_skip=True to go on from the data's beginning"
                )
            loader.load_state_dict(states[_KEY])
        return loader

    def _new_loader(self) -> Loader:
        data: Any = self.train_dataset
        if not isinstance(data, Dataset | Mix):
            raise UsageError(
                f"train_dataset must be a colsnap dataset or mix, found a {type(data).__name__}"
            )
        args, strategy = self.args, getattr(self.args, "train_sampling_strategy", "random")
        if strategy not in ("random", "sequential"):
            raise UsageError(
                f"train_sampling_strategy={strategy!r} has no exact resume: use 'random'"
            )
        if self.accelerator.dispatch_batches:
            raise UsageError("each rank reads its own batches: leave dispatch_batches unset")
        # The original's own loader, over a stand-in, says how it would collate and share the data.
        try:
            self.train_dataset = [None]
            usual: Any = super().get_train_dataloader()
        finally:
            self.train_dataset = data
        ranks = getattr(usual.batch_sampler, "num_processes", 1)
        options = {
            "batch_size": usual.total_batch_size // ranks,
            "shuffle": strategy == "random",
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "drop_last": args.dataloader_drop_last,
            "collate": usual.collate_fn,
            "num_workers": usual.num_workers,
            "multiprocessing_context": usual.multiprocessing_context,
            "pin_memory": usual.pin_memory,
            "rank": getattr(usual.batch_sampler, "process_index", 0),
            "world_size": ranks,
        }
        if self._loader_options.get("budget") is not None:
            del options["batch_size"]
        return Loader(data, **(options | self._loader_options))

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """The original's figures, with the epochs and steps that the position leaves."""
        epochs, updates, *others, max_steps = super().set_initial_training_values(args, dataloader)
        loader = self._keeper.loader
        if self._saved is None or loader is None:
            return epochs, updates, *others, max_steps
        taken = self._saved.global_step
        if loader.sampler.endless:  # the original looks at `max_steps` only after a step
            return epochs if taken < max_steps else 0, updates, *others, max_steps
        rest = math.ceil(loader.sampler.steps_left() / args.gradient_accumulation_steps)
        if args.max_steps <= 0 and not self._ignore_position:
            max_steps += taken + rest - (loader.epoch + 1) * updates
        left = max_steps - taken
        loops = 1 + math.ceil(max(0, left - rest) / updates) if left > 0 else 0
        # The original numbers its first loop by the steps taken.
        return taken // updates + loops, updates, *others, max_steps


def _refuse_mix(data: Any) -> None:
    if any(isinstance(one, Mix) for one in (data.values() if isinstance(data, dict) else [data])):
        raise UsageError(
            "a mix never ends, so it cannot be an eval_dataset: pass its datasets in a dict, "
            "which scores each of them"
        )


class _Unnumbered:
    """A loader without `set_epoch`, so that the trainer's count of epochs cannot move it."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self.dataset = loader, loader.dataset

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)


class _Keeper(transformers.TrainerCallback):
    """Keeps the loader's state in the trainer's, which goes into each checkpoint."""

    loader: Loader | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self.loader is not None
        state.stateful_callbacks[_KEY] = self.loader.state_dict()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loader = self.loader
        assert loader is not None
        state.stateful_callbacks[_KEY] = loader.state_dict()
        if not loader.sampler.endless:
            state.epoch = loader.position / len(loader.dataset)
            # After a resume the trainer would go on asking, once for each step that it skipped.
            control.should_epoch_stop |= state.epoch.is_integer()
