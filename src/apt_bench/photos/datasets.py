"""Photos from `datasets`: a folder, a Hub repository, a parquet file or a loaded `Dataset`.

One pass reads the labels. Then only the chosen pictures are read, a few at a time.
"""

import re
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from apt_bench.photos.classes import Classes
from apt_bench.photos.folders import without_suffix
from apt_bench.photos.labels import as_synsets, resolve_labels
from apt_bench.photos.source import NoSuchSplit, Photo, PhotoOptions, PhotoSource, choose, random_key
from apt_bench.photos.tables import FILE_COLUMNS, LABEL_COLUMNS, find_credits, find_named
from apt_bench.runtime.console import note
from apt_bench.runtime.errors import EnvironmentFailure, InputError

if TYPE_CHECKING:
    import datasets

DEFAULT_SPLITS = ("validation", "val", "valid", "test")
PHOTOS_PER_BATCH = 16
READ_BYTES = 8 << 20
# A stored set's `image` is an edit; its photo is `original`.
PICTURE_COLUMNS = ("original", "image", "img", "photo", "jpg", "png")

Record = dict[str, Any]


@dataclass(frozen=True)
class Columns:
    picture: str
    label: str
    name: str | None
    """Where ids come from: a column of text or numbers, else the picture's file name."""
    credit: dict[str, str]
    label_names: Sequence[str] | None

    @classmethod
    def of(
        cls, schema: pa.Schema, card_names: Mapping[str, Sequence[str]], options: PhotoOptions, place: str
    ) -> Columns:
        names = _class_names(schema) | dict(card_names)
        pictures = [column.name for column in schema if _holds_bytes(column.type)]
        scalars = [column.name for column in schema if not pa.types.is_nested(column.type)]
        scalars = [column for column in scalars if column not in pictures]
        picture = _best(pictures, PICTURE_COLUMNS, options.file_column, pictures)
        label = _best(
            scalars, LABEL_COLUMNS, options.label_column, [name for name in scalars if name in names]
        )
        if picture is None or label is None:
            raise InputError(
                f"{place} needs a column of pictures called `{options.file_column or 'image'}` and one of "
                f"labels called `{options.label_column or 'label'}`. Its columns are "
                f"{', '.join(schema.names)}. --file-column and --label-column name others."
            )
        picture_type = schema.field(picture).type
        has_path = pa.types.is_struct(picture_type) and picture_type.get_field_index("path") >= 0
        others = [column for column in scalars if column != label]
        name = _best(others, ("id", *FILE_COLUMNS)) or (f"{picture}.path" if has_path else None)
        credit = {part: scalars[position] for part, position in find_credits(scalars).items()}
        return cls(picture, label, name, credit, names.get(label))

    def photo(self, record: Record, id_: str, label: int, folder: Path | None) -> Photo:
        file = record[self.picture]
        if isinstance(file, dict):
            file = file["bytes"] or (folder / file["path"] if folder and file.get("path") else None)
        credit = {part: str(record[column]) for part, column in self.credit.items() if record[column]}
        return Photo(id_, label, file=file, **credit)

    def name_in(self, record: Record) -> str | None:
        if self.name is None:
            return None
        value = record[self.picture] and record[self.picture]["path"] if self._by_path else record[self.name]
        if value is None or value == "":
            return None
        if self.name == "id":
            return str(value)
        # Ids get published, and the folders of someone's machine are no part of a photo.
        path = Path(str(value))
        return without_suffix(path.name if self._by_path or path.is_absolute() else str(value))

    @property
    def _by_path(self) -> bool:
        return self.name == f"{self.picture}.path"


