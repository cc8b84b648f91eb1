"""Evaluating models on benchmarks. Start with `evaluate_model`."""

from vmffl.evaluation.config import BenchmarkSettings, EvaluationSettings, load_settings
from vmffl.evaluation.faces import open_benchmark
from vmffl.evaluation.metrics import evaluate
from vmffl.evaluation.result import Figures, Result
from vmffl.evaluation.run import evaluate_model, run_benchmark

__all__ = [
    "BenchmarkSettings",
    "EvaluationSettings",
    "Figures",
    "Result",
    "evaluate",
    "evaluate_model",
    "load_settings",
    "open_benchmark",
    "run_benchmark",
]
