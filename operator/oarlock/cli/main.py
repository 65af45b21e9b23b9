"""The `oarlock` command. A subcommand is imported only when used, since most need an extra that workers lack."""

import importlib

import click

_COMMANDS = {
    "adapters": "Publish, promote and roll back the adapters of a catalog.",
    "cluster": "Start or stop a local cluster.",
    "demo": "Train, publish, serve and ask on a local cluster.",
    "explain": "Say why a resource is in the state that it is in.",
    "simulate": "Replay a trace through Oarlock's scheduler and its peers' policies.",
    "top": "Show GPUs, queues, jobs and serving pools, live.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        try:
            module = importlib.import_module(f"oarlock.cli.{cmd_name}")
        except ModuleNotFoundError as error:
            needs = (
                f"`oarlock {cmd_name}` needs {error.name}: install Oarlock with its extra, as in pip install '.[cli]'"
            )
            raise click.ClickException(needs) from error
        command: click.Command = getattr(module, cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([*_COMMANDS.items()])


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="oarlock")
def main() -> None:
    """Run PyTorch training and vLLM serving on one pool of GPUs in Kubernetes."""
