from dataclasses import replace

from tta_core.methods.model.eata import ETA
from tta_core.methods.wrappers.periodic_reset import Resetting


class RDumb(Resetting, ETA):
    """ETA, restored to the source model every 1,000 batches (Press et al., 2023).

    It is `PeriodicReset("eta")`: collapse takes time, so it never arrives. On a stream of fewer
    batches than `reset_every`, it is ETA.
    """

    card = replace(ETA.card, name="rdumb", title="RDumb", ref=255, inference_data="dynamic")
