from tta_core.method import Card
from tta_core.methods.normalization.batch_norm import TestBatchNorm


class ARMBN(TestBatchNorm):
    """Use batch statistics on a model that was trained to expect them (Zhang et al., 2021).

    At test time it is `batch_norm`. In training each batch came from one domain, so the model has
    learned to let the statistics absorb the domain. Batches should be about as large as they were
    then. Departure: a training step takes one domain, not three. The paper trains on corruptions
    as its domains, so its figures are not comparable.
    """

    card = Card(
        name="arm_bn",
        title="ARM-BN",
        ref=376,
        family="normalization",
        leaf="target statistics",
        preparation="training and data",
        update="on-the-fly",
        inference_data="batch-wise",
        needs=("batch_norm",),
        recipe="arm_bn",
        verified="equations",
    )
