"""Options, parameters and tables of `wsi embed`."""

from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema, field_validator

from wsi import limits
from wsi.declarations import REGION_EDIT_KINDS, Analysis, Column, Table, TileVectors, total
from wsi.parameters import TypeHint
from wsi.pipeline.options import RegionOptions, RegionParameters
from wsi.pipeline.tile_column_types import TILE_COLUMNS

TABLE_NAME = "embeddings"


class EmbeddingOptions(RegionOptions):
    encoder: Annotated[
        Any,
        WithJsonSchema({"type": "string"}),
        TypeHint("Location | Callable[[Array], Any] | None", "FILE.onnx|hf:OWNER/NAME"),
    ] = Field(
        None,
        description="Required: an ONNX file, a timm or transformers model as hf:OWNER/NAME, "
        "hf:OWNER/NAME@REVISION or a directory, or in Python a callable.",
    )
    allow_pickle: bool = Field(
        False,
        description="Load pytorch_model.bin, with PyTorch's restricted unpickler, if the model has "
        "no safetensors file.",
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto",
        description="Device to run the encoder on. auto uses every NVIDIA GPU, or else CPUs.",
    )
    batch_size: int = Field(32, ge=1, le=4096, description="Tiles per call of the encoder.")


class EmbeddingParameters(RegionParameters):
    tile_size: Annotated[int, TypeHint("int", "PX")] = Field(
        224, ge=8, le=limits.TILE_SIDE_PX, description="Side of a tile, in pixels at tile_mpp."
    )
    tile_mpp: Annotated[float, TypeHint("float", "UM")] = Field(
        0.5, description="Resolution of the tiles, in µm per pixel."
    )
    min_tissue: Annotated[float, TypeHint("float", "FRACTION")] = Field(
        0, ge=0, le=1, description="Tiles with a smaller fraction of tissue are skipped."
    )
    normalize: Annotated[
        Literal["macenko", "reinhard"] | None,
        TypeHint("Literal['macenko', 'reinhard'] | None", "macenko|reinhard"),
    ] = Field(None, description="Stain normalization for H&E, fitted once per slide.")

    @field_validator("tile_mpp")
    @classmethod
    def _validate_tile_mpp(cls, tile_mpp: float) -> float:
        from wsi.slides.slide import check_mpp

        return check_mpp(tile_mpp, ValueError)


ANALYSIS = Analysis(
    # `map_tiles` names a result after its function, and users' functions are often called "embed".
    name="embeddings",
    command="embed",
    summary="Compute a vector for each tile with an ONNX or Hugging Face encoder.",
    job=f"{__package__}.job:EmbeddingJob",
    parameters=EmbeddingParameters,
    options=EmbeddingOptions,
    flags=("tile_size", "tile_mpp", "min_tissue", "normalize"),
    measures={"n_embeddings": Column("int64", "Tiles that have an embedding.", total)},
    slide_measures={"encoder": Column("string", "Name of the encoder of the embeddings.")},
    edits=REGION_EDIT_KINDS,
    tables={
        TABLE_NAME: Table(
            {
                **TILE_COLUMNS,
                "value_0": Column("float", "First element of the vector; value_1 is the second."),
            },
            vectors=TileVectors(size="tile_size", mpp="tile_mpp", encoder="encoder"),
        )
    },
    headline=("n_embeddings",),
    order=6,
)
