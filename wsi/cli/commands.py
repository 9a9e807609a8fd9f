"""The CLI commands. To shorten startup, options are built only for the invoked command."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer
from typer.core import TyperCommand, TyperGroup

import wsi
from wsi import startup
from wsi.cli import printing

if TYPE_CHECKING:
    from wsi.declarations import Analysis

type Command = Callable[..., None]
type FlagBuilder = Callable[[], dict[str, Any]]

# Plain aliases, because Typer inspects the Annotated metadata.
OutputOption = Annotated[str, Option("--out", "-o", metavar="OUT", help="The output path or URL.")]
OutputArgument = Annotated[str, Argument(metavar="OUT", help="An output directory.")]
SlideArgument = Annotated[str, Argument(metavar="SLIDE")]
SceneOption = Annotated[str | None, Option(metavar="NAME", help="The scene of a multi-scene file.")]
OmeVersionOption = Annotated[
    str, Option("--ome-version", metavar="0.4|0.5", help="QuPath reads 0.4.")
]
StorageOption = Annotated[
    list[str] | None,
    Option("--storage-option", metavar="KEY=VALUE", help="For object stores, such as anon=true."),
]

_COMMANDS: dict[str, tuple[Command, FlagBuilder]] = {}


class _PlainHelpOption:
    """A mixin that removes the type from ``--help``, which Typer shows as if it took a value."""

    def get_help_option(self, ctx: Any) -> Any:
        option = super().get_help_option(ctx)  # type: ignore[misc]
        option.metavar = ""
        return option


class _Command(_PlainHelpOption, TyperCommand):
    pass


class _Group(_PlainHelpOption, TyperGroup):
    pass


def build_app(arguments: Sequence[str]) -> Typer:
    """Build the Typer application for the command that `arguments` invoke."""
    invoked_name = arguments[0] if arguments else ""
    app = Typer(
        cls=_Group,
        help=wsi.__doc__,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    app.callback(invoke_without_command=True)(_print_version)
    commands = dict(_COMMANDS)
    if invoked_name not in (*commands, "--version"):
        from wsi import registry

        is_builtin = invoked_name in registry.get_commands(include_plugins=False)
        analyses = registry.get_commands(include_plugins=not is_builtin)
        commands = {
            name: _build_analysis_command(analysis) for name, analysis in analyses.items()
        } | commands
    for name, (function, build_flags) in commands.items():
        command = _add_flags(function, build_flags() if name == invoked_name else {})
        app.command(name, cls=_Command, help=function.__doc__)(command)
    return app


def _print_version(
    version: Annotated[bool, Option("--version", metavar="", help="Print the version.")] = False,
) -> None:
    if version:
        print(wsi.__version__)


def _add_flags(function: Command, flags: dict[str, Any]) -> Command:
    """Return `function` with `flags` as options. Only those that are set reach ``**options``."""

    def call_function(**values: Any) -> None:
        function(**{name: value for name, value in values.items() if value is not None})

    parameters = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind != parameter.VAR_KEYWORD
    ]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in flags.items()
    ]
    call_function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call_function.__annotations__ = {
        parameter.name: parameter.annotation for parameter in parameters
    }
    return call_function


def _build_analysis_command(analysis: Analysis) -> tuple[Command, FlagBuilder]:
    def run_analysis(
        inputs: Annotated[
            list[str],
            Argument(
                metavar="INPUT",
                help="Slides, images, directories, globs or manifests; paths or URLs.",
            ),
        ],
        out: OutputOption,
        **options: Any,
    ) -> None:
        with startup.pause_garbage_collection():
            from wsi.pipeline.launch import analyse

        printing.print_result(analyse(analysis, inputs, out, options))

    def build_flags() -> dict[str, Any]:
        from wsi.cli import options

        parameter_flags = options.build_flags(
            analysis.parameters, only=(*options.COMMON_FLAGS, *analysis.flags)
        )
        return parameter_flags | {"set": options.SET_FLAG} | options.build_flags(analysis.options)

    run_analysis.__doc__ = analysis.summary
    return run_analysis, build_flags


def _register_command(command_name: str, *option_names: str) -> Callable[[Command], None]:
    """Return a decorator that registers `command_name` with the analysis flags `option_names`."""

    def build_flags() -> dict[str, Any]:
        if not option_names:
            return {}
        from wsi import registry
        from wsi.cli import options

        models = [
            model
            # For a flag that several analyses define, the last model has priority.
            for analysis in reversed(registry.get_builtin_analyses().values())
            for model in (analysis.parameters, analysis.options)
        ]
        return options.build_flags(*models, only=option_names) | (
            {"set": options.SET_FLAG} if "set" in option_names else {}
        )

    def register_function(function: Command) -> None:
        _COMMANDS[command_name] = function, build_flags

    return register_function


def _parse_storage_options(assignments: list[str] | None) -> dict[str, Any] | None:
    if not assignments:
        return None
    from wsi.pipeline.options import StoreOptions

    return StoreOptions.parse({"storage_options": assignments}).storage_options


@_register_command("demo", "workers")
def _run_demo(out: OutputOption, **options: Any) -> None:
    """Run the analyses on generated slides."""
    printing.print_result(wsi.demo(out, **options))


@_register_command("info")
def _show_slide_info(
    slide: SlideArgument,
    as_json: Annotated[bool, Option("--json", metavar="", help="Print JSON.")] = False,
    scene: SceneOption = None,
    storage_options: StorageOption = None,
) -> None:
    """Print a slide's size, levels, pixel size and format."""
    opened_slide = wsi.open_slide(
        slide, scene=scene, storage_options=_parse_storage_options(storage_options)
    )
    print(json.dumps(opened_slide.info()) if as_json else printing.format_slide_info(opened_slide))


