import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from vlnse.base.terminal import print_json
from vlnse.cli.options import AsJson


def command(
    out: Annotated[Path, Option(help="Where to leave the demo's files.")] = Path("vlnse-demo"),
    as_json: AsJson = False,
) -> None:
    """Run the whole pipeline on generated houses, in a minute or two. Nothing is downloaded."""
    import torch

    from vlnse.demo.pipeline import SYNTHETIC, run_demo, things_to_try
    from vlnse.world.metrics import print_metrics

    torch.set_num_threads(1)  # a model this small gains nothing from more
    results = run_demo(out)
    if as_json:
        print_json(results)
        return
    print()
    print_metrics(results)
    print(f"\nWith the instructions shuffled, success is {results['shuffled_sr']:.1f}%.\n{SYNTHETIC}")
    print(f"\nThe files are in {out}. With {Path(sys.executable).parent} on your PATH, try:")
    for line in things_to_try(out):
        print(f"  {line}")
