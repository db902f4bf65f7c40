"""Ways to train on colsnap's data, each recording the ids of every step on one rank.

A way takes a `Leg`: it resumes from the leg's checkpoint if there is one, and either runs to the
end or saves at the leg's stop and dies a step later.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from trainer_cases import (
    BATCH,
    BATCHING,
    COUNT,
    ENDLESS,
    EPOCHS,
    MIX_STEPS,
    data_of,
    ids_of,
    options_of,
)

import colsnap
from colsnap.torch import Loader, Sampler
from colsnap.torch.lightning import ExactResume
from colsnap.torch.transformers import Trainer


class Killed(Exception):
    pass


@dataclass
class Leg:
    folder: Path
    kind: str
    rank: int
    ranks: int
    workers: int
    resumes: bool
    stop: int | None  # the step to save after, counted over all legs
    at_epoch_end: bool  # whether to save in the trainer's hook for that, and not after the step
    before: int  # steps of the earlier legs
    stops: bool = False  # whether the trainer ends the run at `stop`, and is saved afterwards
    steps: list = field(default_factory=list)
    validations: list = field(default_factory=list)

    def __post_init__(self):
        self.data, self.checkpoint = data_of(self.folder.parent, self.kind), self.folder / "saved"
        self.endless = self.kind in ENDLESS
        self.place = {"rank": self.rank, "world_size": self.ranks}

    @property
    def step(self):
        return self.before + len(self.steps)

    def train(self, ids):
        if self.step == self.stop:
            raise Killed
        self.steps.append(ids_of(ids))

    def loader(self, **options):
        options = {"shuffle": True, "num_workers": self.workers} | options
        return Loader(self.data, **options_of(self.kind), **options)

    def sampled(self, make=DataLoader, **place):
        sampler = Sampler(self.data, shuffle=True, **options_of(self.kind), **place)
        return make(self.data, batch_sampler=sampler, num_workers=self.workers)


def by_hand(leg, batches, holder, state=None):
    """A user's own loop, which goes on until it has seen all epochs."""
    if leg.resumes:
        saved = torch.load(leg.checkpoint)
        holder.load_state_dict(saved["data"])
    left = saved["left"] if leg.resumes else EPOCHS * len(data_of(leg.folder.parent, "dataset"))
    while left > 0:
        for steps, batch in enumerate(batches, 1):
            leg.train(batch["id"])
            count = torch.tensor(len(batch["id"]))
            if leg.ranks > 1:
                torch.distributed.all_reduce(count)
            left -= count.item()
            if leg.step == leg.stop and not leg.rank:
                saved = state(steps) if state else holder.state_dict()
                torch.save({"data": saved, "left": left}, leg.checkpoint)
            if left <= 0:
                break


def own_iterate(leg):
    steps = leg.data.iterate(BATCH, True, epochs=None, prefetch=leg.workers, **leg.place)
    by_hand(leg, steps, steps)


def own_loader(leg):
    with leg.loader() as loader:
        by_hand(leg, loader, loader)


def data_loader(leg):
    loader = leg.sampled(**leg.place)
    by_hand(leg, loader, loader.batch_sampler, loader.batch_sampler.state_dict)


def stateful(leg):
    loader = leg.sampled(StatefulDataLoader, **leg.place)
    by_hand(leg, loader, loader)


class Around(IterableDataset):
    def __init__(self, loader):
        self.loader = loader
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict

    def __iter__(self):
        return iter(self.loader)


def data_loader_around(leg):
    around = Around(leg.loader())
    by_hand(leg, DataLoader(around, None), around)


def stateful_around(leg):
    loader = StatefulDataLoader(Around(leg.loader()), None)
    by_hand(leg, loader, loader)


class Model(transformers.PreTrainedModel):
    def __init__(self, leg):
        super().__init__(transformers.PretrainedConfig())
        self.leg, self.weight = [leg], torch.nn.Parameter(torch.ones(()))
        self.post_init()

    def forward(self, id, labels=None):
        if self.training:
            self.leg[0].train(id)
        return {"loss": (self.weight * id).mean()}


def accelerated(leg):
    accelerator = accelerate.Accelerator(cpu=True)
    model = Model(leg)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0))

    def step(batch):
        accelerator.backward(model(batch["id"])["loss"])
        optimizer.step()
        if leg.step == leg.stop:
            accelerator.save_state(leg.checkpoint)

    return accelerator, step