_RUN_OPTIONS = ("workers", "scheduler", "overwrite", "storage_options")


@_register_command(
    "train", "mpp", "model", "encoder", "set", "evidence", "layout", "tile", *_RUN_OPTIONS
)
def _train_model(
    stage: Annotated[
        str,
        Argument(metavar="nuclei|vessels|colors|angiogenesis|grade|compartments|encoder|stains"),
    ],
    labels: Annotated[
        list[str], Argument(metavar="LABELS", help="Tables, labelled images or output directories.")
    ],
    out: OutputOption,
    **options: Any,
) -> None:
    """Train a model on your own labels."""
    from wsi import storage
    from wsi.training.regression_check import describe_regression

    model = wsi.train(stage, labels, out, **options)  # type: ignore[arg-type]
    printing.print_result(model)
    # Repeat the warning, because the model card can scroll the first one off the screen.
    regression_warning = (
        "It scores worse than its base model. " if describe_regression(model.card) else ""
    )
    model_url = storage.redact_urls(out)
    print(
        f"\n{regression_warning}To use it, add --model {model_url}; "
        "and --overwrite, to replace earlier results."
    )


@_register_command("run", *_RUN_OPTIONS, "shard", "dry_run", "no_report", "group")
def _run_job_file(
    job: Annotated[str, Argument(metavar="JOB.toml")],
    detailed_exit_code: Annotated[
        bool,
        Option(
            "--detailed-exit-code",
            metavar="",
            help="Exit with 3 instead of 1 if slides failed and a retry would not help.",
        ),
    ] = False,
    **options: Any,
) -> None:
    """Run any command from a job file."""
    printing.print_result(wsi.run(job, **options), detailed_exit_code=detailed_exit_code)


@_register_command(
    "distances",
    *("from_", "to", "from_class", "to_class", "bin_um", "name", "slides", "set"),
    *(*_RUN_OPTIONS, "shard", "dry_run", "no_report", "group"),
)
def _measure_distances(out: OutputArgument, **options: Any) -> None:
    """Measure each object's signed distance to the nearest shape of another result."""
    from wsi.analyses.distances.api import measure_distances

    printing.print_result(measure_distances(out, **options))


@_register_command("status")
def _show_status(out: OutputArgument, storage_options: StorageOption = None) -> None:
    """Show the done, running, waiting and failed slides, and the remaining time."""
    printing.print_result(wsi.status(out, storage_options=_parse_storage_options(storage_options)))


