"""Runs a range of seeds, on every core."""

from concurrent.futures import ProcessPoolExecutor

import click

from tests.simulation import simulate_all, try_seed


@click.command(help=__doc__)
@click.argument("first", type=click.IntRange(min=0))
@click.argument("last", type=click.IntRange(min=0))
@click.option("--every", type=click.IntRange(min=1), default=1, help="Take every nth seed.")
@click.option("--processes", type=click.IntRange(min=1), help="By default, one for each core.")
def main(first: int, last: int, every: int, processes: int | None) -> None:
    seeds, attempts, failed = range(first, last + 1, every), 0, []
    if len(seeds) == 1:  # In this process, for a whole traceback and for a debugger.
        click.echo(f"{simulate_all(first)} attempts, no fault")
        return
    with ProcessPoolExecutor(processes) as pool:
        for seed, (count, fault) in zip(seeds, pool.map(try_seed, seeds), strict=True):
            attempts += count
            if fault:
                failed.append(seed)
                click.echo(f"seed {seed}: {fault}")
    verdict = f"faults in seeds {failed}" if failed else "no fault"
    click.echo(f"{len(seeds)} seeds, {attempts} attempts, {verdict}")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
