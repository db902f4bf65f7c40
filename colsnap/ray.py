"""Reading and writing with Ray Data. Needs `colsnap[ray]`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import pyarrow as pa

try:
    import ray.data
    from ray.data.block import BlockAccessor, BlockMetadata
    from ray.data.extensions import (
        ArrowPythonObjectArray,
        ArrowTensorTypeV2,
        ArrowVariableShapedTensorType,
    )
except ImportError as error:
    raise ImportError("colsnap.ray needs Ray Data: pip install 'colsnap[ray]'") from error

from colsnap import dataset
from colsnap.codecs import arrow_types, json_text, nest
from colsnap.codecs.aliases import ColumnNames, Spec
from colsnap.codecs.arrow import inward as arrow_in
from colsnap.codecs.column import Column
from colsnap.codecs.forms import fit
from colsnap.dataset import Dataset, source_of
from colsnap.engine.catalog import builds
from colsnap.engine.storage import PathLike, StorageOptions
from colsnap.engine.write import receipts
from colsnap.engine.write.receipts import Receipt, Recipe
from colsnap.engine.write.writer import Writer
from colsnap.views import arrow


class Sink(ray.data.Datasink):  # type: ignore[misc]
    """For `ray_ds.write_datasink(Sink(path))`. The options are `Writer`'s.

    Each task writes shards of its own, and one commit names those of the attempts that Ray counted.
    So a task that fails or is run again adds no row twice, and nothing shows before the commit.
    """

    def __init__(self, path: PathLike, **options: Any) -> None:
        self._writer = Writer(path, **options)  # refuses a bad call before any work is done
        self._writer.abort()
        self._recipe = Recipe(self._writer.root, *self._writer.settings)
        self._mode = options.get("mode", "create")
        self._building = ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        return {"_recipe": self._recipe}

    def get_name(self) -> str:
        return "colsnap"

    def on_write_start(self, schema: Any = None) -> None:
        self._building.enter_context(builds.building(self._recipe.root))

    def write(self, blocks: Iterable[Any], ctx: Any) -> tuple[int, bytes]:
        self._recipe.check_shared()
        accessors = map(BlockAccessor.for_block, blocks)
        batches = (
            _batch(block.to_arrow(), self._recipe) for block in accessors if block.num_rows()
        )
        return ctx.task_idx, self._recipe.write(batches, batched=True).encode()

    def on_write_complete(self, write_result: Any) -> None:
        writer, recipe = self._writer, self._recipe
        results = sorted(write_result.write_returns)  # they come in the order in which they ended
        parts = [Receipt.decode(receipt) for _, receipt in results]
        whole = receipts.join(recipe.spec, parts, len(writer), "write task {}".format)
        receipts.commit(recipe.root, self._mode, whole, writer.manifest_after)
        self._building.close()

    def on_write_failed(self, error: Exception) -> None:
        self._building.close()


def _is_rays_own(kind: Any) -> bool:
    if getattr(kind, "extension_name", "").startswith("ray."):
        return True
    return pa.types.is_struct(kind) and any(_is_rays_own(field.type) for field in kind)


def _batch(table: Any, recipe: Recipe) -> Any:
    """A block as a batch. Ray's own types, of tensors and of pickled objects, become values."""

    def branch(arrays: list[Any], fields: Any, spec: Spec | None) -> dict[str, Any]:
        wanted = nest.children(spec) or {}
        pairs = zip(arrays, fields, strict=True)
        return {field.name: node(array, field, wanted.get(field.name)) for array, field in pairs}

    def node(array: pa.Array, field: pa.Field, spec: Spec | None) -> Any:
        if not _is_rays_own(array.type):
            return arrow_in.node_of(array, field, spec, recipe.enforced, field.name)
        column = spec if recipe.enforced else arrow_types.mark_of(field).get("column", spec)
        if isinstance(column, Column) and column.is_json:
            return fit.fit(field.name, array.to_pylist(), column, 0, True)
        if pa.types.is_struct(array.type) and not array.null_count:
            return branch(array.flatten(), array.type, spec)
        if isinstance(array.type, ArrowTensorTypeV2) and not array.null_count:
            return array.to_numpy()
        return _by_column(array.to_pylist())

    if not any(map(_is_rays_own, table.schema.types)):
        return table
    return branch([column.combine_chunks() for column in table.columns], table.schema, recipe.spec)


