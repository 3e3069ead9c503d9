"""Graphs from text, with their files in memory."""

import io

import numpy as np

from npuseal.errors import InputError
from npuseal.frontends.yaml.parse import parse_graph
from npuseal.frontends.yaml.render import render
from projects import REPOSITORY

ERF_MASK = (REPOSITORY / "graphs/erf_mask/graph.yaml.j2").read_text()
UNPINNED = ERF_MASK.partition("{% if bins")[0]


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def graph_from(text=ERF_MASK, files=None, name="erf_mask", **parameters):
    contents = {"graph.yaml.j2": text if isinstance(text, bytes) else text.encode(), **(files or {})}

    def read(file):
        if file not in contents:
            raise InputError(f"{file}: cannot be read")
        return contents[file]

    return parse_graph(name, render(read, "g", "graph.yaml.j2", parameters), read)
