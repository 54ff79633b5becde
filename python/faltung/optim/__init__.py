"""Optimisers and learning-rate schedules."""

from faltung.optim import lr_scheduler, swa_utils
from faltung.optim._adam import Adam, AdamW
from faltung.optim._adaptive import Adadelta, Adagrad, RMSprop
from faltung.optim._sgd import SGD
from faltung.optim.optimizer import Optimizer

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "lr_scheduler",
    "swa_utils",
]
