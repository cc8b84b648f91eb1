"""Mixed searches, in which one side was embedded by a teacher and the other by its student."""

import logging
from dataclasses import replace

from vmffl.embeddings.file import Embeddings
from vmffl.embeddings.scoring import Rule
from vmffl.errors import InputError

logger = logging.getLogger(__name__)


def are_teacher_and_student(first: Embeddings, second: Embeddings) -> bool:
    """Return whether two different models made these, of which one was distilled from the other."""
    if first.is_comparable_with(second):
        return False
    return first.is_from_student_of(second) or second.is_from_student_of(first)


def mixed_rule(rule: Rule, probes: Embeddings, enrolled: Embeddings) -> Rule:
    """Return the rule for a mixed search, given that of the probes' model.

    Each model has a κ of its own kind, and a likelihood ratio that was fitted on its own scores alone. So the
    score is the cosine, and there is no ratio. The 1:1 threshold is the teacher's.
    """
    if rule.score != "cosine":
        problem = f"the {rule.score} score cannot compare a teacher's embeddings with its student's"
        if rule.is_given:
            raise InputError(f"{problem}. Use the cosine score, with a cosine threshold")
        logger.warning(f"{problem}, so the cosine is used")
        rule = replace(rule, score="cosine", threshold=None, origin=None)
    rule = replace(rule, pooling="mean", ratio=None)
    if rule.is_given or not probes.is_from_student_of(enrolled):
        return rule
    teachers = rule.teacher_threshold
    if teachers is None:
        return replace(rule, threshold=None, origin=None)
    return replace(rule, threshold=teachers.value, origin=f"the teacher's: {teachers.origin}")
