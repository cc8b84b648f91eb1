"""OpenCV's global settings, which are changed only while vmffl is using OpenCV.

`vmffl.devices` does not import this module, because the loss alone must not load OpenCV.
"""

from contextlib import ExitStack

import cv2
import torch

from vmffl.devices.threads import SharedChange, before_every_fork


def _limit_threads(undo: ExitStack) -> None:
    limit = torch.get_num_threads()
    threads = cv2.getNumThreads()
    if threads > limit:
        undo.callback(cv2.setNumThreads, threads)
        cv2.setNumThreads(limit)


def _hide_warnings(undo: ExitStack) -> None:
    level = cv2.utils.logging.getLogLevel()
    if level > cv2.utils.logging.LOG_LEVEL_ERROR:
        undo.callback(cv2.utils.logging.setLogLevel, level)
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)


def _stop_threads() -> None:
    """End OpenCV's worker threads, and leave its thread count as it is."""
    threads = cv2.getNumThreads()
    if threads > 1:
        cv2.setNumThreads(1)
        cv2.setNumThreads(threads)


before_every_fork(_stop_threads)

OPENCV_THREAD_LIMIT = SharedChange(_limit_threads)
"""Keeps OpenCV to as many threads as torch uses. By itself, OpenCV ignores OMP_NUM_THREADS."""

QUIET_OPENCV = SharedChange(_hide_warnings)
"""Keeps OpenCV from printing warnings."""
