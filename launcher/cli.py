"""The command line. Commands import what they need when they run, so that `status` starts at once."""

from __future__ import annotations

import functools
import json
import sys
from typing import Any

import click

from swaprt.errors import SwaprtError, UsageError
from swaprt_launcher import pipeline_flags

_SCRIPT = {"allow_interspersed_args": False}  # whatever follows the script is the script's
_job = click.option("--job", help="The job's name. Not needed while only one runs on this host.")
_module = click.option("-m", "--module", is_flag=True, help="SCRIPT is a module's name, as with python -m.")


def _flag(name: str, *aliases: str, **settings: Any) -> Any:
    """An option that also takes torchrun's spelling with underscores."""
    names = [spelling for n in (name, *aliases) for spelling in dict.fromkeys((n, "--" + n[2:].replace("-", "_")))]
    return click.option(*names, name[2:].replace("-", "_"), **settings)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="swaprt")
def cli() -> None:
    """Pipeline-parallel training for unmodified PyTorch models."""


def _all(*decorators: Any) -> Any:
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


_pipeline = _all(*(_flag(f"--{name}", **settings) for name, settings in pipeline_flags.FLAGS.items()))
_launching = _all(
    _flag(
        "--nproc", "--nproc-per-node", default="auto", help="Processes on this host. Default: one for each GPU, or 1."
    ),
    _flag("--share-gpus", is_flag=True, help="Allow more processes than GPUs. It is slow: use it to try a job out."),
    _flag("--name", help="A name for the job, for --job."),
    _flag("--timeout", type=float, default=1800.0, show_default=True, help="Seconds until a stuck rank ends the job."),
    _flag(
        "--grace", type=float, default=5.0, show_default=True, help="Seconds that workers get to exit after SIGTERM."
    ),
    _flag("--max-restarts", type=click.IntRange(min=0), default=0, help="How often to start again after a failure."),
    _flag("--min-nproc", type=click.IntRange(min=1), help="Start again without a killed worker, down to this many."),
    _flag("--nnodes", default="1", help="The number of hosts."),
    _flag("--node-rank", type=click.IntRange(min=0), help="This host's number, from 0."),
    _flag("--master-addr", help="The address of host 0."),
    _flag(
        "--master-port",
        type=click.IntRange(0, 65535),
        help="Its port. Default: a free one, or 29500 with several hosts.",
    ),
    _flag("--rdzv-endpoint", help="HOST[:PORT], in place of the last three. Hosts are numbered as they join."),
    _flag("--rdzv-id", help="The job's name, as torchrun spells it."),
    _flag(
        "--rdzv-backend",
        type=click.Choice(["c10d", "static"]),
        expose_value=False,
        help="Accepted for torchrun's sake.",
    ),
    _flag(
        "--standalone", is_flag=True, expose_value=False, help="Accepted for torchrun's sake: one host is the default."
    ),
    _flag("--join-timeout", type=float, default=600.0, show_default=True, help="Seconds to wait for the other hosts."),
    _flag("--key-file", help="A file with the secret that the hosts share. Default: $SWAPRT_KEY or ~/.swaprt/key."),
    _module,
    click.argument("script"),
    click.argument("args", nargs=-1, type=click.UNPROCESSED),
)


def _start(options: dict[str, Any]) -> None:
    from swaprt_launcher.options import Options

    checked = Options.parse(**options)
    from swaprt_launcher import launch

    sys.exit(launch.run(checked))


@cli.command("run", context_settings=_SCRIPT)
@_launching
@_pipeline
def run_unchanged(**options: Any) -> None:
    """Run SCRIPT, or any command that trains in one process, with its model split over the GPUs."""
    pipeline = pipeline_flags.take(options)
    _start(options | {"pipeline": pipeline})


@cli.command(context_settings=_SCRIPT)
@_launching
def launch(**options: Any) -> None:
    """Run SCRIPT, which uses swaprt, in one process for each GPU, or in CPU processes."""
    _start(options)