@dataclass(frozen=True)
class DataFile:
    """A parquet or arrow file, read with pyarrow.

    Streaming with `datasets` cannot pass over the pictures that are not chosen: to get two photos from the
    second row group of a 50 MB file, it fetched 35 MB, and this 5 MB.
    """

    path: Path | str
    """A string is an `hf://` address at a fixed commit."""
    card_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Class names by column. As in `datasets`, the card's override those in the file."""
    repository: str = ""

    @property
    def folder(self) -> Path | None:
        """Where pictures that are stored by path lie. A repository must not name files on this machine."""
        return self.path.parent if isinstance(self.path, Path) else None

    def columns(self, options: PhotoOptions) -> Columns:
        with self._open() as stream:
            schema = pa.ipc.open_stream(stream).schema if self._is_arrow else pq.read_schema(stream)
        return Columns.of(schema, self.card_names, options, str(self.path))

    def labels(self, columns: Columns) -> Iterator[Record]:
        """Every row's label and name. Parquet gives them without the pictures."""
        wanted = [name for name in (columns.label, columns.name) if name]
        with self._open() as stream:
            if not self._is_arrow:
                file = pq.ParquetFile(stream)
                for group in range(file.num_row_groups):
                    for batch in file.iter_batches(4096, [group], wanted, use_threads=False):
                        yield from batch.to_pylist()
                return
            for batch in pa.ipc.open_stream(stream):
                for start in range(0, len(batch), PHOTOS_PER_BATCH):
                    yield from batch.slice(start, PHOTOS_PER_BATCH).to_pylist()

    def records(self, rows: NDArray[np.intp]) -> Iterator[Record]:
        """The given rows, which ascend."""
        with self._open() as stream:
            for start, batch in self._batches(stream, rows):
                for row in between(rows, start, start + len(batch)):
                    yield batch.slice(row, 1).to_pylist()[0]
                if start + len(batch) > rows[-1]:
                    return

    def _batches(self, stream: IO[bytes], rows: NDArray[np.intp]) -> Iterator[tuple[int, pa.RecordBatch]]:
        start = 0
        if self._is_arrow:
            for batch in pa.ipc.open_stream(stream):
                yield start, batch
                start += len(batch)
            return
        # Buffered, because some writers put a whole file into one row group.
        file = pq.ParquetFile(stream, buffer_size=READ_BYTES, pre_buffer=False)
        for group in range(file.num_row_groups):
            stop = start + file.metadata.row_group(group).num_rows
            if len(between(rows, start, stop)):
                for batch in file.iter_batches(PHOTOS_PER_BATCH, [group], use_threads=False):
                    yield start, batch
                    start += len(batch)
            start = stop

    @property
    def _is_arrow(self) -> bool:
        return str(self.path).endswith(".arrow")

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            if isinstance(self.path, Path):
                with self.path.open("rb") as stream:
                    yield stream
            else:
                from huggingface_hub import HfFileSystem

                from apt_bench.runtime.hub_errors import hub_errors

                # Reading ahead would fetch the pictures that lie between the labels.
                with hub_errors(self.repository), HfFileSystem().open(self.path, cache_type="none") as remote:
                    yield remote
        except (pa.ArrowInvalid, OSError) as error:
            # Arrow reports damaged data as a bare OSError; a failing disk has an error number.
            if isinstance(error, OSError) and error.errno and not isinstance(error, FileNotFoundError):
                raise
            raise InputError(f"{self.path} is missing or damaged ({error}). Get it again.") from None


@dataclass(frozen=True)
class LoadedDataset:
    """A `datasets.Dataset`, read as it is stored: without its transform, and without decoding."""

    dataset: datasets.Dataset
    path: str
    folder: Path

    def columns(self, options: PhotoOptions) -> Columns:
        return Columns.of(self.dataset.features.arrow_schema, {}, options, self.path)

    def labels(self, columns: Columns) -> Iterator[Record]:
        import pyarrow.compute as pc

        for table in self.dataset.with_format("arrow").iter(256):
            wanted = {
                name: table[name] for name in (columns.label, columns.name) if name in table.column_names
            }
            if columns.name and columns.name not in wanted:
                paths = pc.struct_field(table[columns.picture], "path")
                wanted[columns.picture] = pc.make_struct(paths, field_names=["path"])
            yield from pa.table(wanted).to_pylist()

    def records(self, rows: NDArray[np.intp]) -> Iterator[Record]:
        stored = self.dataset.with_format("arrow")
        return (stored[int(row)].to_pylist()[0] for row in rows)


Part = DataFile | LoadedDataset


def _class_names(schema: pa.Schema) -> dict[str, Sequence[str]]:
    if not schema.metadata:
        return {}
    import datasets

    features = datasets.Features.from_arrow_schema(schema)
    return {column: kind.names for column, kind in features.items() if isinstance(kind, datasets.ClassLabel)}


