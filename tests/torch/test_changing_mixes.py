"""A mix that goes on after the state of a loader or of a trainer's checkpoint."""

import json
import pickle
from itertools import islice

import pytest

import colsnap

torch = pytest.importorskip("torch")

from colsnap.torch import Loader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def three(tmp_path):
    ds = colsnap.write(tmp_path / "d", ({"id": i} for i in range(300)))
    return [ds.select(range(first, first + 100)) for first in (0, 100, 200)]


def first_mix(three):
    return colsnap.mix(three[:2], [1, 1])


def second_mix(three, after=None):
    return colsnap.mix(three[1:], [3, 1], after=after, source="from")


def ids(batches, count):
    return [i for batch in islice(batches, count) for i in batch["id"].tolist()]


def expected(three, before, after):
    """The ids of so many batches of 4 from each mix."""
    steps = first_mix(three).iterate(4, True)
    return ids(steps, before) + ids(second_mix(three, steps).iterate(4, True), after)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_is_followed_and_takes_the_places_from_a_state(three, workers):
    with Loader(first_mix(three), 4, shuffle=True, num_workers=workers) as loader:
        seen = ids(loader, 7)
        assert first_mix(three).given(loader.state_dict(steps=5)) == [10, 10]
        mixed = second_mix(three, loader)
    with Loader(mixed, 2, shuffle=True, num_workers=workers) as loader:
        seen += ids(loader, 6)
        state = json.loads(json.dumps(loader.state_dict()))
    with Loader(second_mix(three), 4, shuffle=True, num_workers=workers) as loader:
        ids(loader, 1)  # so that the workers have begun under the other places
        loader.load_state_dict(state)
        seen += ids(loader, 2)
        batch = next(iter(pickle.loads(pickle.dumps(loader))))
    assert seen + batch["id"].tolist() == expected(three, 7, 6)
    assert torch.equal(batch["from"], batch["id"] // 100 - 1)


class Recorder(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, id, **_):
        self.seen += id.tolist()
        return {"loss": self.weight.sum()}


@pytest.mark.slow
def test_transformers_trainer_resumes_with_another_mix(three, tmp_path):
    transformers = pytest.importorskip("transformers")
    from colsnap.torch.transformers import Trainer

    def train(mixed, steps, resume=None):
        args = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            per_device_train_batch_size=4,
            max_steps=steps,
            data_seed=0,
            disable_tqdm=True,
            report_to=[],
        )
        Trainer(model, args, train_dataset=mixed).train(resume and str(tmp_path / resume))

    model = Recorder()
    train(first_mix(three), 5)
    saved = json.loads((tmp_path / "checkpoint-5" / "trainer_state.json").read_text())
    train(second_mix(three, saved["stateful_callbacks"]["colsnap"]), 8, "checkpoint-5")
    train(second_mix(three), 12, "checkpoint-8")
    assert model.seen == expected(three, 5, 7)


def test_accelerate_resumes_with_another_mix(three, tmp_path):
    accelerate, seen = pytest.importorskip("accelerate"), []

    def train(mixed, steps, resume=False):
        accelerator, loader = accelerate.Accelerator(cpu=True), Loader(mixed, 4, shuffle=True)
        accelerator.register_for_checkpointing(loader)
        if resume:
            accelerator.load_state(tmp_path / "saved")
        seen.extend(ids(loader, steps))
        accelerator.save_state(tmp_path / "saved")

    train(first_mix(three), 5)
    train(second_mix(three, torch.load(tmp_path / "saved" / "custom_checkpoint_0.pkl")), 3, True)
    train(second_mix(three), 4, True)
    assert seen == expected(three, 5, 7)


def lightning_fit(make_loader, seen, resume=None, **options):
    lightning = pytest.importorskip("lightning")
    from colsnap.torch.lightning import ExactResume

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Recorder()
            self.model.seen = seen

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def train_dataloader(self):
            return make_loader()

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[ExactResume()], **quiet, **options)
    trainer.fit(Module(), ckpt_path=resume)
    return trainer


def test_lightning_resumes_with_another_mix(three, tmp_path):
    seen, file = [], tmp_path / "last.ckpt"

    def train(mixed, steps, resume=None):
        trainer = lightning_fit(
            lambda: Loader(mixed, 4, shuffle=True), seen, resume, max_steps=steps
        )
        trainer.save_checkpoint(file)

    train(first_mix(three), 5)
    state = torch.load(file)["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]
    train(second_mix(three, state), 8, file)
    train(second_mix(three), 12, file)
    assert seen == expected(three, 5, 7)


def test_lightning_changes_the_mix_between_epochs(three):
    seen, loaders = [], []

    def make_loader():
        mixed = second_mix(three, loaders[-1]) if loaders else first_mix(three)
        loaders.append(Loader(mixed, 4, shuffle=True))
        return loaders[-1]

    options = {"limit_train_batches": 5, "reload_dataloaders_every_n_epochs": 1}
    lightning_fit(make_loader, seen, max_epochs=3, **options)
    assert seen == expected(three, 5, 10)
