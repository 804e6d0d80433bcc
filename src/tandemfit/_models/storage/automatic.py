"""The fields that only ``curves="auto"`` gives a model. Every name here is part of the format."""

from tandemfit._io.records import Field

OF_AUTOMATIC: dict[str, Field] = {}
