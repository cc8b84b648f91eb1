"""The 1:N metrics: searches in a gallery, and retrieval."""

from collections.abc import Sequence

import numpy as np

from vmffl.evaluation import catalogue
from vmffl.evaluation.averaging import add_means
from vmffl.evaluation.figures import SearchFigures
from vmffl.evaluation.result import Result
from vmffl.evaluation.scorer import Scorer
from vmffl.metrics import SearchScores

_LAST_RANK_OF_CMC = 100


def measure_searches(result: Result, scorer: Scorer) -> None:
    """Add each search's closed-set and open-set identification rates, and their means."""
    searches = [scorer.search(search) for search in result.benchmark.searches]
    result.figures["searches"] = [_search_figures(search, result.benchmark.ranks) for search in searches]
    add_means(result.figures, result.figures["searches"])
    if result.details is not None:
        smallest_gallery = min(len(search.gallery) for search in result.benchmark.searches)
        ranks = range(1, min(_LAST_RANK_OF_CMC, smallest_gallery) + 1)
        curves = [[search.rank_accuracy(rank) for rank in ranks] for search in searches]
        result.details.cmc = np.mean(curves, axis=0)


def measure_retrieval(result: Result, scorer: Scorer) -> None:
    """Add MAP@R and Recall@K."""
    *recalls, map_at_r = scorer.retrieval(catalogue.RECALL_RANKS).tolist()
    catalogue.store(result.figures, catalogue.MAP_AT_R, map_at_r)
    for rank, recall in zip(catalogue.RECALL_RANKS, recalls, strict=True):
        catalogue.store(result.figures, catalogue.recall_at(rank), recall)


def _search_figures(search: SearchScores, ranks: Sequence[int]) -> SearchFigures:
    figures = SearchFigures()
    for rank in ranks:
        catalogue.store(figures, catalogue.accuracy_at_rank(rank), search.rank_accuracy(rank))
    for far in catalogue.SEARCH_FARS:
        catalogue.store(figures, catalogue.dir_at(far), search.dir_at_far(far))
    figures["known_probes"] = len(search.mate_ranks)
    figures["unknown_probes"] = len(search.stranger_scores)
    return figures
