"""The command `serve` and its flags."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar, cast

import typer

from fuseline.backends import installation
from fuseline.config import rules
from fuseline.errors import ArgumentError

T = TypeVar("T")


def _number(flag: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a number that it takes", param_hint=flag) from None


def _int_or_float(text: str) -> float:
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def _pairs(flag: str, parse: Callable[[str], T], texts: list[str] | None) -> dict[str, T]:
    if wrong := [text for text in texts or () if "=" not in text]:
        raise typer.BadParameter(f"{wrong[0]!r} is not a name, = and a number", param_hint=flag)
    return {name: _number(flag, parse, value) for name, _, value in (text.rpartition("=") for text in texts or ())}


def _bytes(flag: str, text: str) -> int:
    try:
        return cast(int, rules.BYTES.parse(text))
    except (ValueError, KeyError):
        raise typer.BadParameter(f"{text!r} is not {rules.BYTES.expected}", param_hint=flag) from None


def serve(
    model: Annotated[str, typer.Argument(help="An ONNX file, module:function or file.py:function.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    address: Annotated[str, typer.Option(help="Where to listen.")] = "127.0.0.1",
    name: Annotated[str | None, typer.Option(help="In paths. Without it, the file's or the function's.")] = None,
    token_file: Annotated[
        Path | None, typer.Option(help="Holds the bearer token. Without it, FUSELINE_SERVE_TOKEN does.")
    ] = None,
    no_token: Annotated[bool, typer.Option("--no-token", help="Let anyone who reaches the address use it.")] = False,
    batched: Annotated[bool, typer.Option("--batched", help="Join requests along their first axis.")] = False,
    buckets: Annotated[
        str | None, typer.Option(metavar="16,32,...", help="Batch, and pad a named axis to the next of these sizes.")
    ] = None,
    pad_axis: Annotated[str | None, typer.Option(metavar="AXIS", help="If the inputs have several.")] = None,
    pad_with: Annotated[list[str] | None, typer.Option(metavar="INPUT=VALUE", help="In place of 0.")] = None,
    size: Annotated[
        list[str] | None, typer.Option(metavar="AXIS=SIZE", help="For the requests that are made up at start-up.")
    ] = None,
    max_batch: Annotated[int | None, typer.Option(min=1, help="The most rows in a batch.")] = None,
    device: Annotated[
        list[str] | None, typer.Option(help="A worker's device. It may be given several times. Without it, each GPU.")
    ] = None,
    engine: Annotated[str, typer.Option(help="local or ray.")] = "local",
    ray_address: Annotated[str | None, typer.Option(help="The cluster. Without it, a new local one.")] = None,
    timeout: Annotated[float, typer.Option(help="The most seconds that a request may take.")] = 30.0,
    max_queued: Annotated[int, typer.Option(min=1, help="Requests of each priority that may wait.")] = 1024,
    max_body: Annotated[str, typer.Option(metavar="SIZE", help="Of one request.")] = "64MiB",
    max_buffered: Annotated[str, typer.Option(metavar="SIZE", help="Of all requests.")] = "1GiB",
) -> None:
    """Serve a model over HTTP with the Open Inference Protocol, until SIGTERM or Ctrl-C."""
    if missing := [module for module in ("uvicorn", "httptools", "orjson") if not installation.installed(module)]:
        raise ArgumentError(f"serving needs {missing[0]}, from {installation.extra('serve')}")
    from fuseline.jobs import Service
    from fuseline.serving import _access, _app, _model, _server, _signature, _target

    target, token = _target.Target.named_by(model), _access.read_token(token_file)
    sizes = [_number("--buckets", int, text) for text in buckets.split(",")] if buckets is not None else []
    batching = _signature.Batching.asked_for(batched, sizes, pad_axis, _pairs("--pad-with", _int_or_float, pad_with))
    axes = _pairs("--size", int, size)
    _server.serve(
        target.name if name is None else name,
        lambda: Service(engine, address=ray_address, devices=device, max_queued=max_queued, when_full="refuse"),
        lambda service: _model.Model(service, target, batching, axes, max_batch),
        _app.Limits(_bytes("--max-body", max_body), _bytes("--max-buffered", max_buffered), timeout),
        address=address,
        port=port,
        token=token,
        anyone=no_token,
    )