@cli.command(context_settings=_SCRIPT)
@_flag("--nproc", "--nproc-per-node", type=click.IntRange(min=1), required=True, help="Devices on each host.")
@_flag("--nnodes", type=click.IntRange(min=1), default=1, help="The number of hosts.")
@_flag("--memory", default="80GiB", show_default=True, help="Each device's memory.")
@_flag("--flops", default="300T", show_default=True, help="The FLOP/s that a device sustains.")
@_flag("--memory-bandwidth", default="2TB", show_default=True, help="Bytes a second within a device.")
@_flag("--bandwidth", default="100GB", show_default=True, help="Bytes a second between devices on a host.")
@_flag("--network-bandwidth", default="12GB", show_default=True, help="Bytes a second between hosts.")
@_flag("--host-memory", help="Each host's memory. A job that would swap more is refused.")
@_flag("--swap-bandwidth", default="12GB", show_default=True, help="Bytes a second between a device and its host.")
@_flag("--host-bandwidth", default="48GB", show_default=True, help="The same for all of a host's devices together.")
@_flag("--disk-bandwidth", default="1GB", show_default=True, help="Bytes a second for what the host cannot pin.")
@_flag("--json", is_flag=True, help="Print the plan as JSON. The script's own output goes to stderr.")
@_pipeline
@_module
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def plan(**options: Any) -> None:
    """Print the plan for the model that SCRIPT trains, without training and without the devices."""
    from swaprt_launcher.preview import run

    pipeline = pipeline_flags.take(options)
    run(**options, pipeline=pipeline)


@cli.command()
@click.option("--nproc", type=click.IntRange(min=1), help="Processes. Default: one for each GPU, and at least 2.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object at the end.")
def doctor(nproc: int | None, as_json: bool) -> None:
    """Prove that this host's devices and links can train, move layers, swap and save."""
    from swaprt_launcher.doctor import run

    sys.exit(0 if run(nproc, as_json) else 1)


@cli.command()
@click.argument("checkpoint")
@click.argument("folder")
def export(checkpoint: str, folder: str) -> None:
    """Write the weights of CHECKPOINT to FOLDER as plain safetensors. It needs no ranks and no model code."""
    from swaprt.checkpoint.export import export_checkpoint
    from swaprt.support import arguments

    missing = export_checkpoint(arguments.path("CHECKPOINT", checkpoint), arguments.path("FOLDER", folder))
    click.echo(f"Wrote {folder}.")
    if missing:
        click.echo(
            f"The checkpoint was saved with frozen=False, so the export lacks {len(missing)} weights. Load it onto its "
            "base with load_state_dict(..., strict=False).",
            err=True,
        )


@cli.command()
@_job
@click.option("--json", "as_json", is_flag=True, help="Print JSON: with --watch, one object a line.")
@click.option("--watch", is_flag=True, help="Keep the view up to date until Ctrl-C.")
@click.option("--layers", is_flag=True, help="Add each layer's measured times.")
def status(job: str | None, as_json: bool, watch: bool, layers: bool) -> None:
    """Show a running job's step, speed and ranks."""
    from swaprt.control.client import connect
    from swaprt_launcher import status as view

    with connect(job) as client:
        if watch:
            view.watch(client, as_json, layers)
        else:
            click.echo(json.dumps(client.status()) if as_json else view.render(client.status(), layers))


@cli.command()
@_job
@click.option("--auto", is_flag=True, help="Forget all pins and plan afresh from measured times.")
@click.option("--drain", type=int, metavar="RANK", help="Move every layer off this rank.")
@click.option("--dry-run", is_flag=True, help="Only predict.")
@click.option("--timeout", type=float, default=600.0, show_default=True, help="Seconds to wait for the next step.")
@click.argument("moves", nargs=-1, metavar="[LAYER=RANK]...")
def reassign(job: str | None, moves: tuple[str, ...], **options: Any) -> None:
    """Move layers between the ranks of a running job. LAYER may be a glob."""
    from swaprt.control.client import connect

    placement = pipeline_flags.parse_moves(moves)
    with connect(job) as client:
        click.echo(client.reassign(placement, **options))


@cli.command()
@_job
@click.option("--steps", type=int, default=2, show_default=True)
@click.option("--timeout", type=float, default=600.0, show_default=True, help="Seconds to wait for them.")
@click.argument("output")
def trace(job: str | None, steps: int, timeout: float, output: str) -> None:
    """Write the next steps of all ranks to OUTPUT, for ui.perfetto.dev."""
    from swaprt.control.client import connect

    with connect(job) as client:
        client.trace(output, steps, timeout=timeout)
    click.echo(f"Wrote {output}. Open it at https://ui.perfetto.dev")


def main() -> None:
    try:
        cli(prog_name="swaprt", standalone_mode=False)
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        is_help = type(error).__name__ == "NoArgsIsHelpError"
        click.echo(error.format_message() if is_help else f"swaprt: {error.format_message()}", err=True)
        sys.exit(2)
    except SwaprtError as error:
        click.echo(f"swaprt: {error}", err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