def between(rows: NDArray[np.intp], start: int, stop: int) -> NDArray[np.intp]:
    """The ascending `rows` in [start, stop), counted from `start`."""
    first, last = np.searchsorted(rows, (start, stop))
    return rows[first:last] - start


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _best(
    columns: Sequence[str], usual: Sequence[str], chosen: str | None = None, fitting: Sequence[str] = ()
) -> str | None:
    """The chosen column. Without a choice, one with a usual name, else the only one of a fitting type."""
    if found := find_named(columns, chosen, usual):
        return columns[found[0]]
    return fitting[0] if chosen is None and len(fitting) == 1 else None


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    single = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return single or (folder / "dataset_dict.json").is_file()


def saved_parts(folder: Path, split: str | None) -> list[LoadedDataset]:
    import datasets

    try:
        saved = datasets.load_from_disk(str(folder.resolve()))
    except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder} is not a complete saved dataset ({error}). Save it again.") from None
    return loaded_parts(saved, split, str(folder), folder)


def loaded_parts(dataset: Any, split: str | None, place: str, folder: Path = Path()) -> list[LoadedDataset]:
    """Of a `Dataset` or a `DatasetDict`."""
    if isinstance(dataset, dict):
        dataset = dataset[_pick_split([*map(str, dataset)], split, place)]
    elif split is not None and split != str(dataset.split):
        raise NoSuchSplit(f"{place} holds a single split. Leave out --split.")
    return [LoadedDataset(dataset, place, folder)]


def folder_files(folder: Path, split: str | None) -> list[DataFile]:
    # Absolute, because `datasets` takes a folder called `parquet` for its own loader.
    return _resolve(str(folder.resolve()), split)


def pin_repository(repository: str) -> tuple[str, list[str]]:
    """The present commit of `OWNER/NAME[@REVISION]`, and its files."""
    from huggingface_hub import HfApi

    from apt_bench.runtime.hub_errors import hub_errors

    name, _, revision = repository.partition("@")
    with hub_errors(repository):
        info = HfApi().dataset_info(name, revision=revision or None, timeout=30)
        if info.gated:
            # The gate refuses a request for any file but the card. `datasets` would drop the reason.
            HfApi().file_exists(name, ".huggingface.yaml", repo_type="dataset", revision=info.sha)
    return str(info.sha), [sibling.rfilename for sibling in info.siblings or ()]


def repository_files(repository: str, commit: str, split: str | None) -> list[DataFile]:
    name = repository.partition("@")[0]
    note(f"Reading the labels of {name} at commit {commit}.")
    return _resolve(f"hf://datasets/{name}", split, repository, commit)


def _resolve(
    path: str, choice: str | None, repository: str = "", commit: str | None = None
) -> list[DataFile]:
    """`datasets` applies the card and its naming rules. We read the files, since its cache can be stale."""
    import datasets
    from yaml import YAMLError

    from apt_bench.runtime.hub_errors import hub_errors

    place = repository or path
    config, _, split = (choice or "").rpartition("/")
    try:
        with hub_errors(place):
            builder = datasets.load_dataset_builder(path, config or None, revision=commit)
    except (ValueError, RuntimeError, FileNotFoundError, YAMLError) as error:
        reason = " ".join(str(error).partition("Example of usage")[0].split()).rstrip(".")
        remedy = "Pass --split CONFIG/SPLIT." if "config" in reason.lower() else "Check its card and files."
        raise InputError(f"`datasets` cannot open {place}: {reason}. {remedy}") from None
    if builder.name == "cache":  # its fallback after any failure, of any revision
        raise EnvironmentFailure(f"Could not read {place} from the Hub. Run the same command again later.")
    splits = {str(name): paths for name, paths in builder.config.data_files.items()}
    paths = splits[_pick_split(splits, split or None, place)]
    if not all(file.endswith((".parquet", ".arrow")) for file in paths):
        raise InputError(
            f"{place} is not stored as parquet or arrow. Unpack its photos into a folder and pass that."
        )
    names = _class_names(builder.info.features.arrow_schema) if builder.info.features else {}
    return [DataFile(file if repository else Path(file), names, repository) for file in paths]


