"""What a live device must look like before a program is started on it."""

from npuseal.schema import Model


class Profile(Model):
    absent: tuple[str, ...] = ()  # files that must not exist; nor may a staged file have one of their names
