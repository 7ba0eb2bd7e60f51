"""Every scheme, by name."""

from typing import Any

from fedseal.errors import FedsealError, nearest
from fedseal.federation.scheme import Scheme
from fedseal.schemes.baselines.fedipr import FedIPR
from fedseal.schemes.baselines.unmarked import FedAvg, FedRep, Local, Undefended
from fedseal.schemes.robwe.scheme import RobWE
from fedseal.schemes.sanitizer.scheme import SanitizerScheme

SCHEMES: dict[str, Scheme[Any]] = {
    scheme.name: scheme
    for scheme in (RobWE(), SanitizerScheme(), FedIPR(), Undefended(), FedRep(), FedAvg(), Local())
}
DEFAULT_SCHEME = RobWE.name


def scheme_named(name: str) -> Scheme[Any]:
    if name not in SCHEMES:
        raise FedsealError(f"There is no scheme '{name}'. {nearest(name, SCHEMES)}")
    return SCHEMES[name]
