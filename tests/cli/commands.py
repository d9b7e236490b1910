"""The commands that take declared options: their options and their help, by name."""

from psgpu.cli import help_texts
from psgpu.config.job import JobConfig
from psgpu.config.predict_options import PredictConfig
from psgpu.config.score_options import ScoreConfig
from psgpu.config.server_options import ServerConfig

COMMANDS = {
    "train": (JobConfig, help_texts.TRAIN),
    "predict": (PredictConfig, help_texts.PREDICT),
    "serve": (ServerConfig, help_texts.SERVE),
    "score": (ScoreConfig, help_texts.SCORE),
}
