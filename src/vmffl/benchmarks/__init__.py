"""Benchmark readers, and the classes that describe a benchmark.

A reader turns a benchmark's list files into a `Benchmark`: its faces, templates, comparisons and folds. Add
your own reader with `register_benchmark`.
"""

from collections.abc import Callable, Sequence

from vmffl.align import Face
from vmffl.benchmarks import blufr, cacd, cfp, folder, ijb, ijba, lfw, pack, pairs, rfw, tinyface, ytf
from vmffl.benchmarks.description import AllPairs, Benchmark, Metric, Pairs, Scoring, Search, all_pairs_of
from vmffl.benchmarks.location import Location
from vmffl.registry import Function, Registry

__all__ = [
    "READERS",
    "SUBSETS",
    "AllPairs",
    "Benchmark",
    "Face",
    "Location",
    "Metric",
    "Pairs",
    "Scoring",
    "Search",
    "all_pairs_of",
    "register_benchmark",
]

READERS: Registry[Benchmark] = Registry("benchmark", supplied=1)
"""The reader function of each registered benchmark, by name."""
SUBSETS: dict[str, tuple[str, ...]] = {}
"""The values that `subset` accepts, for each benchmark that has subsets."""


def register_benchmark(name: str, subsets: Sequence[str] = ()) -> Callable[[Function], Function]:
    """Return a decorator that registers a function as the reader of a benchmark.

    The function takes a `Location` and returns a `Benchmark`. Its other arguments are the benchmark's
    options, which are validated against their type annotations. Set them in the benchmark's entry in a
    config, or with `vmffl eval NAME KEY=VALUE`.

    Args:
        name: The name to use in `vmffl eval NAME` and in configs. The names of built-in benchmarks are
            reserved.
        subsets: The values that `subset` accepts. The reader gets the chosen value as `location.subset`.

    Returns:
        A decorator that registers the function and returns it unchanged.

    Raises:
        InputError: `name` is empty or reserved.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from vmffl.benchmarks import READERS, Benchmark, Face, Location, Pairs, register_benchmark
        >>> @register_benchmark("first_two")
        ... def first_two(location: Location, identities: int = 4) -> Benchmark:
        ...     folders = sorted(location.root.iterdir())[:identities]
        ...     faces = [Face(f"{folder.name}/{number}.jpg") for folder in folders for number in (1, 2)]
        ...     left, right = np.triu_indices(len(faces), 1)
        ...     pairs = Pairs(left, right, same=left // 2 == right // 2)
        ...     return Benchmark("First two", faces, location.root, folds=[pairs])
        >>> benchmark = READERS["first_two"](Location(Path("photos")), identities=3)
        >>> len(benchmark.faces), len(benchmark.folds[0])
        (6, 15)
    """
    register = READERS.register(name)

    def decorator(function: Function) -> Function:
        register(function)
        if subsets:
            SUBSETS[name] = tuple(subsets)
        else:
            SUBSETS.pop(name, None)  # Remove the subsets of a benchmark that this one replaces.
        return function

    return decorator


_IJB_SUBSETS = ("verification", "identification")
register_benchmark("lfw", ("view2", "view1", "corrected"))(lfw.read)
register_benchmark("blufr")(blufr.read)
register_benchmark("ytf", ("original", "corrected"))(ytf.read)
register_benchmark("cacd")(cacd.read)
register_benchmark("calfw")(lfw.read_calfw)
register_benchmark("cplfw")(lfw.read_cplfw)
register_benchmark("ijba", _IJB_SUBSETS)(ijba.read)
register_benchmark("ijbb", _IJB_SUBSETS)(ijb.read_ijbb)
register_benchmark("ijbc", _IJB_SUBSETS)(ijb.read_ijbc)
register_benchmark("cfp", ("fp", "ff"))(cfp.read)
register_benchmark("tinyface")(tinyface.read)
register_benchmark("rfw", [group.lower() for group in rfw.GROUPS])(rfw.read)
register_benchmark("bin")(pack.read)
register_benchmark("pairs")(pairs.read)
register_benchmark("folder")(folder.read)
register_benchmark("retrieval")(folder.read_retrieval)
register_benchmark("search")(folder.read_search)
READERS.mark_as_built_in()
