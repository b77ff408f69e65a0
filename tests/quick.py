"""Any method on a tiny model that suits it, with options that keep it cheap."""

from tta_core.conformance import Trial
from tta_core.method import get_method

CHEAP = {"views": 2, "population": 4, "start": 2, "moves": 2, "queue_size": 40}


def trial(method):
    method = get_method(method)
    declared = method.declared_options()
    options = {k: v for k, v in CHEAP.items() if k in declared and declared[k].default != 1}
    return Trial(method, options=options)
