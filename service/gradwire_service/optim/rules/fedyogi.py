from typing import ClassVar, Literal

from gradwire_service.optim.rules.fedadam import Federated
from gradwire_service.optim.rules.yogi import Yogi


class FedYogi(Federated):
    """Yogi for the outer step of local training rounds, with no bias correction.

        m = β₁ m + (1 - β₁) g
        v -= (1 - β₂) sign(v - g²) g², from v = eps²
        delta = -lr m / (√v + eps)

    Reddi et al. 2021, "Adaptive federated optimization", Algorithm 2.
    """

    name: Literal["fedyogi"] = "fedyogi"

    family = "yogi"
    update: ClassVar = staticmethod(Yogi.update)
