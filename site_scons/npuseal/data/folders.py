"""Samples as users have them: a folder of pictures or of sound, or else a file of arrays."""

import hashlib
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from npuseal import files
from npuseal.data import pictures, sound
from npuseal.data.labels import labels_of
from npuseal.data.samples import ArrayFile, Input, Samples
from npuseal.errors import InputError, unknown
from npuseal.graph.model import OpenShape, Shape
from npuseal.preprocess import PRESETS, Preprocess
from npuseal.project import files_under
from npuseal.schema import validate
from npuseal.text import load_toml


class Folder:
    """Its files are read when they are needed. One picture or sound stands for a folder that has only that."""

    def __init__(self, path: Path, preprocess: Preprocess | None) -> None:
        self.root, self.preprocess = path if path.is_dir() else path.parent, preprocess
        found = files_under(path) if path.is_dir() else [path]
        self.pictures, self.sounds = ([x for x in found if x.suffix.lower() in k.SUFFIXES] for k in (pictures, sound))
        if bool(self.pictures) == bool(self.sounds):
            raise InputError(f"{path}: expected pictures or WAV files, found {'both' if self.sounds else 'neither'}")

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for path in self.pictures or self.sounds:
            digest.update(os.fsencode(path.relative_to(self.root)) + hashlib.sha256(files.read(path)).digest())
        return digest.hexdigest()

    def shapes(self, _declared: Mapping[str, OpenShape]) -> dict[str, Shape]:
        """A picture is resized and a sound is cut, so neither says what size an input is to have."""
        return {}

    def samples(self, inputs: Mapping[str, Input], optional: Collection[str] = (), classes: int = 0) -> Samples:
        """Labels are read only for a model that has `classes`."""
        if len(needed := [name for name in inputs if name not in optional]) != 1:
            hint = "Say which are state, or save an array for each with numpy.savez."
            raise InputError(f"{self.root}: a folder feeds one input, and the model has {needed}", hint)
        name, shape, paths = needed[0], inputs[needed[0]].shape, self.pictures or self.sounds
        if self.sounds:
            rate = self.preprocess.sample_rate if self.preprocess else None
            samples = sound.sound_samples(paths, name, shape, rate, is_stream=bool(optional))
        elif self.preprocess is None:
            hint = f"Give preprocess= or --preprocess: {', '.join(PRESETS)}, or a TOML file."
            raise InputError(f"{self.root}: nothing says how a picture becomes the input {name!r}", hint)
        else:
            picture, names = pictures.PictureInput(shape, self.preprocess), [x.relative_to(self.root) for x in paths]
            samples = Samples([*map(str, names)], lambda index: {name: picture.read(paths[index])})
        labels = labels_of(self.root, paths, classes) if classes and len(samples) == len(paths) else None
        return replace(samples, labels=None if labels is None else np.array(labels))


Data = ArrayFile | Folder


def is_media(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in pictures.SUFFIXES | sound.SUFFIXES


def open_data(path: Path, preprocess: Preprocess | None = None) -> Data:
    return Folder(path, preprocess) if is_media(path) else ArrayFile(path)


def load_preprocess(given: str | os.PathLike[str]) -> Preprocess:
    """From a preset's name, or a TOML file. That may start from a `preset`."""
    source = os.fspath(given)
    is_preset = source.lower() in PRESETS or not (Path(source).suffix or Path(source).exists())
    fields = {"preset": Path(source).name} if is_preset else load_toml(files.read(Path(source)), source)
    if (name := str(fields.pop("preset", "")).lower()) and name not in PRESETS:
        raise unknown("preset", name, PRESETS)
    fields |= {key: [fields[key]] for key in ("mean", "std") if isinstance(fields.get(key), int | float)}
    preprocess = validate(Preprocess, {**PRESETS.get(name, {}), **fields}, source)
    if max(preprocess.std) < 1:
        hint = "Multiply both by 255: they are subtracted from bytes, and divide them."
        raise InputError(f"{source}: expected a mean and a std for 0 to 255, found the std {[*preprocess.std]}", hint)
    return preprocess
