"""One module a benchmark. Each turns its list files into faces, templates, comparisons and folds."""

from collections.abc import Callable

from vmffl.benchmarks import blufr, cacd, cfp, folder, ijb, ijba, lfw, lfw_variants, pack, pairs, ytf
from vmffl.benchmarks.description import AllPairs, Benchmark, Pairs, Search, all_pairs_of
from vmffl.benchmarks.place import Place

__all__ = ["READERS", "SUBSETS", "AllPairs", "Benchmark", "Pairs", "Place", "Search", "all_pairs_of"]

READERS: dict[str, Callable[[Place], Benchmark]] = {
    "lfw": lfw.read,
    "blufr": blufr.read,
    "ytf": ytf.read,
    "cacd": cacd.read,
    "calfw": lfw_variants.read_calfw,
    "cplfw": lfw_variants.read_cplfw,
    "ijba": ijba.read,
    "ijbb": ijb.read_ijbb,
    "ijbc": ijb.read_ijbc,
    "cfp": cfp.read,
    "bin": pack.read,
    "pairs": pairs.read,
    "folder": folder.read,
}
SUBSETS = {
    "lfw": ("view2", "view1"),
    "ytf": ("original", "corrected"),
    "cfp": ("fp", "ff"),
    **dict.fromkeys(("ijba", "ijbb", "ijbc"), ("verification", "identification")),
}
