"""The fields that only ``curves="auto"`` gives a model. Every name here is part of the format."""

from tandemfit._families.power import Power
from tandemfit._io.records import Added, Codes, Field, Flags, Many, Maybe, Numbers, Record
from tandemfit._models.fitted.automatic import Automatic, Holes, Kin, Later, Taming
from tandemfit._models.storage.records import CURVES

_AUTOMATIC = Record(
    Automatic,
    taming=Record(Taming, edges=Numbers("2", "d", finite=False), scale=Numbers("d", low=1e-300)),
    targets=Numbers("2", "K"),
    support=Numbers("2", "K", finite=False),
    later=Maybe(
        Record(
            Later,
            clock=Codes(low=-1, below="d"),
            start=Numbers(),
            end=Numbers(),
            step=Numbers(low=1e-300),
            trend=Numbers(),
            tree_factor=Numbers(),
            drift=Numbers("d"),
            variance=Numbers("K", low=0),
            loss=Numbers("K"),
            persistence=Added(Numbers(low=0), 1.0),
            last_year=Added(Numbers(low=0), 0.0),
            from_forecasts=Added(Flags(), default=False),
            holes=Added(
                Maybe(
                    Record(Holes, gain=Numbers("d"), flag_gain=Numbers("d"), overall=Numbers("d"))
                )
            ),
        )
    ),
    power=Added(Maybe(Record(Power, root=Numbers("K", low=1), unit=Numbers("K", low=1e-300)))),
    kin=Added(
        Maybe(
            Record(
                Kin,
                features=Codes("kin", below="d"),
                bounds=Numbers("2", "kin"),
                mean=Numbers("kin"),
                residuals=Numbers("kin", "kin"),
                leeway=Numbers("kin", low=0),
            )
        )
    ),
    new_task_trees=Many(CURVES.fields["trees"]),
    new_task_factor=Maybe(Numbers("K", low=0)),
    straight_share=Maybe(Numbers("2", "K")),
    blends_variances=Added(Flags(), default=False),
    task_limits=Added(Maybe(Numbers("2", "tasks+1", "K", finite=False))),
    new_task_scale=Added(Maybe(Numbers("K", low=0))),
)

OF_AUTOMATIC: dict[str, Field] = {"automatic": Maybe(_AUTOMATIC)}
