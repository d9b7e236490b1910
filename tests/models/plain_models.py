"""The built-in models for one sample, written out as in their papers: no batch, no padding and no mask."""

from itertools import combinations

import torch
from torch.nn.functional import linear


def plain_logits(name, model, batch, row):
    """Return [targets]."""
    return FORMULAS[name](model, Sample(model.schema, batch, row))


class Sample:
    def __init__(self, schema, batch, row):
        self.schema = schema
        self.dense = batch.dense[row]
        self.tables = [list(table[row]) for table in batch.embeddings]
        self.pooled = [vector for table in self.tables for vector in table]
        self.keys = {name: list(own.embeddings[row, : own.lengths[row]]) for name, own in batch.sequences.items()}

    def query(self, sequence):
        return self.tables[sequence.table][sequence.query]

    def mean(self, sequence):
        keys = self.keys[sequence.name]
        return torch.stack(keys).mean(0) if keys else self.dense.new_zeros(sequence.width)

    def vectors(self, table):
        return self.tables[table] + [self.mean(own) for own in self.schema.sequences if own.table == table]

    def flat(self):
        return torch.cat([*(vector for table in range(len(self.tables)) for vector in self.vectors(table)), self.dense])


def affine(module, values):
    return linear(values, module.weight, module.bias)


def perceptron(layers, values):
    for layer in layers:
        values = affine(layer.linear, values)
        if not layer.last:
            values = values.relu()
    return values


def plus_on_first(logits, term):
    return torch.cat([logits[:1] + term, logits[1:]])


def wide(sample):
    return sum(vector[0] for table in range(len(sample.tables)) for vector in sample.vectors(table))


def lr(model, sample):
    return wide(sample) + model.weight @ sample.dense + model.bias


def dnn(model, sample):
    return perceptron(model.layers, sample.flat())


def wide_deep(model, sample):
    return plus_on_first(dnn(model, sample), wide(sample))


def deepfm(model, sample):
    pairs = [pair for table in range(len(sample.tables)) for pair in combinations(sample.vectors(table), 2)]
    return plus_on_first(wide_deep(model, sample), sum(one[1:] @ other[1:] for one, other in pairs))


def dcn_v2(model, sample):
    crossed = sample.flat()
    for cross in model.crosses:
        crossed = sample.flat() * affine(cross, crossed) + crossed
    return perceptron(model.layers, crossed)


def dlrm(model, sample):
    bottom = model.bottom(sample.dense)
    products = []
    for table, own in enumerate(bottom.split([table.width for table in sample.schema.tables])):
        products += [one @ other for one, other in combinations([own, *sample.vectors(table)], 2)]
    return perceptron(model.layers, torch.cat([bottom, torch.stack(products)]))


def attended(attention, sample, sequence):
    query = sample.query(sequence)
    keys = sample.keys[sequence.name]
    if not keys:
        return torch.zeros_like(query)
    weights = []
    for place, key in enumerate(keys):
        values = torch.cat([query, key, query * key])
        for layer in (attention.first, *attention.later):
            values = layer(values).relu()
        weights.append(attention.score(values).exp() / (len(keys) - place) ** attention.recency)
    return sum(weight * key for weight, key in zip(weights, keys, strict=True)) / sum(weights)


def din(model, sample):
    features = [*sample.pooled, sample.dense]
    for sequence, attention in zip(sample.schema.sequences, model.attentions, strict=True):
        interest = attended(attention, sample, sequence)
        features += [interest, interest * sample.query(sequence)]
    return perceptron(model.layers, torch.cat(features))


def transformed(block, tokens):
    heads = []
    projections = [projection(tokens).chunk(block.heads, 1) for projection in (block.query, block.key, block.value)]
    for query, key, value in zip(*projections, strict=True):
        heads.append((query @ key.T / key.shape[1] ** 0.5).softmax(1) @ value)
    mixed = block.norms[0](tokens + block.output(torch.cat(heads, 1)))
    return block.norms[1](mixed + block.perceptron(mixed))


def bst(model, sample):
    features = [sample.flat()]
    for sequence, encoder in zip(sample.schema.sequences, model.encoders, strict=True):
        tokens = torch.stack([sample.query(sequence), *reversed(sample.keys[sequence.name])])
        tokens = tokens + encoder.ages.weight[: len(tokens)]
        for block in encoder.blocks:
            tokens = transformed(block, tokens)
        features.append(tokens[0])
    return perceptron(model.layers, torch.cat(features))


def shared_input(model, sample):
    with_query = [own for own in sample.schema.sequences if own.query is not None]
    interests = [attended(module, sample, own) for module, own in zip(model.attentions, with_query, strict=True)]
    means = [sample.mean(own) for own in sample.schema.sequences if own.query is None]
    return torch.cat([*sample.pooled, sample.dense, *interests, *means])


def gated(gate, values, outputs):
    return affine(gate.linear, values).softmax(0) @ torch.stack(outputs)


def towers(levels, inputs):
    *hidden, last = levels
    outputs = [perceptron([level[target] for level in hidden], own) for target, own in enumerate(inputs)]
    return torch.cat([affine(head, own) for head, own in zip(last.heads, outputs, strict=True)])


def mmoe(model, sample):
    values = shared_input(model, sample)
    mixture, *later = model.levels
    outputs = [perceptron(expert, values) for expert in mixture.experts]
    return towers(later, [gated(gate, values, outputs) for gate in mixture.gates])


def ple(model, sample):
    shared = shared_input(model, sample)
    inputs = [shared for _ in sample.schema.targets]
    extractions = [level for level in model.levels if hasattr(level, "groups")]
    for level in extractions:
        of_shared = [perceptron([expert], shared) for expert in level.groups[-1]]
        of_each = [[perceptron([expert], own) for expert in level.groups[i]] for i, own in enumerate(inputs)]
        inputs = [gated(level.gates[i], own, of_each[i] + of_shared) for i, own in enumerate(inputs)]
        if level is not extractions[-1]:
            shared = gated(level.shared_gate, shared, [output for own in (*of_each, of_shared) for output in own])
    return towers(model.levels[len(extractions) :], inputs)


def esmm(model, sample):
    click, conversion = towers(model.levels, [shared_input(model, sample)] * 2).sigmoid()
    return torch.stack([click, click * conversion]).logit()


FORMULAS = {own.__name__: own for own in (lr, dnn, wide_deep, deepfm, dcn_v2, dlrm, din, bst, mmoe, ple, esmm)}
