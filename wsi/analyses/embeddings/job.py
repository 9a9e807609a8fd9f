"""The job that encodes batches of tiles, and stores one vector per tile."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from wsi import limits, storage
from wsi.analyses.embeddings import encoders
from wsi.analyses.embeddings.declaration import TABLE_NAME
from wsi.analyses.embeddings.interface import Device, Network, check_vectors, generate_probe_images
from wsi.declarations import Analysis
from wsi.engine import gpus
from wsi.engine.parts import Part
from wsi.errors import RunStopped, UsageError, wrap_user_exceptions
from wsi.imaging.normalization import Normalizer
from wsi.io import parquet
from wsi.io.cohort import SlideInput
from wsi.pipeline import batching, tile_columns, tile_selection, tile_vectors
from wsi.pipeline.job import Job
from wsi.pipeline.scope import Region, Scope
from wsi.pipeline.tile_column_types import TILE_COLUMNS
from wsi.pipeline.work import Plan, Work
from wsi.slides.sampling import fit_slide_normalizer
from wsi.slides.slide import Slide
from wsi.slides.tiles import Tile, TileBatch
from wsi.study.records import Outcome, Record
from wsi.types import Array, Json

if TYPE_CHECKING:
    from wsi.report.slide import Page

_GPU_RESOURCES = {gpus.RESOURCE: 1.0}
_MAX_UPSAMPLING = 1.25
# Expanding vectors has a cost per column, so several parts are expanded together.
_CHUNK_BYTES = 32 * 2**20


class _SlideContext(NamedTuple):
    scope: Scope
    normalizer: Normalizer | None


class _WorkerState(NamedTuple):
    network: Network
    resources: dict[str, float] | None


class EmbeddingJob(Job):
    batch_size: int
    square_px = 3072

    def __init__(self, analysis: Analysis, options: Any, parameters: Any) -> None:
        super().__init__(analysis, options, parameters)
        self.size, self.mpp = parameters.tile_size, parameters.tile_mpp
        self.min_tissue, self.batch_size = parameters.min_tissue, options.batch_size
        with storage.use_storage_options(options.storage_options):
            self.encoder = encoders.resolve_encoder(options.encoder, options.allow_pickle)
            self.device = encoders.select_device(self.encoder, options)
            self.resources = _GPU_RESOURCES if self.device == "cuda" else None
            self.state_bytes = self.encoder.weight_bytes
            self._vector_length: int | None = None
            if callable(options.encoder):
                self.add_user_code("encoder", options.encoder)
            else:
                self.recipe["encoder"] = self.encoder.digest
                self._vector_length = self._probe_encoder()

    def _probe_encoder(self) -> int:
        """Return the vector length. Raise `UsageError` if the encoder fails on tiles of `size`."""
        try:
            network, images = self.encoder.load_network("cpu"), generate_probe_images(self.size)
            return _check_embeddings(network.run(network.preprocess(images)), len(images)).shape[1]
        except Exception as error:
            raise UsageError(self._describe_failure(error)) from error

    def _describe_failure(self, error: Exception) -> str:
        name = self.encoder.provenance["encoder"]
        return f"the encoder {name} cannot be used: {storage.describe_error(error)}"

    def validate_inputs(self, entry: SlideInput, slide: Slide) -> None:
        tile_selection.check_tile_inputs(entry, slide, self.p)
        tile_selection.check_tile_count(slide, self.size, self.mpp)

    def plan(self, entry: SlideInput, slide: Slide) -> Plan:
        scan_mpp = max(slide.require_pixel_size())
        tile_selection.check_tile_count(slide, self.size, self.mpp)
        scope = tile_selection.find_tile_scope(entry, slide, self.p)
        if reason := scope.tissue.rejection_reason:
            raise slide.make_error(reason)
        if scan_mpp > _MAX_UPSAMPLING * self.mpp:
            scope.warnings.append(
                f"its tiles were upsampled from {scan_mpp:.3g} to {self.mpp:g} µm per pixel"
            )
        normalizer = fit_slide_normalizer(slide, self.p.normalize, scope.tissue)
        return Plan(scope, scope.compute_mask(), _SlideContext(scope, normalizer))

    def setup(self) -> _WorkerState:
        device: Device = self.device or ("cpu" if self.encoder.find_cuda_problem() else "cuda")
        resources = _GPU_RESOURCES if device == "cuda" else None
        try:
            network = batching.call_function(resources, self.encoder.load_network, device)
        except Exception as error:
            # Every other slide would fail in the same way.
            raise RunStopped(f"on a worker, {self._describe_failure(error)}") from error
        return _WorkerState(network, resources)

    def map_task(self, tiles: Iterable[Tile]) -> Part:
        tiles = list(tiles)
        (scope, normalizer), (network, resources) = tiles[0].context, tiles[0].state

        def load_batch(batch: TileBatch) -> tuple[Any, int]:
            rgb = normalizer.apply(batch.rgb) if normalizer else batch.rgb
            with wrap_user_exceptions():
                return network.preprocess(rgb), len(batch)

        def encode_batch(images: Any, tile_count: int) -> Array:
            with wrap_user_exceptions():
                return _check_embeddings(network.run(images), tile_count)

        vectors = [
            batching.call_function(resources, encode_batch, *batch)
            for batch in batching.prefetch_batches(tiles, self.batch_size, load_batch)
        ]
        origins = np.array([tile.origin for tile in tiles])
        columns = tile_columns.build_tile_columns(
            scope, tiles[0].mask, self.mpp, origins, self.size
        )
        return {
            "vectors": tile_vectors.append_vectors(pa.table(columns), np.concatenate(vectors)),
            "origins": pa.table({"row": origins[:, 0], "column": origins[:, 1]}),
        }

    def reduce(self, work: Work, parts: Iterable[Part]) -> Outcome:
        scope = work.scope
        tile_counts: Counter[Region] = Counter()

        def count_tiles(part: Part) -> pa.Table:
            origins = np.column_stack(part["origins"].columns)
            members = tile_columns.find_region_tiles(scope, self.mpp, origins, self.size)
            tile_counts.update({region: int(mask.sum()) for region, mask in members.items()})
            tile_counts[scope.extent] += len(origins)
            return part["vectors"]

        def measure_region(region: Region) -> Json:
            return {"tissue_mm2": scope.area_mm2(region), "n_embeddings": tile_counts[region]}

        tables = parquet.concatenate_by_bytes(map(count_tiles, parts), _CHUNK_BYTES)
        chunks = map(tile_vectors.expand_vectors, tables)
        first_chunk = next(chunks, None) or self._build_empty_table()
        parquet.write_table(
            work.file(f"{TABLE_NAME}.parquet"),
            first_chunk.schema,
            chain([first_chunk], chunks),
            work.provenance | self.encoder.provenance,
        )
        outcome = work.outcome(measure_region)
        name = self.encoder.provenance["encoder"]
        return outcome.with_changes(measures=outcome.measures | {"encoder": name})

    def _build_empty_table(self) -> pa.Table:
        """Return the table of a slide without tiles, with the same columns as the other slides."""
        length = self._vector_length or batching.call_function(self.resources, self._probe_encoder)
        vectors = np.empty((0, length), np.float32)
        table = parquet.build_schema(TILE_COLUMNS).empty_table()
        return tile_vectors.expand_vectors(tile_vectors.append_vectors(table, vectors))

    def page(self, work: Work, record: Record) -> Page:
        from wsi.report import slide_figures

        common_methods = slide_figures.describe_common_methods(
            record.with_changes(recipe=record.recipe | {"mpp": self.mpp})
        )
        tissue = f"at least {self.min_tissue:.0%} tissue" if self.min_tissue else "any tissue"
        method = self.p.normalize
        normalization = f"stain-normalized ({method.title()}) and " if method else ""
        methods = (
            f"{common_methods} Tiles of {self.size} px with {tissue} were {normalization}"
            f"encoded with {record.measures['encoder']}."
        )
        overview = slide_figures.build_overview_figure(work)
        return slide_figures.build_slide_page(work, overview, methods=methods)


def _check_embeddings(output: Any, image_count: int) -> Array:
    vectors = check_vectors(output, image_count)
    if (length := vectors.shape[1]) > limits.EMBEDDING_LENGTH:
        raise ValueError(
            f"it returned {length:,} values per tile, and the limit is "
            f"{limits.EMBEDDING_LENGTH:,}; pool its output"
        )
    return vectors
