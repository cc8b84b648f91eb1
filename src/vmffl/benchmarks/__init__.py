"""Each benchmark is a module that turns its list files into faces, templates, comparisons and folds."""

from collections.abc import Callable, Sequence

from vmffl.align import Face
from vmffl.benchmarks import (
    blufr,
    cacd,
    cfp,
    folder,
    ijb,
    ijba,
    lfw,
    lfw_variants,
    pack,
    pairs,
    retrieval,
    rfw,
    tinyface,
    ytf,
)
from vmffl.benchmarks.comparisons import AllPairs, Pairs, Search
from vmffl.benchmarks.description import Benchmark, all_pairs_of
from vmffl.benchmarks.location import Location
from vmffl.benchmarks.metric import Metric, Scoring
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
    "Place",
    "Scoring",
    "Search",
    "all_pairs_of",
    "register_benchmark",
]

Place = Location  # An older name, which programs may still use.
READERS: Registry[Benchmark] = Registry("benchmark", supplied=1)
SUBSETS: dict[str, tuple[str, ...]] = {}


def register_benchmark(name: str, subsets: Sequence[str] = ()) -> Callable[[Function], Function]:
    """Register `read(location: Location, **options) -> Benchmark`. `subsets` are what `--subset` may be."""
    register = READERS.register(name)

    def decorator(function: Function) -> Function:
        register(function)
        if subsets:
            SUBSETS[name] = tuple(subsets)
        else:
            SUBSETS.pop(name, None)  # Those of a benchmark that this one replaces.
        return function

    return decorator


_IJB_SUBSETS = ("verification", "identification")
register_benchmark("lfw", ("view2", "view1", "corrected"))(lfw.read)
register_benchmark("blufr")(blufr.read)
register_benchmark("ytf", ("original", "corrected"))(ytf.read)
register_benchmark("cacd")(cacd.read)
register_benchmark("calfw")(lfw_variants.read_calfw)
register_benchmark("cplfw")(lfw_variants.read_cplfw)
register_benchmark("ijba", _IJB_SUBSETS)(ijba.read)
register_benchmark("ijbb", _IJB_SUBSETS)(ijb.read_ijbb)
register_benchmark("ijbc", _IJB_SUBSETS)(ijb.read_ijbc)
register_benchmark("cfp", ("fp", "ff"))(cfp.read)
register_benchmark("tinyface")(tinyface.read)
register_benchmark("rfw", [group.lower() for group in rfw.GROUPS])(rfw.read)
register_benchmark("bin")(pack.read)
register_benchmark("pairs")(pairs.read)
register_benchmark("folder")(folder.read)
register_benchmark("retrieval")(retrieval.read)
READERS.mark_as_built_in(replaceable=["tinyface", "rfw"])