@_register_command("view")
def _start_viewer(
    out: Annotated[str, Argument(metavar="OUT", help="An output directory, or a slide.")],
    port: Annotated[
        int | None,
        Option(metavar="N", help="0: any free port. Default: 8642, if free."),
    ] = None,
    browser: Annotated[bool, Option(metavar="", help="Open the URL in a browser.")] = True,
    slides: Annotated[
        list[str] | None,
        Option(
            metavar="INPUT",
            help="Add these slides, directories or manifests to the study first, to annotate "
            "them without running an analysis. Repeatable.",
        ),
    ] = None,
    scene: SceneOption = None,
    storage_options: StorageOption = None,
) -> None:
    """Start the browser viewer, to inspect, correct and validate results."""
    wsi.view(
        out,
        port=port,
        browser=browser,
        slides=slides,
        scene=scene,
        storage_options=_parse_storage_options(storage_options),
    )


@_register_command("review", "workers")
def _apply_corrections(
    out: OutputArgument,
    table: Annotated[
        str | None,
        Argument(
            metavar="TABLE",
            help="Columns: slide, core and score (3+4, benign, accept, reject, undo, ...).",
        ),
    ] = None,
    reviewer: Annotated[
        str | None, Option(metavar="NAME", help="The default is the login name.")
    ] = None,
    storage_options: StorageOption = None,
    **options: Any,
) -> None:
    """Apply spreadsheet and viewer corrections, and list the results that still need review."""
    options |= {"reviewer": reviewer, "storage_options": _parse_storage_options(storage_options)}
    printing.print_corrections(wsi.review(out, table, **options))


@_register_command("forget")
def _remove_slides(
    out: OutputArgument,
    slides: Annotated[list[str], Argument(metavar="SLIDE...", help="Slide names or paths.")],
    storage_options: StorageOption = None,
) -> None:
    """Remove slides from a study, and delete their results."""
    names = wsi.forget(out, slides, storage_options=_parse_storage_options(storage_options))
    print(f"forgotten: {', '.join(names)}")


@_register_command("export", "workers", "scheduler")
def _export_results(
    out: OutputArgument,
    format: Annotated[
        str,
        Option(
            "--format",
            metavar="FORMAT",
            help="html (the report as one file), geojson, csv, ome-zarr, anndata, spatialdata, "
            "trident or stamp.",
        ),
    ] = "geojson",
    gzip: Annotated[bool, Option(metavar="", help="Compress GeoJSON.")] = True,
    ome_version: OmeVersionOption = "0.4",
    storage_options: StorageOption = None,
    **options: Any,
) -> None:
    """Write results for QuPath, spreadsheets, image viewers and MIL tools."""
    options |= {"format": format, "gzip": gzip, "ome_version": ome_version}
    options["storage_options"] = _parse_storage_options(storage_options)
    printing.print_result(wsi.export(out, **options))


@_register_command("convert", "mpp", "workers")
def _convert_slide(
    slide: SlideArgument,
    out: OutputOption,
    scene: SceneOption = None,
    ome_version: OmeVersionOption = "0.4",
    overwrite: Annotated[
        bool, Option("--overwrite", metavar="", help="Replace an existing conversion.")
    ] = False,
    storage_options: StorageOption = None,
    **options: Any,
) -> None:
    """Write a slide as an OME-Zarr pyramid."""
    options |= {"scene": scene, "ome_version": ome_version, "overwrite": overwrite}
    options["storage_options"] = _parse_storage_options(storage_options)
    printing.print_result(wsi.convert(slide, out, **options))


@_register_command("precompile", "workers")
def _precompile_kernels(
    portable: Annotated[
        bool,
        Option(
            "--portable", metavar="", help="Compile for all common CPUs, for an image or a cluster."
        ),
    ] = False,
    **options: Any,
) -> None:
    """Compile all kernels into WSI_CACHE_DIR, ahead of their first use."""
    from wsi.jit.precompilation import precompile

    printing.print_result(precompile(portable=portable, **options))


@_register_command("parameters")
def _list_parameters(
    command: Annotated[
        list[str], Argument(metavar="COMMAND", help='Such as "mvd" or "train grade".')
    ],
) -> None:
    """List the parameters that --set accepts, with their defaults."""
    from wsi.cli.parameter_listing import describe_parameters

    for name, default, description in describe_parameters(" ".join(command)):
        print(f"{name} = {default}\n    {description}")
