"""A broken rule, with its place in the graph, so that a front end can point at a line or a model's node."""

import contextlib
from collections.abc import Iterator

from npuseal.errors import InputError
from npuseal.schema import field_path

Location = tuple[int | str, ...]


class FieldError(InputError):
    def __init__(self, location: str | Location, reason: str, hint: str = "") -> None:
        """A location is written `attributes.axis`, or as a tuple where it holds a user's names."""
        self.location = tuple(filter(None, location.split("."))) if isinstance(location, str) else location
        self.reason = reason
        super().__init__(": ".join(filter(None, (field_path(self.location), reason))), hint)
        self.args = (self.location, reason, hint)  # for pickle


@contextlib.contextmanager
def within(*location: int | str, subject: str = "") -> Iterator[None]:
    """Any FieldError of the block is about a part of `location`."""
    try:
        yield
    except FieldError as error:
        raise FieldError((*location, *error.location), subject + error.reason, error.hint) from None
