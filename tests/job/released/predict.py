"""Predict with the released `psgpu.load`. Arguments: CHECKPOINT MODEL DATA.csv PREDICTIONS.npy"""

import sys

import numpy as np
import pyarrow.csv

import psgpu

checkpoint, model, data, predictions = sys.argv[1:]
np.save(predictions, psgpu.load(checkpoint, model).predict(pyarrow.csv.read_csv(data)))
