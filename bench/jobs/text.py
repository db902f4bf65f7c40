"""Gzipped JSON Lines: filter, deduplicate, tokenize, pack, mix, and stream to two machines.

The machines are two processes, each with an empty cache, and the bucket is on the S3 server behind
the delay. litdata cuts blocks wherever they end, so it gives no positions and splits documents.
"""

from __future__ import annotations

import gzip
import json
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

import colsnap
from bench import corpora, documents, s3
from bench.harness import QUICK_DIVISOR, Bench
from bench.jobs import models, recorded
from bench.jobs.race import CORES, Job, Stack, Watch, race, same_marks
from bench.remote import far_server
from bench.report import Row

SOURCES = {"web": 90_000, "code": 30_000}  # documents
FILES, TYPICAL, SHORTEST = 4, 1500, 300  # for each source; characters; characters
LENGTH, BATCH, MACHINES = 2048, 8, 2
END = 50256  # GPT-2's end of a text


def run(bench: Bench) -> Iterator[Row | str]:
    with far_server(bench):
        job, tokenizing = make(bench)  # outlasts the 15 seconds in which a new server delays writes
        yield from race(bench, job, STACKS)
    yield Row("left out: tokenizer", job.name, {"colsnap": tokenizing})
    yield from models.step(bench, "text", models.language, BATCH, LENGTH)