def accelerate_recipe(leg):
    accelerator, step = accelerated(leg)
    loader = accelerator.prepare(leg.loader())
    accelerator.register_for_checkpointing(loader)
    if leg.resumes:
        accelerator.load_state(leg.checkpoint)
    while loader.epoch < EPOCHS and not (leg.endless and leg.step == MIX_STEPS):
        for batch in islice(loader, MIX_STEPS - leg.step if leg.endless else None):
            step(batch)


def skipping(leg, make):
    """Accelerate's own manual: count the steps, and skip as many."""
    accelerator, step = accelerated(leg)
    loader = accelerator.prepare(make())
    first, skipped = divmod(leg.before, len(loader))
    for epoch in range(first, EPOCHS):
        loader.set_epoch(epoch)
        for batch in accelerate.skip_first_batches(loader, skipped) if skipped else loader:
            step(batch)
        skipped = 0


def accelerate_skips_loader(leg):
    skipping(leg, leg.loader)


def accelerate_skips_sampler(leg):
    skipping(leg, lambda: leg.sampled(rank=0, world_size=1))


def hugging_face(leg, make, **options):
    class Saver(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = leg.step == leg.stop and not leg.at_epoch_end

    args = transformers.TrainingArguments(
        leg.folder,
        use_cpu=True,
        per_device_train_batch_size=BATCH,
        num_train_epochs=EPOCHS,
        max_steps=MIX_STEPS if leg.endless else -1,
        dataloader_num_workers=leg.workers,
        data_seed=0,
        disable_tqdm=True,
        save_strategy="epoch" if leg.at_epoch_end else "no",
        **options,
    )
    trainer = make(Model(leg), args, train_dataset=leg.data, callbacks=[Saver()])
    trainer.train(resume_from_checkpoint=leg.resumes)
    return trainer


def trainer_recipe(leg):
    make = partial(Trainer, loader_options=BATCHING.get(leg.kind))
    assert hugging_face(leg, make).state.epoch == EPOCHS or leg.endless


def trainer_with_loader(leg):
    class Plain(transformers.Trainer):
        def get_train_dataloader(self):
            return leg.loader()

    hugging_face(leg, Plain)


def trainer_with_sampler(leg):
    class Plain(transformers.Trainer):
        def get_train_dataloader(self):
            return leg.sampled(**leg.place)

    hugging_face(leg, Plain)


class Module(lightning.LightningModule):
    def __init__(self, leg, make):
        super().__init__()
        self.leg, self.make, self.weight = leg, make, torch.nn.Parameter(torch.ones(()))

    def train_dataloader(self):
        return self.make()

    def val_dataloader(self):
        return Loader(data_of(self.leg.folder.parent, "dataset"), BATCH)

    def training_step(self, batch):
        self.leg.train(batch["id"])
        return (self.weight * batch["id"]).mean()

    def on_validation_start(self):
        self.scored = []

    def validation_step(self, batch):
        self.scored += batch["id"].tolist()

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.leg.validations.append(self.scored)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


def new_trainer(leg, *callbacks, **options):
    length = {"max_steps": MIX_STEPS} if leg.endless else {"max_epochs": EPOCHS}
    return lightning.Trainer(
        accelerator="cpu",
        devices=leg.ranks,
        strategy="ddp" if leg.ranks > 1 else "auto",
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=any(isinstance(one, ModelCheckpoint) for one in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        **length | options,
    )


def fit(leg, make, *callbacks, module=Module, **options):
    file = leg.folder / "saved.ckpt"
    if leg.stops:
        trainer = new_trainer(leg, *callbacks, **options | {"max_steps": leg.stop})
        trainer.fit(module(leg, make))
        trainer.save_checkpoint(file)
        return
    when = {} if leg.at_epoch_end else {"every_n_train_steps": leg.stop or 999}
    when = options.pop("when", when)
    saver = ModelCheckpoint(leg.folder, "saved", enable_version_counter=False, **when)
    trainer = new_trainer(leg, *callbacks, saver, **options)
    trainer.fit(module(leg, make), ckpt_path=file if leg.resumes else None)


def lightning_recipe(leg):
    fit(leg, leg.loader, ExactResume())


def lightning_with_loader(leg):
    fit(leg, leg.loader)


def lightning_with_sampler(leg):
    fit(leg, lambda: leg.sampled(**leg.place), use_distributed_sampler=False)


def lightning_stateful(leg):
    fit(leg, lambda: leg.sampled(StatefulDataLoader, **leg.place), use_distributed_sampler=False)


# The ways below are each about one setting or mistake.


def lightning_by_steps(leg, *callbacks, make=None, **options):
    length = {"max_epochs": -1, "max_steps": EPOCHS * 6 // leg.ranks}
    fit(leg, make or leg.loader, *callbacks, **length, **options)


def lightning_by_steps_alone(leg):
    lightning_by_steps(leg, limit_val_batches=0)


def lightning_recipe_by_steps_alone(leg):
    lightning_by_steps(leg, ExactResume(), limit_val_batches=0)


def lightning_is_told_to_stop(leg):
    def stop(trainer, *_):
        trainer.should_stop = leg.step == leg.stop

    leg.stops = False  # so that the default `ModelCheckpoint` saves it
    fit(leg, leg.loader, ExactResume(), LambdaCallback(on_train_batch_end=stop), when={})


def lightning_takes_up_the_recipe(leg):
    fit(leg, leg.loader, *[] if leg.stop else [ExactResume()])


def lightning_fits_again(leg):
    loader = leg.loader()
    trainer, module = new_trainer(leg, ExactResume()), Module(leg, lambda: loader)
    for steps in (6, 8, trainer.max_steps):
        trainer.fit_loop.epoch_loop.max_steps = steps
        trainer.fit(module)


def lightning_accumulates(leg):
    """An exception in the middle of an update takes that update's batches back."""
    each, updates = (2, MIX_STEPS // 2) if leg.endless else (3, -1)
    options = {"accumulate_grad_batches": each, "max_steps": updates}
    try:
        fit(leg, leg.loader, ExactResume(), when={"save_on_exception": True}, **options)
    except Killed:
        assert len(leg.steps) % each
        del leg.steps[-(len(leg.steps) % each) :]


class Second(Module):
    """Records the second of two loaders."""

    def training_step(self, batch):
        return super().training_step(batch[1])


def lightning_cycles(leg, *callbacks, **options):
    """The recorded loader has two epochs in each of Lightning's."""
    longer = colsnap.open(leg.folder.parent / "data")

    def make():
        return [Loader(longer, BATCH), leg.loader()]

    lightning_by_steps(leg, *callbacks, make=make, module=Second, limit_val_batches=0, **options)


def lightning_recipe_cycles(leg):
    lightning_cycles(leg, ExactResume(), reload_dataloaders_every_n_epochs=1)


def lightning_beside_a_mix(leg, *callbacks):
    def make():
        return [Loader(data_of(leg.folder.parent, "mix"), BATCH), leg.loader()]

    lightning_by_steps(leg, *callbacks, make=make, module=Second)


def lightning_recipe_beside_a_mix(leg):
    lightning_beside_a_mix(leg, ExactResume())


def lightning_beside_another_kind(leg):
    def make():
        ours = Loader(data_of(leg.folder.parent, "dataset"), BATCH)
        other = StatefulDataLoader(Around(leg.loader()), None)
        return CombinedLoader([ours, other], "min_size")

    fit(leg, make, ExactResume(), module=Second)


def lightning_saves_at_every_hook(leg):
    """Each checkpoint of a run in short epochs goes on to the same steps."""
    saved = {}

    def save(trainer, *_):
        if 2 <= leg.step <= 5 and not trainer.sanity_checking:
            file = leg.folder / f"{len(saved)}.ckpt"
            trainer.save_checkpoint(file)
            saved[file] = min(leg.step, trainer.global_step * 2 - trainer.global_step // 2)

    hooks = ["train_epoch_start", "train_batch_start", "train_batch_end", "train_epoch_end"]
    hooks += ["validation_batch_start", "validation_end", "after_backward"]
    saver = LambdaCallback(**{f"on_{hook}": save for hook in hooks})
    options = {"limit_train_batches": 3, "accumulate_grad_batches": 2, "max_steps": 6}
    options |= {"limit_val_batches": 2, "num_sanity_val_steps": 0}
    new_trainer(leg, saver, ExactResume(), **options).fit(Module(leg, leg.loader))
    unbroken, scored = leg.steps, leg.validations[0]
    for file, trained in saved.items():
        leg.steps, leg.validations = [], []
        new_trainer(leg, ExactResume(), **options).fit(Module(leg, leg.loader), ckpt_path=file)
        assert leg.steps == unbroken[trained:], file
        assert all(ids == scored for ids in leg.validations), file
    leg.steps, leg.validations = [], []
    lightning_recipe(leg)  # the steps above are no unbroken stream, so give the test one


def lightning_saves_on_validation(leg):
    when = {"save_on_train_epoch_end": False}
    fit(leg, leg.loader, ExactResume(), when=when, val_check_interval=1, limit_val_batches=2)


def lightning_saves_on_exception(leg):
    fit(leg, leg.loader, ExactResume(), when={"save_on_exception": True})


def lightning_in_short_epochs(leg, *callbacks, **options):
    length = {"max_steps": -1, "max_epochs": EPOCHS, "limit_train_batches": 6 // leg.ranks}
    fit(leg, leg.loader, *callbacks, **length, **options)


def lightning_recipe_in_short_epochs(leg):
    lightning_in_short_epochs(leg, ExactResume())


def lightning_reloads(leg):
    lightning_in_short_epochs(leg, ExactResume(), reload_dataloaders_every_n_epochs=1)


def lightning_validates_shuffled(leg):
    class Shuffled(Module):
        def val_dataloader(self):
            return Loader(self.leg.data, COUNT - 5, shuffle=True, drop_last=True)

    fit(leg, leg.loader, ExactResume(), module=Shuffled)


def lightning_tests_twice(leg):
    class Tested(Module):
        def test_step(self, batch):
            tested.append(batch["id"].tolist())

    tested, loader, module = [], leg.loader(), Tested(leg, leg.loader)
    trainer = new_trainer(leg, ExactResume(), limit_test_batches=1, limit_predict_batches=1)
    trainer.fit(module)
    for _ in range(2):
        trainer.test(module, loader, verbose=False)
    module.predict_step = lambda batch: batch["id"].tolist()
    assert tested == 2 * trainer.predict(module, loader) == 2 * leg.steps[:1]


def lightning_validates_on_a_mix(leg):
    class OnMix(Module):
        def val_dataloader(self):
            return Loader(data_of(leg.folder.parent, "mix"), BATCH, shuffle=True)

    fit(leg, leg.loader, ExactResume(), module=OnMix, limit_val_batches=2)


def lightning_could_share_again(leg):
    sampler = Sampler(leg.data, shuffle=True, **leg.place)
    fit(leg, lambda: DataLoader(leg.data, BATCH * leg.ranks // 2, sampler=sampler))


def trainer_resumes_its_end(leg):
    leg.at_epoch_end = True
    trainer_recipe(leg)
    leg.resumes = True
    trainer_recipe(leg)


def trainer_evaluates(leg):
    hugging_face(leg, partial(Trainer, eval_dataset={"mix": leg.data}))


def trainer_cannot_share(leg):
    leg.data = leg.data.select(range(5))
    hugging_face(leg, partial(Trainer, loader_options={"batch_size": 1}))


def trainer_accumulates(leg):
    hugging_face(leg, Trainer, gradient_accumulation_steps=2)


def trainer_prepares_sampler(leg):
    class Plain(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(leg.sampled(rank=0, world_size=1))

    hugging_face(leg, Plain)


def trainer_shares_again(leg):
    class Plain(transformers.Trainer):
        def get_train_dataloader(self):
            sampler = Sampler(leg.data, **leg.place)
            return self.accelerator.prepare(DataLoader(leg.data, BATCH, sampler=sampler))

    hugging_face(leg, Plain)


def accelerate_stateful(leg):
    config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    loader = accelerator.prepare(leg.sampled())
    by_hand(leg, loader, loader)


def accelerate_saves_sampler(leg):
    accelerator, _ = accelerated(leg)
    loader = leg.sampled()
    by_hand(leg, accelerator.prepare(loader), loader.batch_sampler)


def accelerate_shares_again(leg):
    skipping(leg, lambda: leg.sampled(**leg.place))


def sampler_without_rank(leg):
    skipping(leg, leg.sampled)


def accelerate_shares_loader_again(leg):
    config = accelerate.DataLoaderConfiguration(dispatch_batches=False)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    for batch in accelerator.prepare(DataLoader(Around(leg.loader()), 1)):
        leg.train(batch["id"])


def workers_around_loader(leg):
    around = Around(Loader(leg.data, BATCH))
    by_hand(leg, DataLoader(around, None, num_workers=2), around)


def run(way, leg):
    """How the leg ended: None, or the message that refused it."""
    try:
        globals()[way](leg)
    except Killed:
        pass
    except colsnap.UsageError as error:
        return str(error)
    return None