def _pick_split(splits: Collection[str], wanted: str | None, place: str) -> str:
    if wanted is None and len(splits) == 1:
        return next(iter(splits))
    for split in (wanted,) if wanted else DEFAULT_SPLITS:
        if split in splits:
            if wanted is None:
                note(f"Using the {split} split of {place}; --split chooses another.")
            return split
    problem = f"no split called {wanted!r}" if wanted else "several splits"
    raise NoSuchSplit(f"{place} has {problem}. Pass --split with one of: {', '.join(splits)}.")


@dataclass
class Index:
    """A few numbers for each row, and no picture."""

    spans: list[tuple[Part, Columns, int, int]] = field(default_factory=list)
    """Each file, with its first row and the row after its last."""
    texts: dict[str, int] = field(default_factory=dict)
    """A code for each distinct label."""
    codes: array[int] = field(default_factory=lambda: array("i"))
    """-1 for a row with no label."""
    random_keys: array[int] = field(default_factory=lambda: array("q"))
    named: bool = True
    """Whether every file declares class names."""


def open_files(
    files: Iterable[Part], classes: Classes, options: PhotoOptions, name: str, place: str
) -> PhotoSource:
    """The photos come in the order of the rows. Messages call the dataset `place`."""
    index = _index(files, classes, options)
    if not index.texts:
        raise NoSuchSplit(f"{place} has no labelled photos. Choose another split with --split.")
    # Declared names that are numbers come from numbered folders, which count from 0.
    usual_base = 0 if index.named else None
    labelling = resolve_labels(dict.fromkeys(index.texts, place), classes, options.label_base, usual_base)
    labels = np.array([*(labelling.indices[text] for text in index.texts), -1], np.int32)[index.codes]
    if unlabelled := np.count_nonzero(labels < 0):
        note(f"Rows of {place} that have no label are left out: {unlabelled:,}.")

    # Equal names have equal keys. The first keeps its name, so that a larger limit changes no id.
    random_keys = np.array(index.random_keys)
    repeated = np.ones(len(random_keys), bool)
    repeated[np.unique(random_keys, return_index=True)[1]] = False
    for repeat in np.flatnonzero(repeated):
        random_keys[repeat] = random_key(options.seed, f"~{repeat}")
    chosen, spans = choose(labels, random_keys, options), index.spans

    def stream() -> Iterator[Photo]:
        for file, columns, start, stop in spans:
            if len(rows := between(chosen, start, stop)):
                for row, record in zip(rows + start, file.records(rows), strict=True):
                    id_ = columns.name_in(record) or str(row)
                    # A name that already looks numbered is numbered too, or it could meet a repeat.
                    if repeated[row] or re.search(r"~\d+$", id_):
                        id_ += f"~{row}"
                    yield columns.photo(record, id_, int(labels[row]), file.folder)

    return PhotoSource(name, labelling.advice, len(chosen), stream)


def _index(files: Iterable[Part], classes: Classes, options: PhotoOptions) -> Index:
    index, labelled = Index(), 0
    for file in files:
        columns, start = file.columns(options), len(index.codes)
        names = columns.label_names and as_synsets(columns.label_names, classes)
        index.named &= bool(names)
        # Bare numbers are all needed, to see where they start.
        enough = options.limit if index.named and not options.per_class else None
        for record in file.labels(columns):
            text = _label_text(record[columns.label], names, file)
            index.random_keys.append(
                random_key(options.seed, columns.name_in(record) or str(len(index.codes)))
            )
            index.codes.append(-1 if text is None else index.texts.setdefault(text, len(index.texts)))
            labelled += text is not None
            if labelled == enough:
                break
        index.spans.append((file, columns, start, len(index.codes)))
        if labelled == enough:
            break
    return index


def _label_text(value: object, names: Sequence[str] | None, file: Part) -> str | None:
    if value in (None, -1, ""):  # test splits hide their labels as -1
        return None
    if not names or not isinstance(value, int):
        return str(value)
    if not 0 <= value < len(names):
        raise InputError(f"{file.path} has the label {value}, but names {len(names)} classes. Correct it.")
    return names[value]
