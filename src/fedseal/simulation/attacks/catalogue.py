"""Every attack that removes a mark. A new one is added here."""

from fedseal.simulation.attacks import (
    collusion,
    disguise,
    leaking,
    overwriting,
    pruning,
    queries,
    retraining,
    rounding,
)

ATTACKS = {
    attack.name: attack
    for module in (
        pruning,
        retraining,
        rounding,
        disguise,
        overwriting,
        collusion,
        queries,
        leaking,
    )
    for attack in module.ATTACKS
}
