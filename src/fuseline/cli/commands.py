"""The commands and their flags."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

import fuseline as fl
from fuseline.backends import platforms
from fuseline.backends.disk_cache import SUPPORT, DiskCache
from fuseline.cli import compare as comparing
from fuseline.cli.serve import serve
from fuseline.errors import ArgumentError
from fuseline.interop.programs import Program
from fuseline.interop.running import accelerated_paths, check_device, profile_script, run_script
from fuseline.profiling.units import readable_size

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
cache = typer.Typer()
app.add_typer(cache, name="cache")


@app.callback(invoke_without_command=True)
def main(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Run NumPy code as fused kernels, on a GPU or on none."""
    if version:
        print(f"fuseline {fl.__version__}")
        raise typer.Exit


def _destinations(paths: list[Path] | None) -> list[Path] | None:
    for path in paths or ():
        from fuseline.profiling.reports.files import check_destination

        try:
            check_destination(path)
        except (ValueError, OSError) as error:
            raise typer.BadParameter(str(error)) from None
    return paths


@app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
def run(
    script: Annotated[str, typer.Argument(help="A Python file, a folder or a zip file; or -m MODULE; or -c CODE.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed to the script.")] = None,
    accelerate: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Speed up this package too. It may be given several times.")
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also run it on NumPy, first, and compare the times and the results.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(help="auto, or a platform such as cuda, with an optional :index.")
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Print where the time went, on stderr.")] = False,
    profile_to: Annotated[
        list[Path] | None,
        typer.Option(callback=_destinations, help="Save a profile: a .html report, a .json trace or a .txt table."),
    ] = None,
) -> None:
    """Run an unchanged NumPy script. Flags for fuseline go before the script's name."""
    if compare and (profile or profile_to):
        raise typer.BadParameter("profiling would distort its times; run the two apart", param_hint="--compare")
    argv, packages = [script, *(arguments or ())], accelerate or []
    try:
        program = Program.named_by(argv)
    except ArgumentError as error:
        raise typer.BadParameter(str(error)) from None
    if device is not None:
        fl.configure(device=device)
    check_device()
    if compare:  # A wrong name is found before the run on NumPy.
        path = sys.path.copy()
        accelerated_paths(program, packages)
        sys.path[:] = path
    if profile or profile_to:
        sys.exit(profile_script(argv, packages, profile, profile_to or ()))
    sys.exit(comparing.compare(argv, packages) if compare else run_script(argv, packages))


app.command()(serve)


@app.command()
def devices(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    every: Annotated[bool, typer.Option("--all", help="List a card under every platform that reaches it.")] = False,
) -> None:
    """List the devices that fuseline can use. `auto` takes the first."""
    found = fl.devices(all=every)
    if as_json:
        print(json.dumps([dataclasses.asdict(info) for info in found], indent=2))
        return
    for info in found:
        units = f", {info.multiprocessors} {'multiprocessors' if platforms.is_gpu(info) else 'cores'}"
        details = f"{readable_size(info.total_memory)}{units if info.multiprocessors else ''}"
        print(f"{info!s:10}{info.name}, {details}{' (a software driver)' if info.kind == 'software' else ''}")


@app.command()
def doctor() -> None:
    """Run a kernel on each device, and say how to mend what is missing. The exit status is 1 if one is broken."""
    from fuseline.cli.doctor import doctor

    raise typer.Exit(0 if doctor() else 1)


@app.command()
def health(
    device: Annotated[str | None, typer.Argument(help="Such as cuda:0. Without it, each GPU and the CPU.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON; with --watch, a line each time.")] = False,
    probe: Annotated[bool, typer.Option("--probe", help="Also run a kernel and check its result.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Repeat until Ctrl-C.")] = False,
    interval: Annotated[float, typer.Option(help="Seconds between the rounds of --watch.")] = 2.0,
    serve: Annotated[int | None, typer.Option(metavar="PORT", help="Serve Prometheus metrics until Ctrl-C.")] = None,
    address: Annotated[str, typer.Option(help="Where --serve listens.")] = "127.0.0.1",
) -> None:
    """Say whether the devices are sound. The exit status is 0 for healthy, 1 warning, 2 critical, 3 unavailable."""
    from fuseline.cli.health import health

    raise typer.Exit(health(device, as_json, probe, watch, interval, serve, address))


@app.command()
def bench(
    device: Annotated[str | None, typer.Option(help="Such as cpu or cuda. Without it, the usual choice.")] = None,
    systems: Annotated[str | None, typer.Option(help="Names, with commas. Without it, all that are installed.")] = None,
    cases: Annotated[str | None, typer.Option(help="Programs, with commas. Without it, all.")] = None,
    scale: Annotated[str | None, typer.Option(help="The sizes: cpu or gpu. Without --device, the device too.")] = None,
    work: Annotated[float, typer.Option(help="Scale each program's work by this, such as 0.1 or 10.")] = 1.0,
    awkward: Annotated[bool, typer.Option("--awkward", help="Prime extents, in arrays at odd offsets.")] = False,
    dtype: Annotated[str, typer.Option(help="float32 or float64.")] = "float32",
    cold: Annotated[bool, typer.Option("--cold", help="Start with empty caches, and compare first calls.")] = False,
    seconds: Annotated[
        float | None, typer.Option(help="For each figure: 1 for array programs on a CPU, else 0.2.")
    ] = None,
    path: Annotated[Path | None, typer.Option("--json", help="Also write the figures to this file.")] = None,
) -> None:
    """Time array and loop programs on fuseline and its peers. The exit status is 1 if one fails or is wrong."""
    from fuseline.cli.bench.run import Options, bench

    raise typer.Exit(
        0 if bench(Options(device, scale, systems, cases, work, awkward, dtype, cold, seconds), path) else 1
    )


def _disk_cache() -> DiskCache:
    return DiskCache(fl.get_config().cache_dir, fl.get_config().disk_cache_limit)


@cache.callback(invoke_without_command=True)
def show_or_clear(context: typer.Context) -> None:
    """Show or clear the compiled kernels on disk."""
    if context.invoked_subcommand is None:
        info()


@cache.command()
def info() -> None:
    """Print where the cache is and how much it holds."""
    disk = _disk_cache()
    sizes, limit = [size for _, size in disk.entries()], fl.get_config().disk_cache_limit
    print(f"{disk.folder}: {len(sizes)} kernels, {readable_size(sum(sizes))} of {readable_size(limit)}")


@cache.command()
def clear() -> None:
    """Delete the compiled kernels. They are compiled again when they are needed."""
    disk = _disk_cache()
    before = len(disk.entries())
    disk.shrink(0)
    DiskCache(fl.get_config().cache_dir, 0, SUPPORT).shrink(0)
    if left := len(disk.entries()):
        sys.exit(f"fuseline: {left} of {before} kernels in {disk.folder} could not be deleted; check its permissions")
    print(f"Deleted {before} kernels from {disk.folder}")
