"""Notices about what was guessed."""

from tandemfit._errors import notify


class Guesses:
    """Tells each kind of guess once, however many files of a table it is made for."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def tell(self, kind: str, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            notify(message)