def _by_column(rows: list[Any]) -> Any:
    if all(isinstance(row, dict) and row.keys() == rows[0].keys() for row in rows):
        return {key: _by_column([row[key] for row in rows]) for key in rows[0]}
    return rows


def _for_ray(array: pa.Array, field: pa.Field) -> tuple[Any, Any]:
    """An array and its field, in the types that Ray turns into arrays and JSON's values."""
    column = arrow_types.mark_of(field).get("column")
    if column is None and pa.types.is_struct(array.type):
        arrays, fields = zip(*map(_for_ray, array.flatten(), array.type), strict=True)
        array = pa.StructArray.from_arrays(arrays, fields=fields)
    elif column and column.is_json:
        texts = array.storage.cast(pa.large_binary()).fill_null(b"null").to_pylist()
        array = ArrowPythonObjectArray.from_objects(json_text.decode_all(texts))
    elif (
        column
        and column.stored_as == "numbers"
        and column.dims
        and column.item_dtype.kind in "biuf"
    ):
        item = pa.from_numpy_dtype(column.item_dtype)
        if column.row_items:
            kind = ArrowTensorTypeV2(column.dims, item)
        elif len(column.dims) > 1 and column.row_items is None:
            kind = ArrowVariableShapedTensorType(item, len(column.dims))
        else:
            return array, field
        # Ray reads the buffers from their start, so the array must be no slice.
        array = kind.wrap_array(pa.concat_arrays([array.cast(kind.storage_type)]))
        field = field.remove_metadata()
    return array, field.with_type(array.type)


class _Source(ray.data.Datasource):  # type: ignore[misc]
    def __init__(self, ds: Dataset) -> None:
        super().__init__()
        self._ds = ds

    def get_name(self) -> str:
        return "colsnap"

    def estimate_inmemory_data_size(self) -> int:
        return self._ds.nbytes

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[Any]:
        count = len(self._ds)
        pieces = max(1, min(parallelism, count))
        tasks = []
        for span in itertools.pairwise(count * piece // pieces for piece in range(pieces + 1)):
            part = self._ds.select(range(*span))
            about = BlockMetadata(
                num_rows=len(part), size_bytes=part.nbytes, input_files=None, exec_stats=None
            )
            blocks = partial(_blocks, part)
            tasks.append(ray.data.ReadTask(blocks, about, per_task_row_limit=per_task_row_limit))
        return tasks


def _blocks(ds: Dataset) -> Iterator[Any]:
    for batch in ds.to_arrow_reader(extension_types=False):
        arrays, fields = zip(*map(_for_ray, batch.columns, batch.schema), strict=True)
        yield pa.Table.from_arrays(arrays, schema=pa.schema(fields, batch.schema.metadata))


def read(
    path: PathLike | Dataset,
    columns: ColumnNames | None = None,
    version: int | None = None,
    *,
    storage_options: StorageOptions = None,
    **options: Any,
) -> Any:
    """One version of a dataset, or a view, as a `ray.data.Dataset` whose tasks each read a range.

    The `options` go to `ray.data.read_datasource`, and the other arguments are `colsnap.open`'s.
    """
    if isinstance(path, Dataset):
        ds = Dataset(arrow.narrowed(source_of(path), columns))
    else:
        ds = dataset.open(path, columns, version, storage_options=storage_options)
    return ray.data.read_datasource(_Source(ds), **options)