def make(bench: Bench) -> tuple[Job, float]:
    """The job, and the seconds that the tokenizer takes on all cores."""
    (raw := bench.scratch()).mkdir()
    tokenizer, kept = documents.tokenizer(), []
    for seed, (source, count) in enumerate(SOURCES.items()):
        random = np.random.default_rng(seed)
        count //= QUICK_DIVISOR if bench.quick else 1
        texts = list(corpora.passages(random, count, np.log(TYPICAL), 30_000))
        kept += dict.fromkeys(text for text in texts if len(text) >= SHORTEST)
        for part in range(FILES):
            with gzip.open(raw / f"{source}-{part}.jsonl.gz", "wt", compresslevel=3) as file:
                for at in range(part * count // FILES, (part + 1) * count // FILES):
                    row = {"id": at, "url": f"https://example.org/{source}/{at}", "text": texts[at]}
                    file.write(json.dumps(row) + "\n")
    start = perf_counter()
    rows = [
        np.array([*one.ids, END], np.uint16)
        for at in range(0, len(kept), 1000)
        for one in tokenizer.encode_batch_fast(kept[at : at + 1000])
    ]
    seconds = perf_counter() - start
    recorded.record(_answers(raw), kept, rows)
    tokens = np.concatenate(rows)
    # An epoch ends with a whole step, and a block of litdata's may begin inside an ending.
    check = partial(same_marks, recorded.endings(tokens, END), 0.1 if bench.quick else 0.02)
    return Job(
        "text", raw, len(tokens) // (LENGTH * BATCH * MACHINES), _marks, check, MACHINES
    ), seconds


def _answers(raw: Path) -> Path:
    return raw.with_suffix(".tokens")


def _marks(batch: Any) -> np.ndarray:
    return recorded.endings(
        np.asarray(batch["input_ids"] if isinstance(batch, dict) else batch), END
    )


def _tokenize(answers: Path, texts: list[str]) -> list[np.ndarray]:
    return [recorded.answer(answers, text) for text in texts]


class InBucket(Stack):
    def url(self, source: str) -> str:
        return f"s3://{s3.BUCKET}/{self.folder.name}/{source}"

    def files(self, source: str) -> list[str]:
        return sorted(map(str, self.raw.glob(f"{source}-*")))

    def cache(self, watch: Watch) -> Path:
        return self.folder / "caches" / str(watch.machine)

    def warm_up(self) -> None:
        shutil.rmtree(self.folder / "caches", ignore_errors=True)

    def settle(self) -> int:
        """Uploads the objects again, in the way that keeps this server from compressing them."""
        endpoint, copy = os.environ["AWS_ENDPOINT_URL"], self.folder / self.folder.name
        client = import_module("boto3").client("s3", endpoint_url=endpoint)
        for one in client.list_objects_v2(Bucket=s3.BUCKET, Prefix=f"{copy.name}/")["Contents"]:
            (file := self.folder / one["Key"]).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(client.get_object(Bucket=s3.BUCKET, Key=one["Key"])["Body"].read())
        s3.upload(copy, endpoint)
        size = super().settle()
        shutil.rmtree(copy)
        return size


class Colsnap(InBucket):
    name = "colsnap"
    modules = "examples.pretrain_text", "obstore", "boto3"

    def prepare(self) -> None:
        from examples.pretrain_text import curate

        for source in SOURCES:
            curate(
                self.files(source),
                self.url(source),
                partial(_tokenize, _answers(self.raw)),
                SHORTEST,
            )

    def train(self, watch: Watch) -> None:
        from colsnap.torch import Loader

        os.environ["COLSNAP_CACHE_DIR"] = str(self.cache(watch))
        packs = [colsnap.open(self.url(source)).pack(LENGTH) for source in SOURCES]
        mixed = colsnap.mix(packs, sizes := list(map(len, packs)))
        loader = Loader(mixed, BATCH, shuffle="lanes", rank=watch.machine, world_size=MACHINES)
        self.loop(loader, watch, sum(sizes) // (BATCH * MACHINES))


class Litdata(InBucket):
    """Its recipe for language models, after a pass over the files that finds the duplicates."""

    name = "litdata"
    modules = "litdata", "obstore", "boto3"

    def warm_up(self) -> None:
        super().warm_up()
        # Its client refuses a plain http:// endpoint, and takes no option for that.
        import_module("litdata.streaming.downloader")._OBSTORE_CLIENT_OPTIONS["allow_http"] = True

    def prepare(self) -> None:
        for source in SOURCES:
            files, seen = self.files(source), {None}
            with ProcessPoolExecutor(CORES) as pool:
                wanted = [[_is_new(seen, one) for one in own] for own in pool.map(_digests, files)]
            tokens = partial(_tokens_of_file, _answers(self.raw), files, wanted)
            self.optimize(source, tokens, len(files))

    def optimize(self, source: str, tokens: Any, parts: int) -> None:
        import litdata

        for name in ("DATA_OPTIMIZER_CACHE_FOLDER", "DATA_OPTIMIZER_DATA_CACHE_FOLDER"):
            os.environ[name] = str(self.folder / name)
        litdata.optimize(
            tokens,
            list(range(parts)),
            self.url(source),
            chunk_size=LENGTH * 8012,
            item_loader=litdata.TokensLoader(),
            num_workers=CORES,
            start_method="fork",
            verbose=False,
        )

    def train(self, watch: Watch) -> None:
        import litdata

        os.environ.update(
            WORLD_SIZE=f"{MACHINES}", NNODES=f"{MACHINES}", GLOBAL_RANK=f"{watch.machine}"
        )
        sources = [
            litdata.StreamingDataset(
                self.url(source),
                str(self.cache(watch) / source),
                litdata.TokensLoader(LENGTH),
                shuffle=True,
            )
            for source in SOURCES
        ]
        mixed = litdata.CombinedStreamingDataset(sources)
        self.loop(litdata.StreamingDataLoader(mixed, batch_size=BATCH), watch)


class DatasetsAndLitdata(Litdata):
    name = "datasets + litdata"
    modules = *Litdata.modules, "datasets"

    def prepare(self) -> None:
        import datasets

        for source in SOURCES:
            options = {
                "cache_dir": str(self.folder / "datasets"),
                "num_proc": CORES,
                "split": "train",
            }
            ds = datasets.load_dataset("json", data_files=self.files(source), **options)
            ds = ds.select_columns("text").filter(partial(_are_new, {None}), batched=True)
            self.optimize(source, partial(_tokens_of_shard, _answers(self.raw), ds), FILES)


def _texts(file: str) -> Iterator[str]:
    with gzip.open(file) as lines:
        yield from (json.loads(line)["text"] for line in lines)


def _digest(text: str) -> bytes | None:
    return xxh3_128_digest(text.encode()) if len(text) >= SHORTEST else None


def _digests(file: str) -> list[bytes | None]:
    return list(map(_digest, _texts(file)))


def _is_new(seen: set[Any], digest: bytes | None) -> bool:
    before = len(seen)
    seen.add(digest)
    return len(seen) > before


def _are_new(seen: set[Any], batch: Any) -> list[bool]:
    return [_is_new(seen, _digest(text)) for text in batch["text"]]


def _tokens_of_file(answers: Path, files: list[str], wanted: Any, part: int) -> Iterator[Any]:
    for text, keep in zip(_texts(files[part]), wanted[part], strict=True):
        if keep:
            yield recorded.answer(answers, text)


def _tokens_of_shard(answers: Path, ds: Any, part: int) -> Iterator[np.ndarray]:
    for batch in ds.shard(FILES, part).iter(1000):
        yield from _tokenize(answers, batch["text"])


STACKS = Colsnap, Litdata, DatasetsAndLitdata
