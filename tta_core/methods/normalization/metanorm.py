from tta_core.method import Card
from tta_core.methods.normalization.ttn import TTN


class MetaNorm(TTN):
    """Infer the statistics of an image's domain from that image alone (Du et al., 2021).

    At each BatchNorm layer, a small network turns the image's own channel means and deviations into
    the mean and variance to normalise it with. No image depends on its batch.

    It is in the style of MetaNorm, whose details could not be confirmed. Here one network a layer
    gives both moments, as corrections to the source's, and the model itself is not retrained.
    """

    card = Card(
        name="metanorm",
        title="MetaNorm",
        ref=61,
        family="normalization",
        leaf="statistics inference",
        preparation="training and data",
        update="on-the-fly",
        inference_data="sample-wise",
        needs=("batch_norm", "images"),
        recipe="metanorm",
        episodic=True,
        verified="reconstructed",
        no_export="each image gets statistics of its own",
    )
