from tta_core.options import option
from tta_core.prepare.recipe import Recipe


class ARMBN(Recipe):
    """Fine-tune on one domain at a time, so that BatchNorm's statistics never mix domains."""

    name = "arm_bn"
    needs = ("batch_norm",)
    least_domains = 2
    by_domain = True
    batch_size: int = option(100, within=(4, 65_536))
